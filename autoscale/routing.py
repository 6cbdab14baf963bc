"""Which replica gets a request: the one that holds its prefix, unless that one is much the busier."""

import hashlib
import zlib
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

SHORTEST_PREFIX = 128  # Bytes. Less than this is a block or two of KV cache, and not worth a detour.
REMEMBERED_MARKS = 1 << 18
NEW_SLACK, RETURNING_SLACK = 1, 8  # How many more requests than the idlest replica the chosen one may hold.
SLACK_SHARE = 0.25  # Of the idlest one's load, if that is more.


class Prefix(NamedTuple):
    marks: list[int]
    """Digests of ever longer beginnings of the text's second half, so that a match is most of the text."""
    earlier_marks: list[int]
    """Those of its first half, which shorter requests may match."""
    opening: int
    """A digest of what stays the same over a conversation's turns."""
    is_reply: bool
    """Whether it holds an earlier answer."""


def prefix_of(text: bytes, opening: bytes, is_reply: bool, tenant: str = "") -> Prefix | None:
    """Tenants share no cached prefix, so the same text gives each its own."""
    if len(text) < SHORTEST_PREFIX and not is_reply and text == opening:
        return None
    view, digest, start, end = memoryview(text), zlib.crc32(tenant.encode()), 0, SHORTEST_PREFIX
    prefix = Prefix([], [], zlib.crc32(opening, digest), is_reply)
    while end <= len(text):
        digest = zlib.crc32(view[start:end], digest)
        (prefix.marks if 2 * end >= len(text) else prefix.earlier_marks).append(end << 32 | digest)
        start, end = end, end + max(SHORTEST_PREFIX, end // 20)
    return prefix


class Router:
    """Gateways share no memory. One that has not seen a conversation hashes it as all the others do."""

    def __init__(self) -> None:
        self._holders: OrderedDict[int, tuple[str, bool]] = OrderedDict()
        self._turn = 0

    def choose(self, prefix: Prefix | None, loads: Mapping[str, int]) -> str:
        least = min(loads.values())
        idlest = [replica for replica, load in loads.items() if load == least]
        if len(loads) == 1 or prefix is None:
            self._turn += 1
            return idlest[self._turn % len(idlest)]
        holder, returning = self._holder(prefix, loads)
        slack = max(RETURNING_SLACK if returning else NEW_SLACK, SLACK_SHARE * least)
        bearable = [replica for replica, load in loads.items() if load <= least + slack]
        if holder in bearable:
            return holder
        return max(bearable, key=lambda each: hashlib.blake2s(f"{prefix.opening} {each}".encode()).digest())

    def record(self, prefix: Prefix | None, replica: str) -> None:
        """The replica has taken the request."""
        marks = [*prefix.earlier_marks, *prefix.marks] if prefix else []
        for mark in marks:
            self._holders[mark] = replica, mark == marks[-1]
            self._holders.move_to_end(mark)
        while len(self._holders) > REMEMBERED_MARKS:
            self._holders.popitem(last=False)

    def _holder(self, prefix: Prefix, loads: Mapping[str, int]) -> tuple[str | None, bool]:
        """Who has the longest match, and whether this request goes on from where another ended."""
        for mark in reversed(prefix.marks):
            replica, was_end = self._holders.get(mark, (None, False))
            if replica in loads:
                return replica, prefix.is_reply or (was_end and mark != prefix.marks[-1])
        return None, prefix.is_reply
