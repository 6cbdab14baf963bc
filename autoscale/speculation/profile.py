"""The steps that an engine times at start-up, so that no user's request pays for learning the machine."""

from collections import deque
from dataclasses import replace

from autoscale.speculation.controller import Controller
from autoscale.speculation.messages import Load, Plan, Reason, Step

BATCHES = (1, 4, 16, 64, 256)
MIN_STEPS, MAX_STEPS = 2, 6  # For each plan. Its first step still verifies the drafts of the one before.


class Profile:
    """Stands in for the controller. It runs a few values of K at each batch size, from the smallest up.

    What it has timed so far predicts the next size, and it leaves out what would not fit in the budget.
    """

    def __init__(self, controller: Controller, max_batch: int, budget_s: float) -> None:
        self.steps: list[Step] = []
        self._controller = controller
        self._batches = deque(sorted({min(batch, max_batch) for batch in BATCHES}))
        self._left_s = budget_s
        self._drafts: deque[tuple[int, int]] = deque()  # For each step: its longest draft and its shortest.
        self._batch = 0

    def next_batch(self) -> int:
        """How many requests the next step should have. 0 once the profile is complete."""
        if not self._drafts and self._batches:
            self._batch = self._batches.popleft()
            self._drafts = deque(self._affordable_drafts())
        return self._batch if self._drafts and self._left_s > 0 else 0

    def plan(self, load: Load) -> Plan:
        longest, shortest = self._drafts.popleft() if self._drafts else (0, 0)
        lengths = tuple(shortest if row % 2 else longest for row in range(load.draftable))
        return Plan(max(lengths, default=0), lengths, Reason.PINNED)

    def observe(self, step: Step) -> None:
        if self.steps:  # The first may take many seconds, to compile kernels.
            self._left_s -= step.seconds
        self.steps.append(replace(step, load=replace(step.load, requests=None), requests=None, trials={}))

    def _affordable_drafts(self) -> list[tuple[int, int]]:
        max_k, batch = self._controller.choices[-1], self._batch
        middle = min(3, max_k)
        plans = list(dict.fromkeys([(0, 0), (1, 1), (middle, middle), (max_k, max_k)]))
        if batch > 1:
            plans.insert(-1, (middle, middle // 2))
        if not self.steps:
            return [plan for plan in [(0, 0), *plans] for _ in range(MIN_STEPS + 1)]
        self._controller.calibrate(self.steps)
        drafts, left_s = [], self._left_s
        share_s = left_s / len(plans) / (len(self._batches) + 1)
        for plan in plans:
            step_s = self._controller.step_s(batch, plan[0])
            count = max(MIN_STEPS, min(int(share_s / step_s), MAX_STEPS))
            if count * step_s < left_s / 2:  # Leave time for a larger batch, which says more than a longer K.
                drafts += [plan] * count
                left_s -= count * step_s
        return drafts
