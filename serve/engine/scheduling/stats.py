"""Running counts of what was drafted and accepted."""

from collections import Counter

from autoscale.speculation import Step

_KEPT_PER_STEP = 0.98


class Tally:
    def __init__(self, max_k: int) -> None:
        self._max_k = max_k
        self._verified: Counter[int] = Counter()
        self._accepted: Counter[int] = Counter()
        self._recent_tokens = self._recent_requests = 0.0
        self.lookup_tokens = self.lookup_accepted_tokens = 0
        self.steps_by_k = [0] * (max_k + 1)

    def record(self, step: Step) -> None:
        drafted = step.drafters_part()
        self._verified.update(drafted.verified)
        self._accepted.update(drafted.accepted)
        self.lookup_tokens += sum(step.verified) - sum(drafted.verified)
        self.lookup_accepted_tokens += sum(step.accepted) - sum(drafted.accepted)
        self._recent_tokens = self._recent_tokens * _KEPT_PER_STEP + len(step.accepted) + sum(step.accepted)
        self._recent_requests = self._recent_requests * _KEPT_PER_STEP + len(step.accepted)

    @property
    def drafted_tokens(self) -> list[int]:
        return self._by_position(self._verified)

    @property
    def accepted_tokens(self) -> list[int]:
        return self._by_position(self._accepted)

    @property
    def accepted_length(self) -> float | None:
        return self._recent_tokens / self._recent_requests if self._recent_requests else None

    def _by_position(self, lengths: Counter[int]) -> list[int]:
        return [
            sum(n for length, n in lengths.items() if length > position) for position in range(self._max_k)
        ]
