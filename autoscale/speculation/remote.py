"""The K controller for a drafter that runs elsewhere."""

from collections.abc import Iterable

from autoscale.speculation.blocks import BlockCost
from autoscale.speculation.confident import ConfidenceController
from autoscale.speculation.cost import Work
from autoscale.speculation.messages import Load
from autoscale.speculation.options import Forecast, Option

LONGEST_WAIT_S = 2.0


class RemoteController(ConfidenceController):
    """Drafting costs the engine only its wait: the link, the pool's queue, and what was not drafted ahead.

    That has little to do with K, so it is learned as one cost for every K above 0.
    """

    def __init__(self, choices: Iterable[int] = (0, 1, 2, 3, 5, 7), seed: int = 0) -> None:
        super().__init__(choices, seed)
        self._cost = BlockCost(self._max_k)
        self.patience_s = LONGEST_WAIT_S
        """How long to wait for drafts: the time that they should save."""

    @property
    def drafts(self) -> bool:
        return bool(self._best.k if self._pinned is None else self._pinned)

    def _review(self, load: Load) -> Forecast:
        outlook = super()._review(load)
        plain_s, requests = outlook.seconds.item(0), load.expected
        if self._pinned:  # The operator wants K tokens, so they get twice the most that they could save.
            saved_s = 2 * (self._pinned + 1) * plain_s
        else:
            option = self._best if self._best.k else Option(self.choices[:2][-1])
            row, k = outlook.options.index(option), option.k
            tokens = outlook.tokens_per_s.item(row) * outlook.seconds.item(row)
            (verifying_s,), _ = self._cost.predict([Work(requests, 0, k, k * requests, load.context_tokens)])
            saved_s = tokens / requests * plain_s - float(verifying_s)
        # Half a step at least, so that a probe can show a pool to be better than it was.
        self.patience_s = min(max(saved_s, plain_s / 2), LONGEST_WAIT_S)
        return outlook
