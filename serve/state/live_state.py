"""What outlives a replica and is shared by all of a model's: kept in the Ray cluster's key-value store.

The store is on the head. No request waits for it, so that workers go on answering while the head is down.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
from ray.exceptions import RayError
from ray.experimental import internal_kv

from autoscale.speculation import Knowledge
from configs.schema.fleet import K
from configs.schema.keys import Key
from serve.protocol.reports import Scaling
from serve.state.crashes import Crashes

T = TypeVar("T")
PATIENCE_S = 1.0
_NAMESPACE = "specfleet"

_thread = ThreadPoolExecutor(1, "live-state")  # A call hangs while the head is down, so it gets no other.
_last_read: dict[str, bytes | None] = {}


async def _in_thread(call: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_thread, call)


@dataclass(frozen=True)
class Entry(Generic[T]):
    key: str
    decoder: "msgspec.json.Decoder[T]"

    def read(self) -> T | None:
        _last_read[self.key] = internal_kv._internal_kv_get(self.key, namespace=_NAMESPACE)
        return self._remembered()

    def write(self, value: T) -> None:
        internal_kv._internal_kv_put(self.key, msgspec.json.encode(value), namespace=_NAMESPACE)

    def erase(self) -> None:
        internal_kv._internal_kv_del(self.key, namespace=_NAMESPACE)

    async def get(self) -> T | None:
        return await _in_thread(self.read)

    async def put(self, value: T) -> None:
        await _in_thread(lambda: self.write(value))

    async def last_known(self) -> T | None:
        """If the head does not answer at once, what this process last read."""
        with contextlib.suppress(TimeoutError, RayError):
            return await asyncio.wait_for(self.get(), PATIENCE_S)
        return self._remembered()

    async def try_put(self, value: T, patience_s: float = PATIENCE_S) -> bool:
        try:
            await asyncio.wait_for(self.put(value), patience_s)
        except (TimeoutError, RayError):
            return False
        return True

    def _remembered(self) -> T | None:
        stored = _last_read.get(self.key)
        return None if stored is None else self.decoder.decode(stored)


keys = Entry("keys", msgspec.json.Decoder(list[Key]))
has_started = Entry("started", msgspec.json.Decoder(bool))
"""Set once every model has been seen to run."""
file_ks = Entry("file-ks", msgspec.json.Decoder(dict[str, K]))
"""Each model's `k` in the fleet file that was last deployed."""


def operators_k(model: str) -> Entry[K]:
    """The last K that an operator set. It overrides the fleet file's, until that changes: see `pins`."""
    return Entry(f"k/{model}", msgspec.json.Decoder(K))


def learned(model: str) -> Entry[Knowledge]:
    """What the model's controllers know, for a new replica to start from."""
    return Entry(f"knowledge/{model}", msgspec.json.Decoder(Knowledge))


def crashes(model: str) -> Entry[Crashes]:
    return Entry(f"crashes/{model}", msgspec.json.Decoder(Crashes))


def scaling(application: str) -> Entry[Scaling]:
    """Its policy's last decision."""
    return Entry(f"scaling/{application}", msgspec.json.Decoder(Scaling))


def knocks(application: str) -> Entry[str]:
    """Keeps changing while something waits for an application that has no replica."""
    return Entry(f"knock/{application}", msgspec.json.Decoder(str))


async def knock(application: str) -> None:
    await knocks(application).try_put(secrets.token_hex(8))


async def link_secret() -> bytes:
    """Made by whoever asks first. Only those who may use the Ray cluster can read it."""

    def settle() -> bytes:
        key = "link-secret"
        internal_kv._internal_kv_put(key, secrets.token_bytes(32), overwrite=False, namespace=_NAMESPACE)
        return bytes(internal_kv._internal_kv_get(key, namespace=_NAMESPACE))

    return await _in_thread(settle)
