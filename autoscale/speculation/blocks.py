"""The K controller for a drafter that makes its whole block in one pass, whatever K is."""

from collections.abc import Iterable, Sequence

from autoscale.speculation.belief import Floats
from autoscale.speculation.controller import Controller
from autoscale.speculation.cost import StepCost, Work
from autoscale.speculation.messages import Load, Reason
from autoscale.speculation.options import Forecast

SMALLEST_BAR = 0.1  # Below it, so little is cut that waiting for the confidences would cost more.


class BlockCost(StepCost):
    """Drafting costs as much at every K above 0."""

    def _linearise(self, works: Sequence[Work]) -> tuple[list[float], Floats]:
        return super()._linearise([work._replace(passes=min(work.passes, 1)) for work in works])


class BlockController(Controller):
    """K is how much of the block is verified. `Step.drafted` is 1 if a block was drafted."""

    def __init__(self, choices: Iterable[int] = (0, 1, 2, 3, 5, 7), seed: int = 0) -> None:
        super().__init__(choices, seed)
        self._cost = BlockCost(self._max_k)
        self._bar = 0.0

    def least_chance(self) -> float:
        """The chance of acceptance that earns a token of the last plan its verification. 0: verify them all.

        A pinned K and a probe are verified whole, so that they show what that K does.
        """
        return self._bar if self._last.reason is Reason.BEST and self._bar >= SMALLEST_BAR else 0.0

    def _review(self, load: Load) -> Forecast:
        outlook, self._bar = super()._review(load), 0.0
        k = self._best.k
        if k > 1 and self._cost.ready:
            drafted = load.draftable + load.joining
            whole = Work(load.expected, 1, k, k * drafted, load.context_tokens)
            # Priced on a batch that was really cut, which bears the cost of its unequal lengths.
            kept = (k + 1) * drafted // 2
            cut = whole._replace(longest=min(k, kept), draft_tokens=kept)
            (whole_s, cut_s), _ = self._cost.predict([whole, cut])
            rate = outlook.tokens_per_s[outlook.options.index(self._best)]
            self._bar = float(rate * (whole_s - cut_s) / (whole.draft_tokens - kept))
        return outlook
