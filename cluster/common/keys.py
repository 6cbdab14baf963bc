"""Getting API keys from the operator to the gateways, which learn only their digests."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from cluster.common.private import private_folder, write_private
from configs.schema.keys import Key, load_keys
from serve.protocol.endpoint import keys_from_env

METRICS_KEYS = "~/.specfleet/metrics-keys"


def read(path: Path | None) -> list[Key]:
    return [*keys_from_env(), *(load_keys(path) if path else ())]


def metrics_key_file(head: str) -> Path:
    """Where this machine keeps Prometheus's key for the cluster with that head."""
    return Path(METRICS_KEYS, head).expanduser()


def made_for_metrics(head: str) -> Path:
    if not (path := metrics_key_file(head)).exists():
        private_folder(path.parent)
        write_private(path, f"sk-{secrets.token_urlsafe(32)}\n".encode())
    return path


def publish(keys: Sequence[Key]) -> None:
    """Store the keys in the connected Ray cluster. Its gateways start using them within seconds."""
    from serve.state import live_state  # Imports Ray.

    live_state.keys.write(list(keys))


def published() -> list[Key]:
    from serve.state import live_state

    return live_state.keys.read() or []
