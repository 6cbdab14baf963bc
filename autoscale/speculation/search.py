"""The K controller for a drafter that searches the text, and so has no draft for most requests."""

import math
from collections.abc import Iterable, Sequence

from autoscale.speculation.belief import Floats
from autoscale.speculation.controller import Controller
from autoscale.speculation.cost import StepCost, Work
from autoscale.speculation.messages import Step
from autoscale.speculation.options import Forecast

MEMORY_SEARCHES = 500


class SearchCost(StepCost):
    """The search runs whatever K is, so a step in which it finds nothing is a step at K=0."""

    def _linearise(self, works: Sequence[Work]) -> tuple[list[float], Floats]:
        return super()._linearise([work._replace(passes=0) for work in works])


class SearchController(Controller):
    """K is the best length for a draft that is found. How many are changes only the throughput to expect."""

    def __init__(self, choices: Iterable[int] = (0, 1, 2, 3, 5, 7), seed: int = 0) -> None:
        super().__init__(choices, seed)
        self._cost = SearchCost(self._max_k)
        self._searches = self._finds = 1.0

    def observe_searches(self, searches: int, finds: int) -> None:
        kept = math.exp(-searches / MEMORY_SEARCHES)
        self._searches, self._finds = self._searches * kept + searches, self._finds * kept + finds

    def _work_in(self, step: Step) -> Work:
        return super()._work_in(step)._replace(passes=0)

    def _expected_tokens_per_s(self, outlook: Forecast) -> Floats:
        found, seconds = self._finds / self._searches, outlook.seconds
        tokens = outlook.tokens_per_s * seconds
        mean_tokens, mean_s = (found * each + (1 - found) * each[0] for each in (tokens, seconds))
        rates: Floats = mean_tokens / mean_s
        return rates
