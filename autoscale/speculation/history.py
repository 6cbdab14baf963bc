"""Learns from verified drafts: acceptance by position, by request, and by the drafter's confidence."""

from collections.abc import Iterable, Sequence

import numpy as np

from autoscale.speculation.acceptance import Acceptance, Counts
from autoscale.speculation.marginal import Calibration
from autoscale.speculation.messages import Step
from autoscale.speculation.request_acceptance import RequestAcceptance

MAX_PENDING_STEPS = 32
MAX_SCORED_REQUESTS = 32  # In a larger batch, requests take turns.


class DraftHistory:
    """Queues steps and counts them together in `flush`, because numpy's overhead is per call."""

    def __init__(self, max_k: int, blocks: Sequence[int] = ()) -> None:
        self.by_position = Acceptance(max(max_k, 1), blocks)
        self.by_request = RequestAcceptance()
        self.by_confidence = Calibration()
        self._max_k = max_k
        self._pending: dict[int, list[Step]] = {}  # By the longest draft verified.
        self._skipped = self._turn = 0

    def record_verified(self, step: Step) -> None:
        step = step.drafters_part()
        self._queue(min(max(set(step.verified)), self._max_k), step)

    def record_scored(self, step: Step) -> None:
        """For drafts cut by confidence. It counts cut tokens too, since only the easy ones are verified."""
        self._turn += 1
        stride = 1 + len(step.trials) // MAX_SCORED_REQUESTS
        requests, tried, hits = tuple(step.trials)[self._turn % stride :: stride], [], []
        for request in requests:
            trials = step.trials[request]
            for confidence, accepted in trials:
                self.by_confidence.record(confidence, accepted)
            tried.append(len(trials))
            _, last_accepted = trials[-1]  # Only the last can be wrong.
            hits.append(len(trials) if last_accepted else len(trials) - 1)
        scored = Step(step.load, step.drafted, tuple(tried), tuple(hits), step.seconds, requests)
        self._queue(self._max_k if tried else 0, scored)

    def skip(self) -> None:
        """A step that is not learned from still makes the estimates older."""
        self._skipped += 1

    def flush(self) -> None:
        pending, self._pending = self._pending, {}
        for k, steps in pending.items():
            elapsed, self._skipped = len(steps) + self._skipped, 0
            self.by_position.age(elapsed)
            self.by_request.age(elapsed)
            if not k:
                continue
            verified = _joined(step.verified for step in steps)
            accepted = np.minimum(_joined(step.accepted for step in steps), verified)
            self.by_position.record(k, verified, accepted)
            batches = [step.requests for step in steps if step.requests is not None]
            if len(batches) == len(steps):
                self.by_request.record(batches, verified, accepted)

    def _queue(self, longest: int, step: Step) -> None:
        self._pending.setdefault(longest, []).append(step)
        if len(self._pending[longest]) > MAX_PENDING_STEPS:
            self.flush()


def _joined(rows: Iterable[tuple[int, ...]]) -> Counts:
    """Concatenates through bytes, which is several times faster than having numpy read the integers."""
    return np.frombuffer(b"".join(map(bytes, rows)), np.uint8)
