"""A replica as a fluid: how its speed falls as its batch grows, and where it settles under a load."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from autoscale.replicas import LoadReport


@dataclass(frozen=True)
class Lengths:
    """A mean request, in tokens."""

    prompt: int
    answer: int

    @property
    def context(self) -> int:
        return self.prompt + self.answer // 2


class Pace(NamedTuple):
    """Near some batch, a token takes `alone_s`, and `crowding_s` more for each other request."""

    k: float
    accepted_length: float
    alone_s: float
    crowding_s: float
    """The other requests' prefills included."""
    prefill_s: float
    """What a request's own prompt adds to its first step."""

    def per_token_s(self, batch: float) -> float:
        return self.alone_s + self.crowding_s * batch

    def first_token_s(self, batch: float) -> float:
        """The rest of the step under way, if there is one, and then its own. No queue is counted."""
        return self.prefill_s + self.accepted_length * self.per_token_s(batch) * (1 + min(batch, 1) / 2)

    def drafted_for(self, share: float) -> "Pace":
        """The pace if only this share of the drafts arrive in time, and steps take just as long."""
        length = 1 + (self.accepted_length - 1) * share
        slowdown = self.accepted_length / length
        return Pace(self.k, length, self.alone_s * slowdown, self.crowding_s * slowdown, self.prefill_s)


class SimulatedEngine(Protocol):
    @property
    def lengths(self) -> Lengths: ...

    @property
    def max_batch(self) -> float: ...

    def pace(self, batch: float, acceptance: float | None) -> Pace:
        """With `batch` other requests running. An `acceptance` of None is the drafter's usual."""


def accepted_length(k: float, acceptance: float) -> float:
    """Tokens that a request gains in a step."""
    return float((1 - acceptance ** (k + 1)) / (1 - acceptance)) if acceptance < 1 else k + 1


def finished_per_s(engine: SimulatedEngine, pace: Pace, batch: float) -> float:
    return batch / pace.per_token_s(batch) / engine.lengths.answer


def steady_batch(engine: SimulatedEngine, requests_per_s: float, acceptance: float | None) -> float | None:
    """The mean batch of one replica at this rate, by Little's law. None if it cannot keep up."""
    tokens_per_s = requests_per_s * engine.lengths.answer
    batch = engine.max_batch
    for _ in range(8):  # Each round may land where K, and so the pace, is another.
        pace = engine.pace(batch, acceptance)
        slack = 1 - tokens_per_s * pace.crowding_s
        if tokens_per_s * pace.alone_s > slack * engine.max_batch:
            return None
        batch = tokens_per_s * pace.alone_s / slack
    return batch


def report_of(
    engine: SimulatedEngine, pace: Pace, arrivals_per_s: float, running: float, waiting: float
) -> LoadReport:
    queue_s = waiting / finished_per_s(engine, pace, running) if waiting else 0.0
    return LoadReport(
        arrivals_per_s,
        running,
        waiting,
        engine.max_batch,
        engine.lengths.answer,
        pace.per_token_s(running),
        pace.first_token_s(running) + queue_s,
        pace.alone_s,
    )
