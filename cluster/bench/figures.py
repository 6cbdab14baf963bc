"""From timed answers to the figures that are reported."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cluster.bench.traffic import Answer, PhaseRun


@dataclass(frozen=True)
class LatencyTarget:
    first_token_s: float
    per_token_s: float

    def met_by(self, answer: Answer) -> bool:
        return answer.first_token_s <= self.first_token_s and (answer.per_token_s or 0) <= self.per_token_s


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Percentiles | None":
        known = [value for value in values if value is not None]
        return cls(*np.percentile(known, (50, 90, 99)).tolist()) if known else None


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))

    def times(self, factor: float) -> "Spread":
        return Spread(self.median * factor, self.low * factor, self.high * factor)

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


@dataclass(frozen=True)
class Figures:
    requests: int
    failures: int
    first_failure: str | None
    """Only the kind of failure. The details may quote a prompt, and people share results."""
    tokens_per_s: float
    goodput_tokens_per_s: float
    """Counts only the answers that met the latency target."""
    first_token_s: Percentiles | None
    per_token_s: Percentiles | None
    answer_tokens: float | None = None
    """The mean length of the answers."""

    @classmethod
    def of(cls, runs: Sequence[PhaseRun], target: LatencyTarget) -> "Figures":
        answers = [answer for run in runs for answer in run.answers]
        failures = [failure for run in runs for failure in run.failures]
        return cls(
            requests=len(answers) + len(failures),
            failures=len(failures),
            first_failure=failures[0].partition(": ")[0] if failures else None,
            tokens_per_s=tokens_per_s(runs),
            goodput_tokens_per_s=sum(a.tokens for a in answers if target.met_by(a))
            / sum(r.seconds for r in runs),
            first_token_s=Percentiles.of(answer.first_token_s for answer in answers),
            per_token_s=Percentiles.of(answer.per_token_s for answer in answers),
            answer_tokens=statistics.fmean(answer.tokens for answer in answers) if answers else None,
        )


def tokens_per_s(runs: Sequence[PhaseRun]) -> float:
    """Generated tokens over wall time, prefills included."""
    return sum(answer.tokens for run in runs for answer in run.answers) / sum(run.seconds for run in runs)
