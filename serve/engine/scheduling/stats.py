"""Running counts of what was drafted and accepted."""

from collections import Counter

from autoscale.speculation import Explanation, Step
from configs.schema.fleet import K
from serve.protocol.reports import SpeculationState

_KEPT_PER_STEP = 0.98
_LAUNCHES = {"FULL": "full", "PIECEWISE": "piecewise", "NONE": "eager"}


class DraftStats:
    def __init__(self, max_k: int) -> None:
        self._max_k = max_k
        self._verified: Counter[int] = Counter()
        self._accepted: Counter[int] = Counter()
        self._recent_tokens = self._recent_requests = 0.0
        self._lookup_tokens = self._lookup_accepted_tokens = 0
        self._saved_s = self._unrated_s = 0.0
        self.steps_by_k = [0] * (max_k + 1)
        self._steps_by_launch: dict[str, int] = dict.fromkeys(("prefill", *_LAUNCHES.values()), 0)

    def record_launch(self, graph_mode: str, has_prefill: bool) -> None:
        self._steps_by_launch["prefill" if has_prefill else _LAUNCHES[graph_mode]] += 1

    def record(self, step: Step) -> None:
        self._unrated_s += step.seconds
        drafted = step.drafters_part()
        self._verified.update(drafted.verified)
        self._accepted.update(drafted.accepted)
        self._lookup_tokens += sum(step.verified) - sum(drafted.verified)
        self._lookup_accepted_tokens += sum(step.accepted) - sum(drafted.accepted)
        self._recent_tokens = self._recent_tokens * _KEPT_PER_STEP + len(step.accepted) + sum(step.accepted)
        self._recent_requests = self._recent_requests * _KEPT_PER_STEP + len(step.accepted)

    def state(self, mode: K, explanation: Explanation) -> SpeculationState:
        if explanation.gain is not None:  # It covers the steps since the replica last asked.
            self._saved_s, self._unrated_s = self._saved_s + self._unrated_s * (explanation.gain - 1), 0.0
        return SpeculationState(
            k=explanation.best_k if mode == "adaptive" else mode,
            mode=mode,
            reason=explanation.reason,
            tokens_per_s=explanation.tokens_per_s,
            acceptance=list(explanation.acceptance),
            estimated_gain=explanation.gain,
            drafter_useless=explanation.drafter_useless,
            drafted_tokens=self._by_position(self._verified),
            accepted_tokens=self._by_position(self._accepted),
            lookup_tokens=self._lookup_tokens,
            lookup_accepted_tokens=self._lookup_accepted_tokens,
            saved_s=self._saved_s,
            acceptance_by_adapter={
                name: list(each) for name, each in explanation.acceptance_by_adapter.items()
            },
            steps_by_k=list(self.steps_by_k),
            steps_by_launch=dict(self._steps_by_launch),
            accepted_length=self._recent_tokens / self._recent_requests if self._recent_requests else None,
        )

    def _by_position(self, lengths: Counter[int]) -> list[int]:
        return [
            sum(n for length, n in lengths.items() if length > position) for position in range(self._max_k)
        ]
