"""The endpoint: it checks the key, routes by model name and relays frames."""

import ipaddress
import os
from dataclasses import dataclass

from configs.schema.keys import Key, digest

API_KEY_VARIABLE = "SPECFLEET_API_KEY"
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
GATEWAY_APPLICATION = "gateway"
GATEWAY_DEPLOYMENT = "Gateway"
RANDOM_ROUTING = (b"x-specfleet-routing", b"random")
"""A header with which a benchmark turns routing off for its request."""


@dataclass(frozen=True)
class Listener:
    """How the gateways listen, on every node."""

    host: str
    port: int
    gateways: int = 1
    tls_cert: str | None = None
    tls_key: str | None = None
    allow_anonymous: bool = False

    @property
    def scheme(self) -> str:
        return "https" if self.tls_cert else "http"

    @property
    def may_be_open(self) -> bool:
        """Whether it answers anyone, while there are no keys."""
        return self.allow_anonymous or ipaddress.ip_address(self.host).is_loopback


def environments_secret() -> str:
    """vLLM's variable counts too, or a service that it had guarded would be open after moving here."""
    secrets = (os.environ.get(variable, "").strip() for variable in (API_KEY_VARIABLE, VLLM_KEY_VARIABLE))
    return next(filter(None, secrets), "")


def environments_keys() -> list[Key]:
    secret = environments_secret()
    return [Key("default", digest(os.fsencode(secret)))] if secret else []
