"""Which steps an engine runs in captured GPU graphs. The host launches the others kernel by kernel."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum


class Launch(IntEnum):
    PIECEWISE, EAGER, FULL = range(3)


@dataclass(frozen=True)
class Graphs:
    """The token counts that have a graph, ascending. A step is padded up to the next one."""

    equal: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """By K: full graphs, for a batch in which every draft has that length."""
    mixed: tuple[int, ...] = ()
    """Full graphs for drafts of any lengths."""
    piecewise: tuple[int, ...] = ()
    host_runs_ahead: bool = False
    """The host launches a step while the device still runs the one before."""

    def __bool__(self) -> bool:
        return bool(self.equal or self.mixed or self.piecewise)

    def dispatch(self, tokens: int, k: int | None, has_prefill: bool) -> tuple[Launch, int]:
        """How a step is launched, and its padded tokens. `k` is None if its drafts are unequal."""
        full = self.mixed or (() if k is None else self.equal.get(k, ()))
        if not has_prefill and (padded := _padded(full, tokens)):
            return Launch.FULL, padded
        padded = _padded(self.piecewise, tokens)
        return (Launch.PIECEWISE, padded) if padded else (Launch.EAGER, tokens)


def _padded(sizes: tuple[int, ...], tokens: int) -> int:
    return sizes[bisect_left(sizes, tokens)] if sizes and tokens <= sizes[-1] else 0
