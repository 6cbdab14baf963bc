"""One gateway's stored responses, in memory and within a bound. It has no clock and does no I/O."""

from collections import Counter, OrderedDict, defaultdict
from typing import NamedTuple

MAX_BYTES = 256 << 20
KEPT_S = 24 * 3600
_ENTRY_BYTES, _EVENT_BYTES = 512, 48  # What Python's objects add.


class Stored(NamedTuple):
    response: bytes
    conversation: bytes
    """A JSON list of every input and output item so far, so that it does not need the earlier responses."""
    events: tuple[bytes, ...] | None = None
    """Its stream, if it ran in the background."""
    runner: str | None = None
    """The gateway in which it is still running in the background."""

    @property
    def size(self) -> int:
        events = sum(len(event) + _EVENT_BYTES for event in self.events or ())
        return _ENTRY_BYTES + len(self.response) + len(self.conversation) + events


class ResponseCache:
    def __init__(self) -> None:
        self._by_tenant: defaultdict[str, OrderedDict[str, tuple[Stored, float]]] = defaultdict(OrderedDict)
        self._bytes: Counter[str] = Counter()

    def put(self, tenant: str, name: str, stored: Stored, now_s: float) -> None:
        """The tenant that holds the most loses its oldest, so that no key can push out a modest one's."""
        self.delete(tenant, name)
        self._by_tenant[tenant][name] = stored, now_s
        self._bytes[tenant] += stored.size
        while self._bytes.total() > MAX_BYTES:
            ((largest, _),) = self._bytes.most_common(1)
            self.delete(largest, next(iter(self._by_tenant[largest])))

    def get(self, tenant: str, name: str) -> Stored | None:
        entry = self._by_tenant[tenant].get(name)
        return entry[0] if entry else None

    def delete(self, tenant: str, name: str) -> bool:
        if entry := self._by_tenant[tenant].pop(name, None):
            self._bytes[tenant] -= entry[0].size
        return entry is not None

    def expire(self, now_s: float) -> None:
        for tenant, entries in self._by_tenant.items():
            while entries and now_s - entries[oldest := next(iter(entries))][1] > KEPT_S:
                self.delete(tenant, oldest)
