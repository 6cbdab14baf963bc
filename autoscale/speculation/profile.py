"""The steps that an engine times at start-up, so that no user's request pays for learning the machine."""

import math
from collections import deque
from dataclasses import replace
from typing import NamedTuple

from autoscale.speculation.controller import Controller
from autoscale.speculation.messages import Load, Plan, Reason, Step

BATCHES = (1, 4, 16, 64, 256)
SHORT_PROMPT, LONG_PROMPT = 4, 2048
LONG_BATCH = 16  # The requests that join at this size have long prompts, to show what context costs.
LONG_SHARE = 0.2  # Of the time that is left.
MIN_STEPS, MAX_STEPS = 2, 6  # For each plan. Its first step still verifies the drafts of the one before.


class Shape(NamedTuple):
    """A step's requests, and the longest and shortest of the drafts that it makes."""

    batch: int
    longest: int
    shortest: int
    prompt_tokens: int = SHORT_PROMPT
    """For each request that joins in it."""


class Profile:
    """Stands in for the controller. It runs a few values of K at each batch size, from the smallest up.

    What it has timed so far predicts the next size, and it leaves out what would not fit in the budget.
    """

    def __init__(self, controller: Controller, max_batch: int, budget_s: float) -> None:
        self.steps: list[Step] = []
        self._controller = controller
        self._batches = deque(sorted({min(batch, max_batch) for batch in BATCHES}))
        self._left_s = budget_s
        self._shapes: deque[Shape] = deque()
        self._shape = Shape(0, 0, 0)

    def next_shape(self) -> Shape | None:
        """None once the profile is complete."""
        if not self._shapes and self._batches:
            self._shapes = deque(self._affordable_shapes(self._batches.popleft()))
        self._shape = self._shapes.popleft() if self._shapes and self._left_s > 0 else Shape(0, 0, 0)
        return self._shape if self._shape.batch else None

    def plan(self, load: Load) -> Plan:
        longest, shortest = self._shape.longest, self._shape.shortest
        lengths = tuple(shortest if row % 2 else longest for row in range(load.draftable))
        return Plan(max(lengths, default=0), lengths, Reason.PINNED)

    def observe(self, step: Step) -> None:
        if self.steps:  # The first may take many seconds, to compile kernels.
            self._left_s -= step.seconds
        self.steps.append(replace(step, load=replace(step.load, requests=None), requests=None, trials={}))

    def _affordable_shapes(self, batch: int) -> list[Shape]:
        max_k = self._controller.choices[-1]
        middle = min(3, max_k)
        drafts = dict.fromkeys([(0, 0), (1, 1), (middle, middle), (middle, middle // 2), (max_k, max_k)])
        plans = [Shape(batch, *each) for each in drafts if batch > 1 or each[0] == each[1]]
        if not self.steps:
            return [plan for plan in [plans[0], *plans] for _ in range(MIN_STEPS + 1)]
        self._controller.calibrate(self.steps)
        # The batch fills over a few steps, which times prefills and the launch of steps outside full graphs.
        prompt = self._affordable_prompt(batch) if batch == LONG_BATCH else SHORT_PROMPT
        shapes = [Shape(math.ceil(batch * quarters / 4), 0, 0, prompt) for quarters in (2, 3, 4)]
        left_s = self._left_s - sum(self._controller.step_s(each.batch, 1) for each in shapes)
        share_s = left_s / len(plans) / (len(self._batches) + 1)
        for plan in plans:
            step_s = self._controller.step_s(batch, plan.longest)
            count = max(MIN_STEPS, min(int(share_s / step_s), MAX_STEPS))
            if count * step_s < left_s / 2:  # Leave time for a larger batch, which says more than a longer K.
                shapes += [plan] * count
                left_s -= count * step_s
        return shapes if shapes[3:] else []

    def _affordable_prompt(self, batch: int) -> int:
        step_s = self._controller.step_s
        token_each_s = max(step_s(2 * batch, 0) - step_s(batch, 0), 1e-6)
        return max(SHORT_PROMPT, min(int(LONG_SHARE * self._left_s / token_each_s), LONG_PROMPT))
