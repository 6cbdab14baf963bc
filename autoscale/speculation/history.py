"""Learns from verified drafts: acceptance by position, by request, and by the drafter's confidence.

A LoRA adapter changes the target and not its drafter, so each has its own acceptance by position.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from autoscale.speculation.acceptance import Acceptance, Counts
from autoscale.speculation.kalman import Floats
from autoscale.speculation.marginal import Calibration
from autoscale.speculation.messages import Step
from autoscale.speculation.request_acceptance import RequestAcceptance

BASE = ""  # In place of an adapter's name.
MAX_PENDING_STEPS = 32
MAX_SCORED_REQUESTS = 32  # In a larger batch, requests take turns.


class DraftHistory:
    """Queues steps and counts them together in `flush`, because numpy's overhead is per call."""

    def __init__(self, max_k: int, blocks: Sequence[int] = ()) -> None:
        self.by_adapter: defaultdict[str, Acceptance] = defaultdict(lambda: Acceptance(max(max_k, 1), blocks))
        self.base = self.by_adapter[BASE]
        self._adapter_of: dict[str, str] = {}
        self.by_request = RequestAcceptance()
        self.by_confidence = Calibration()
        self._max_k = max_k
        self._pending: dict[int, list[Step]] = {}  # By the longest draft verified.
        self._skipped = self._turn = 0

    def assign(self, request: str, adapter: str) -> None:
        self._adapter_of[request] = adapter

    def forget(self, request: str) -> None:
        if request in self._adapter_of:
            self.flush()
            del self._adapter_of[request]
        self.by_request.forget(request)

    def leading(self, requests: Sequence[str]) -> Acceptance:
        """The acceptance to plan with: that of most requests, among those for which drafts are of any use."""
        if not (self._adapter_of and requests):
            return self.base
        counts = Counter(self._adapters(requests))
        return self.by_adapter[
            max(counts, key=lambda name: (not self.by_adapter[name].useless, counts[name]))
        ]

    def relative(self, requests: Sequence[str], leading: Acceptance, by_request: bool) -> Floats | None:
        """Each request's acceptance over the leading one, or None if they cannot be told apart."""
        if self._adapter_of and len(set(adapters := self._adapters(requests))) > 1:
            first_chance = {name: self.by_adapter[name].chances([1])[0, 0] for name in set(adapters)}
            ratios: Floats = np.array([first_chance[name] for name in adapters]) / leading.chances([1])[0, 0]
            return ratios
        return self.by_request.relative(requests) if by_request else None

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
            self.by_request.age(elapsed)
            for acceptance in self.by_adapter.values():
                acceptance.age(elapsed)
            if not k:
                continue
            verified = _joined(step.verified for step in steps)
            accepted = np.minimum(_joined(step.accepted for step in steps), verified)
            batches = [step.requests for step in steps if step.requests is not None]
            if are_named := len(batches) == len(steps):
                self.by_request.record(batches, verified, accepted)
            if are_named and self._adapter_of:
                self._record_by_adapter(k, [name for batch in batches for name in batch], verified, accepted)
            else:
                self.base.record(k, verified, accepted)

    def _record_by_adapter(self, k: int, requests: Sequence[str], verified: Counts, accepted: Counts) -> None:
        adapters = np.array(self._adapters(requests))
        for name in np.unique(adapters[verified > 0]).tolist():
            self.by_adapter[name].record(k, verified[adapters == name], accepted[adapters == name])

    def _adapters(self, requests: Sequence[str]) -> list[str]:
        return [self._adapter_of.get(request, BASE) for request in requests]

    def _queue(self, longest: int, step: Step) -> None:
        self._pending.setdefault(longest, []).append(step)
        if len(self._pending[longest]) > MAX_PENDING_STEPS:
            self.flush()


def _joined(rows: Iterable[tuple[int, ...]]) -> Counts:
    """Concatenates through bytes, which is several times faster than having numpy read the integers."""
    return np.frombuffer(b"".join(map(bytes, rows)), np.uint8)
