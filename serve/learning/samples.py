"""A bounded, private, expiring sample of traffic. Each request is one file, so hosts can share the folder."""

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

MAX_SAMPLES = 20_000
SPARED_BYTES = 1 << 30  # Nothing is kept on a disk that has less free.
_BLOCK_BYTES = 4096

SHORTEST_ANSWER = 8


class Exchange(NamedTuple):
    time_s: float
    prompt: list[int]
    answer: list[int]


class SampleStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, exchange: Exchange) -> None:
        if shutil.disk_usage(self._folder).free < SPARED_BYTES:
            raise OSError(f"its disk has less than {SPARED_BYTES >> 30} GiB free")
        path = self._folder / f"{exchange.time_s:017.6f}-{secrets.token_hex(4)}"
        path.touch(mode=0o600)
        path.write_bytes(msgspec.msgpack.encode(exchange))

    def count(self, since_s: float = 0.0) -> int:
        return sum(name > f"{since_s:017.6f}" for name in self._names())

    def newest_first(self) -> Iterator[Exchange]:
        for name in self._names():
            with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):  # Expired, or half written.
                yield msgspec.msgpack.decode((self._folder / name).read_bytes(), type=Exchange)

    def prune(self, oldest_s: float, max_bytes: int) -> None:
        kept_bytes = 0
        for count, name in enumerate(self._names(), 1):
            with contextlib.suppress(FileNotFoundError):  # Another replica was first.
                kept_bytes += max((self._folder / name).stat().st_size, _BLOCK_BYTES)
                if count > MAX_SAMPLES or kept_bytes > max_bytes or name < f"{oldest_s:017.6f}":
                    (self._folder / name).unlink()

    def _names(self) -> list[str]:
        """The newest first."""
        return sorted((path.name for path in self._folder.iterdir()), reverse=True)
