"""How the fleet is reached: the gateways' address and names, and the API key in the environment."""

import ipaddress
import os
from dataclasses import dataclass
from pathlib import Path

from configs.schema.keys import Key, digest, metrics_key

API_KEY_VARIABLE = "SPECFLEET_API_KEY"
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
METRICS_KEY_VARIABLE = "SPECFLEET_METRICS_KEY"
USAGE_VARIABLE = "SPECFLEET_USAGE_DIR"
USAGE_FOLDER = "~/.specfleet/state/usage"  # `ray up` keeps `state` outside its containers.
GATEWAY_APPLICATION = "gateway"
GATEWAY_DEPLOYMENT = "Gateway"
PROBE_ROUTE = "/-/healthz"
"""Serve's proxy answers `success` here, and KubeRay asks for that."""
RANDOM_ROUTING = (b"x-specfleet-routing", b"random")
"""A benchmark sends this header to get a random replica instead of prefix-aware routing."""


@dataclass(frozen=True)
class Listener:
    """How the gateways listen, on every node."""

    host: str
    port: int
    gateways: int = 1
    tls_cert: str | None = None
    tls_key: str | None = None
    allow_anonymous: bool = False
    allowed_origins: tuple[str, ...] = ()
    """The web pages that may call it, as browsers write them in `Origin`. `*` is any."""
    ledger: str = "cluster"
    """The name of the file in which each host keeps the fleet's usage."""
    usage_archive: str | None = None
    """A shared folder that keeps the usage of hosts whose disks go with them."""
    keys_file: str | None = None
    """On each host, for a fleet that no command publishes keys to."""
    in_pods: bool = False
    """Gateways have pods of their own, as each replica has. `gateways` then counts all of them."""

    def ledger_path(self, node: str) -> Path:
        """It has the node's address in its name, since hosts may share a home folder."""
        return Path(
            os.environ.get(USAGE_VARIABLE) or USAGE_FOLDER, f"{self.ledger}-{node}.sqlite"
        ).expanduser()

    @property
    def scheme(self) -> str:
        return "https" if self.tls_cert else "http"

    @property
    def may_be_open(self) -> bool:
        """Whether requests need no key as long as the fleet has none."""
        return self.allow_anonymous or ipaddress.ip_address(self.host).is_loopback


def api_key_from_env() -> str:
    """The API key, or "". vLLM's variable counts too, so a service that moves here from vLLM stays closed."""
    return os.environ.get(API_KEY_VARIABLE, "").strip() or os.environ.get(VLLM_KEY_VARIABLE, "").strip()


def keys_from_env() -> list[Key]:
    secret = api_key_from_env()
    return [Key("default", digest(os.fsencode(secret)), learn=True)] if secret else []


def metrics_keys_from_env() -> list[Key]:
    secret = os.environ.get(METRICS_KEY_VARIABLE, "").strip()
    return [metrics_key(digest(os.fsencode(secret)))] if secret else []
