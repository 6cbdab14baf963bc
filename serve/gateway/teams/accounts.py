"""Records each request's tokens in this host's ledger, and keeps that in step with the other hosts'."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError
from msgspec.structs import astuple

from serve.gateway.gateways import Gateways
from serve.gateway.teams.archive import Archive
from serve.gateway.teams.ledger import Changes, Ledger
from serve.protocol.errors import Refusal
from serve.protocol.frames import Usage
from serve.protocol.reports import UsageRow

logger = logging.getLogger("ray.serve")

WRITE_WAIT_S = 1.0  # An answer ends when its usage is on disk, unless the disk takes longer than this.
SYNC_TIMEOUT_S = 10.0

T = TypeVar("T")


class Accounts:
    def __init__(self, path: Path, gateways: Gateways, archive: Path | None = None) -> None:
        self._path, self._gateways, self._archive = path, gateways, archive and Archive(archive)
        self._thread = ThreadPoolExecutor(1, "ledger")
        self._ledger: Ledger | None = None
        self._unwritten: dict[tuple[str, str, str], UsageRow] = {}  # Only the thread touches these two.
        self._archiving: asyncio.Task[None] | None = None
        self._has_warned = False
        self._seen: dict[str, int] = {}
        gateways.offer(self._changes)

    async def record(self, key: str, model: str, usage: Usage) -> None:
        day = datetime.now(UTC).date().isoformat()
        row = UsageRow(day, key, model, 1, usage.prompt, usage.cached, usage.generated)
        await asyncio.wait([asyncio.wrap_future(self._thread.submit(self._write, row))], timeout=WRITE_WAIT_S)

    async def by_day(self, first: str, last: str) -> list[UsageRow]:
        await self.sync()
        return await self._with_ledger(lambda ledger: ledger.by_day(first, last))

    async def totals(self, this_host_only: bool) -> list[UsageRow]:
        if not this_host_only:
            await self.sync()
        return await self._with_ledger(lambda ledger: ledger.totals(this_host_only))

    async def sync(self) -> None:
        """Copy what is new in the other hosts' ledgers, so that it outlives them."""
        gateways = self._gateways
        nodes = gateways.nodes
        others = [each for each in gateways.one_on_each_node() if nodes[each] != nodes.get(gateways.own)]
        answers = await gateways.call_each(others, self._changes, self._seen, timeout_s=SYNC_TIMEOUT_S)

        def merge(ledger: Ledger) -> None:
            for changes in filter(None, answers.values()):
                ledger.merge(changes)
                self._seen = self._seen | {changes.host: changes.last}

        await self._with_ledger(merge)
        if self._archive:
            if not self._archiving or self._archiving.done():
                self._archiving = asyncio.create_task(self._exchange_with(self._archive))
            await asyncio.wait([self._archiving], timeout=SYNC_TIMEOUT_S)

    async def _exchange_with(self, archive: Archive) -> None:
        """Not on the ledger's thread, which answers wait for: a shared folder may hang."""
        try:
            for changes in await asyncio.to_thread(archive.exchange, await self._with_ledger(Ledger.own)):
                await self._with_ledger(partial(Ledger.merge, changes=changes))
        except (OSError, DecodeError, Refusal) as error:
            logger.warning("usage cannot be archived: %s", error)

    async def _changes(self, seen: dict[str, int]) -> Changes | None:
        try:
            return await self._with_ledger(lambda ledger: ledger.changes(seen))
        except Refusal:
            return None

    async def _with_ledger(self, use: Callable[[Ledger], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(lambda: use(self._flushed())))
        except (OSError, sqlite3.Error) as error:
            raise Refusal(503, f"usage cannot be kept in {self._path}: {error}") from None

    def _write(self, row: UsageRow) -> None:
        """A full disk stops no request. Its usage waits in memory."""
        name = row.day, row.key, row.model
        if earlier := self._unwritten.get(name):
            row = UsageRow(*name, *map(sum, zip(astuple(earlier)[3:], astuple(row)[3:], strict=True)))
        self._unwritten[name] = row
        try:
            self._flushed()
        except (OSError, sqlite3.Error) as error:
            if not self._has_warned:
                logger.warning("usage is kept only in memory until %s can be written: %s", self._path, error)
            self._has_warned = True

    def _flushed(self) -> Ledger:
        ledger = self._ledger = self._ledger or Ledger(self._path)
        if self._unwritten:
            ledger.add(self._unwritten.values())
            self._unwritten, self._has_warned = {}, False
        return ledger
