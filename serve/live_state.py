"""What outlives a replica and is shared by all of a model's: kept in the Ray cluster's key-value store."""

import asyncio
import secrets
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
from ray.experimental import internal_kv

from autoscale.speculation import Knowledge
from configs.fleet import K

T = TypeVar("T")
_NAMESPACE = "specfleet"


@dataclass(frozen=True)
class Entry(Generic[T]):
    key: str
    decoder: "msgspec.json.Decoder[T]"

    async def get(self) -> T | None:
        stored = await asyncio.to_thread(internal_kv._internal_kv_get, self.key, namespace=_NAMESPACE)
        return None if stored is None else self.decoder.decode(stored)

    async def put(self, value: T) -> None:
        encoded = msgspec.json.encode(value)
        await asyncio.to_thread(internal_kv._internal_kv_put, self.key, encoded, namespace=_NAMESPACE)


def operators_k(model: str) -> Entry[K]:
    """The last K that an operator set. It overrides the fleet file's."""
    return Entry(f"k/{model}", msgspec.json.Decoder(K))


def learned(model: str) -> Entry[Knowledge]:
    """What the model's controllers know, for a new replica to start from."""
    return Entry(f"knowledge/{model}", msgspec.json.Decoder(Knowledge))


async def link_secret() -> bytes:
    """Made by whoever asks first. Only those who may use the Ray cluster can read it."""
    key, fresh = "link-secret", secrets.token_bytes(32)
    await asyncio.to_thread(internal_kv._internal_kv_put, key, fresh, overwrite=False, namespace=_NAMESPACE)
    secret: bytes = await asyncio.to_thread(internal_kv._internal_kv_get, key, namespace=_NAMESPACE)
    return secret
