"""Turning a replica's running totals into the report that its policy reads."""

from collections import deque
from collections.abc import Mapping

from prometheus_client import CollectorRegistry

from autoscale.replicas import WINDOW_S, LoadReport

_DECODING_S = "vllm:inter_token_latency_seconds_sum"  # Each request's time between its steps.
_TOKENS = "vllm:generation_tokens_total"
_FIRST_S, _FIRSTS = "vllm:time_to_first_token_seconds_sum", "vllm:time_to_first_token_seconds_count"
_ANSWER_TOKENS, _ANSWERS = "vllm:request_generation_tokens_sum", "vllm:request_generation_tokens_count"
_RUNNING, _KV_USE = "vllm:num_requests_running", "vllm:kv_cache_usage_perc"
_NAMES = (_DECODING_S, _TOKENS, _FIRST_S, _FIRSTS, _ANSWER_TOKENS, _ANSWERS, _RUNNING, _KV_USE)
ANSWERS_REMEMBERED = 100


class Rates:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, Mapping[str, float]]] = deque()

    def of(self, now_s: float, totals: Mapping[str, float]) -> dict[str, float]:
        """How fast each total has grown over the last `WINDOW_S`."""
        self._readings.append((now_s, totals))
        while len(self._readings) > 2 and now_s - self._readings[1][0] >= WINDOW_S:
            self._readings.popleft()
        then_s, earlier = self._readings[0]
        return {name: (total - earlier[name]) / (now_s - then_s or 1) for name, total in totals.items()}


class LoadMeter:
    def __init__(self, registry: CollectorRegistry, batch: int) -> None:
        self._registry, self._batch = registry.restricted_registry(_NAMES), batch
        self._rates = Rates()
        self._answers: tuple[float, float] | None = None
        self._answer_tokens = 0.0

    def read(self, now_s: float, arrivals: int, held: int, alone_per_token_s: float) -> LoadReport:
        totals = dict.fromkeys(_NAMES, 0.0) | {"arrivals": arrivals}
        for family in self._registry.collect():
            for sample in family.samples:
                totals[sample.name] += sample.value
        rates = self._rates.of(now_s, totals)
        self._follow_answers(totals[_ANSWER_TOKENS], totals[_ANSWERS])
        running, decoded = totals[_RUNNING], rates[_TOKENS] - rates[_FIRSTS]
        return LoadReport(
            arrivals_per_s=rates["arrivals"],
            running=rates[_DECODING_S] or min(running, held),
            waiting=max(held - running, 0) if running else 0,
            max_running=min(
                self._batch, running / totals[_KV_USE] if running and totals[_KV_USE] else self._batch
            ),
            answer_tokens=self._answer_tokens,
            per_token_s=rates[_DECODING_S] / decoded if decoded > 0 else 0.0,
            first_token_s=rates[_FIRST_S] / rates[_FIRSTS] if rates[_FIRSTS] else 0.0,
            alone_per_token_s=alone_per_token_s,
        )

    def _follow_answers(self, tokens: float, answers: float) -> None:
        """Update the moving average of an answer's length, from vLLM's running totals."""
        earlier_tokens, earlier = self._answers or (tokens, answers)
        self._answers = tokens, answers
        new = answers - earlier
        if new > 0:
            old = min(earlier, ANSWERS_REMEMBERED) if self._answer_tokens else 0
            self._answer_tokens = (self._answer_tokens * old + tokens - earlier_tokens) / (old + new)
