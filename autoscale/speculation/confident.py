"""The K controller for a drafter that says how sure it is of each token.

Each draft then ends where its tokens stop paying, which beats any one K. What is left to decide is whether
to draft at all, and the prices.
"""

from collections.abc import Collection, Iterable

from autoscale.speculation.controller import Controller
from autoscale.speculation.cost import Work
from autoscale.speculation.marginal import Calibration, MarginalCosts
from autoscale.speculation.messages import Load, Plan, Reason, Step
from autoscale.speculation.options import Forecast

MOST_SCORED = 32  # In a larger batch, requests take turns.


class ConfidenceController(Controller):
    """It learns acceptance from `Step.trials`, since the tokens that were verified are the easy ones."""

    def __init__(self, choices: Iterable[int] = (0, 1, 2, 3, 5, 7), seed: int = 0) -> None:
        super().__init__(choices, seed)
        self._calibration = Calibration()
        self._costs = MarginalCosts.free()
        self._turn = 0

    def plan(self, load: Load) -> Plan:
        plan = super().plan(load)
        if (
            not plan.k or plan.reason is not Reason.BEST
        ):  # A probe is uncut, so that it can correct the prices.
            return plan
        # A request that was given less than K is a hard one, or is repeating itself, and keeps its limit.
        lengths = bytes(plan.lengths).replace(bytes([plan.k]), bytes([self._max_k]))
        return Plan(self._max_k, tuple(lengths), plan.reason, plan.lookup_lengths, self._costs)

    def _setting_of(self, step: Step) -> int:
        return min(step.drafted, 1)

    def _note_drafts(self, step: Step) -> None:
        self._turn += 1
        stride = 1 + len(step.trials) // MOST_SCORED
        requests, tried, hits = tuple(step.trials)[self._turn % stride :: stride], [], []
        for request in requests:
            trials = step.trials[request]
            for confidence, accepted in trials:
                self._calibration.record(confidence, accepted)
            tried.append(len(trials))
            hits.append(len(trials) - (not trials[-1][1]))  # Only the last can be wrong.
        scored = Step(step.load, step.drafted, tuple(tried), tuple(hits), step.seconds, requests)
        self._queue(self._max_k if tried else 0, scored)

    def _rivals(self) -> Collection[int]:
        return self.choices[:1] if self._best.k else self.choices[:2]

    def _review(self, load: Load) -> Forecast:
        outlook = super()._review(load)
        rate = outlook.tokens_per_s.item(outlook.options.index(self._best))
        # Slopes over a range of lengths, so that one K's own correction does not sway them.
        k, requests = max(min(2 * self._best.k, self._max_k), min(self._max_k, 3), 1), load.expected
        whole = Work(requests, k, k, k * requests, load.context_tokens)
        (whole_s, short_s), _ = self._cost.predict([whole, whole._replace(longest=0, draft_tokens=0)])
        pass_s, row_s = self._cost.pass_s
        token_s = max(whole_s - short_s, 0.0) / whole.draft_tokens
        chances, overall = tuple(self._calibration.chances), self._calibration.overall
        self._costs = MarginalCosts(
            chances, float(rate * token_s), rate * row_s, rate * pass_s, rate, overall
        )
        return outlook

    def _sentence(self, useless: bool) -> str:
        sentence = super()._sentence(useless)
        if self._pinned is None and self._best.k:
            return f"{sentence} Each draft is longer or shorter than that, by the drafter's confidence."
        return sentence
