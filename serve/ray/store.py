"""Ray's internal key-value store. It lives on the head, and is saved with the rest of the head's state."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from serve.ray import gcs

T = TypeVar("T")
SHORT_WAIT_S = 1.0

# A call hangs while the head is down, so calls have their own thread, apart from the loop's default pool.
_thread = ThreadPoolExecutor(1, "ray-store")
_last_read: dict[tuple[bytes, str], bytes | None] = {}


@dataclass(frozen=True)
class Namespace:
    name: bytes
    timeout_s: float | None = None
    """Without one, a call waits for the head to come back."""

    def get(self, key: str) -> bytes | None:
        value: bytes | None = gcs.client().internal_kv_get(key.encode(), self.name, self.timeout_s)
        return value

    def put(self, key: str, value: bytes, overwrite: bool = True) -> None:
        gcs.client().internal_kv_put(key.encode(), value, overwrite, self.name, self.timeout_s)

    def delete(self, key: str) -> None:
        gcs.client().internal_kv_del(key.encode(), False, self.name, self.timeout_s)

    def list_keys(self) -> list[str]:
        return [key.decode() for key in gcs.client().internal_kv_keys(b"", self.name, self.timeout_s)]


LIVE_STATE = Namespace(b"specfleet")
"""What a fleet's replicas and gateways share."""
MODELS = Namespace(b"specfleet-models")
"""Each model's settings, by the version of its deployment."""
CLUSTER = Namespace(b"specfleet-launch", gcs.TIMEOUT_S)
"""What the commands on a cluster's hosts tell each other."""


async def in_thread(call: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_thread, call)


@dataclass(frozen=True)
class Entry(Generic[T]):
    """One key, with a typed value that is stored as JSON."""

    key: str
    decoder: "msgspec.json.Decoder[T]"
    namespace: Namespace = LIVE_STATE

    def read(self) -> T | None:
        _last_read[self.namespace.name, self.key] = self.namespace.get(self.key)
        return self._cached()

    def write(self, value: T) -> None:
        self.namespace.put(self.key, msgspec.json.encode(value))

    def erase(self) -> None:
        self.namespace.delete(self.key)

    async def get(self) -> T | None:
        return await in_thread(self.read)

    async def put(self, value: T) -> None:
        await in_thread(lambda: self.write(value))

    async def last_known(self) -> T | None:
        """The value, or what this process last read if the head does not answer at once."""
        from ray.exceptions import RayError

        with contextlib.suppress(TimeoutError, RayError):
            return await asyncio.wait_for(self.get(), SHORT_WAIT_S)
        return self._cached()

    async def try_put(self, value: T, patience_s: float = SHORT_WAIT_S) -> bool:
        """Returns whether the head took the value in time."""
        from ray.exceptions import RayError

        try:
            await asyncio.wait_for(self.put(value), patience_s)
        except (TimeoutError, RayError):
            return False
        return True

    def _cached(self) -> T | None:
        stored = _last_read.get((self.namespace.name, self.key))
        return None if stored is None else self.decoder.decode(stored)
