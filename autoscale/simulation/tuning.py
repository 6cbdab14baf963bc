"""Searches an autoscaler's settings for the fewest replica-hours that still reach the goal."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autoscale.simulation.latency import GOAL
from autoscale.simulation.outcome import SimulationResult

Settings = dict[str, Any]

STRIDES = (4, 2, 1, 1)  # In a knob's values, for each pass over the knobs.
FIRST_NUDGE, NUDGES = 8, 7  # In the dial's values.


@dataclass(frozen=True)
class Tuned:
    settings: Settings
    attainment: float
    replica_hours: float

    @property
    def rank(self) -> tuple[float, float]:
        """Lower is better: nearer to the goal, and then cheaper."""
        return -min(self.attainment, GOAL), self.replica_hours


class Search:
    """Moves one knob at a time. After each move, `dial` is turned until the goal is just reached.

    Each knob lists its values in order. The dial's are many, and run from the cheapest to the safest.
    """

    def __init__(
        self, run: Callable[[Settings], SimulationResult], knobs: Mapping[str, Sequence[Any]], dial: str
    ) -> None:
        self._run, self._knobs, self._dial = run, knobs, dial
        self._tried: dict[tuple[Any, ...], Tuned] = {}

    def best(self, starts: Sequence[Settings]) -> Tuned:
        """Every start gets the first pass. The best of them gets the others."""
        leaders = [self._pass(self.dialled(start), STRIDES[0]) for start in starts]
        best = min(leaders, key=lambda each: each.rank)
        for stride in STRIDES[1:]:
            best = self._pass(best, stride)
        return best

    def _pass(self, best: Tuned, stride: int) -> Tuned:
        for name, step in itertools.product(self._knobs, (stride, -stride)):
            while name != self._dial:
                rival = self.dialled(self._moved(best.settings, name, step), best)
                if rival.rank >= best.rank:
                    break
                best = rival
        return best

    def dialled(self, settings: Settings, to_beat: Tuned | None = None) -> Tuned:
        """Steps double until the goal is crossed, then halve."""
        tried = [self._try(settings)]
        step, crossed = FIRST_NUDGE, False
        for _ in range(NUDGES if to_beat else 2 * NUDGES):
            last = tried[-1]
            short = last.attainment < GOAL
            if len(tried) > 1:
                crossed |= short != (tried[-2].attainment < GOAL)
                step = step // 2 if crossed else 2 * step
            costs_more = (
                to_beat and to_beat.attainment >= GOAL and last.replica_hours >= to_beat.replica_hours
            )
            if not step or (short and costs_more):
                break
            tried.append(self._try(self._moved(last.settings, self._dial, step if short else -step)))
        return min(tried, key=lambda each: each.rank)

    def _moved(self, settings: Settings, name: str, step: int) -> Settings:
        values = self._knobs[name]
        return settings | {name: values[min(max(values.index(settings[name]) + step, 0), len(values) - 1)]}

    def _try(self, settings: Settings) -> Tuned:
        key = tuple(settings[name] for name in self._knobs)
        if key not in self._tried:
            outcome = self._run(settings)
            self._tried[key] = Tuned(settings, outcome.attainment, outcome.replica_hours)
        return self._tried[key]
