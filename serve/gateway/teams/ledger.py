"""A host's file of usage, by day, key and model. Its gateways share it, and it holds every other host's too.

Each host adds only to its own rows, and counts only grow. So hosts merge their files by taking the larger
count, in any order and any number of times, and nothing is counted twice.
"""

import sqlite3
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import astuple

from serve.protocol.reports import UsageRow

LOCK_TIMEOUT_S = 10
_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "generated_tokens")
_SCHEMA = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS identity (version INTEGER PRIMARY KEY, host TEXT);
    CREATE TABLE IF NOT EXISTS usage (
        host TEXT, day TEXT, key TEXT, model TEXT, {", ".join(f"{each} INTEGER" for each in _COUNTS)},
        change INTEGER, PRIMARY KEY (day, key, model, host)
    );
    CREATE INDEX IF NOT EXISTS usage_by_change ON usage (change);
"""
_UPSERT = """
    INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, (SELECT coalesce(max(change), 0) + 1 FROM usage))
    ON CONFLICT (day, key, model, host) DO UPDATE SET change = excluded.change,
"""
_ADD = _UPSERT + ", ".join(f"{each} = {each} + excluded.{each}" for each in _COUNTS)
_MERGE = (
    _UPSERT
    + ", ".join(f"{each} = excluded.{each}" for each in _COUNTS)
    + " WHERE excluded.requests > requests"
)
_SUMS = ", ".join(f"sum({each})" for each in _COUNTS)


class Changes(NamedTuple):
    host: str
    last: int
    rows: list[tuple[Any, ...]]


class Ledger:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        self._db = sqlite3.connect(path, LOCK_TIMEOUT_S, isolation_level="IMMEDIATE")
        self._db.executescript(_SCHEMA)
        with self._db:
            self._db.execute("INSERT OR IGNORE INTO identity VALUES (1, ?)", [uuid.uuid4().hex])
        (self._host,) = self._db.execute("SELECT host FROM identity WHERE version = 1").fetchone()

    def add(self, rows: Iterable[UsageRow]) -> None:
        with self._db:
            self._db.executemany(_ADD, [(self._host, *astuple(row)) for row in rows])

    def changes(self, seen: dict[str, int]) -> Changes:
        """For another host. `seen` has the `last` change that it has had from each host."""
        after = seen.get(self._host, 0)
        rows = self._db.execute("SELECT * FROM usage WHERE change > ? ORDER BY change", [after]).fetchall()
        return Changes(self._host, rows[-1][-1] if rows else after, [row[:-1] for row in rows])

    def own(self) -> Changes:
        """All that this host has recorded itself."""
        rows = self._db.execute("SELECT * FROM usage WHERE host = ? ORDER BY change", [self._host]).fetchall()
        return Changes(self._host, rows[-1][-1] if rows else 0, [row[:-1] for row in rows])

    def merge(self, changes: Changes) -> None:
        with self._db:
            self._db.executemany(_MERGE, changes.rows)

    def by_day(self, first: str, last: str) -> list[UsageRow]:
        query = f"SELECT day, key, model, {_SUMS} FROM usage WHERE day BETWEEN ? AND ? GROUP BY 1, 2, 3"
        return [UsageRow(*row) for row in self._db.execute(f"{query} ORDER BY 1, 2, 3", [first, last])]

    def totals(self, this_host_only: bool) -> list[UsageRow]:
        query = f"SELECT '', key, model, {_SUMS} FROM usage WHERE host = ? OR NOT ? GROUP BY key, model"
        return [UsageRow(*row) for row in self._db.execute(query, [self._host, this_host_only])]
