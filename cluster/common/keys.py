"""Getting API keys from the operator to the gateways, which learn only their digests."""

from collections.abc import Sequence
from pathlib import Path

from configs.schema.keys import Key, load_keys
from serve.protocol.endpoint import keys_from_env


def read(path: Path | None) -> list[Key]:
    return [*keys_from_env(), *(load_keys(path) if path else ())]


def publish(keys: Sequence[Key]) -> None:
    """Store the keys in the connected Ray cluster. Its gateways start using them within seconds."""
    from serve.state import live_state  # Imports Ray.

    live_state.keys.write(list(keys))


def published() -> list[Key]:
    from serve.state import live_state

    return live_state.keys.read() or []
