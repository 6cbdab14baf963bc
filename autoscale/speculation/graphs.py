"""Which steps an engine runs in captured GPU graphs. The host launches the others kernel by kernel."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

SHARPNESS = 20  # Of the smooth maximum.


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


def slower_of(device_s: float, host_s: float, lead_s: float) -> tuple[float, float, float]:
    """A step's seconds, if the host begins `lead_s` before the device: a smooth maximum of their times.

    Also the slopes of its logarithm, by that of the device's time and by that of the host's.
    """
    busy_s = lead_s + device_s
    excess = min(host_s / busy_s, 1e6) ** SHARPNESS
    both_s, hosts_share = busy_s * (1 + excess) ** (1 / SHARPNESS), excess / (1 + excess)
    seconds = both_s - lead_s
    return seconds, (1 - hosts_share) * both_s / busy_s * device_s / seconds, hosts_share * both_s / seconds


def _padded(sizes: tuple[int, ...], tokens: int) -> int:
    return sizes[bisect_left(sizes, tokens)] if sizes and tokens <= sizes[-1] else 0
