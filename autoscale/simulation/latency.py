"""From a batch's mean pace to the latencies of its requests, which are spread log-logistically around it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autoscale.simulation.engine import Pace
from autoscale.simulation.traces import Floats
from configs.schema.policy import Policy

GOAL = 0.99  # The share of requests that should meet both targets.

# Standard deviations of a logarithm, among the requests of one moment.
ANSWER_SPREAD = 0.12  # Some answers are easier to draft than others.
PROMPT_SPREAD = 0.4
QUEUE_SPREAD = 0.1


@dataclass(frozen=True)
class Latency:
    """A distribution for each moment."""

    mean_s: Floats
    spread: Floats

    def share_within(self, seconds: float) -> Floats:
        logits = (np.log(seconds / self.mean_s) / self.spread + self.spread / 2) * math.pi / math.sqrt(3)
        shares: Floats = (1 + np.tanh(logits / 2)) / 2
        return shares

    def quantile_s(self, share: float, weights: Floats) -> float:
        """Over all moments, by bisection."""
        low, high = 1e-6, 1e8
        for _ in range(30):
            middle = math.sqrt(low * high)
            enough = self.share_within(middle) @ weights >= share * weights.sum()
            low, high = (low, middle) if enough else (middle, high)
        return high


@dataclass(frozen=True)
class Latencies:
    first_token: Latency
    per_token: Latency

    @classmethod
    def of(
        cls, paces: Sequence[Pace], batches: Sequence[float], queue_s: Floats | float = 0.0
    ) -> "Latencies":
        moments = [
            (pace.first_token_s(batch), pace.per_token_s(batch), pace.alone_s, pace.crowding_s)
            for pace, batch in zip(paces, batches, strict=True)
        ]
        service_s, per_token_s, alone_s, crowding_s = np.array(moments).T
        # A batch that is fed at random has a negative binomial size, and this is what that does to its pace.
        variance = np.log1p((1 - alone_s / per_token_s) * crowding_s / alone_s)
        first_token_s = np.maximum(service_s, 1e-4) + queue_s
        first_spread = QUEUE_SPREAD + (PROMPT_SPREAD - QUEUE_SPREAD) * (1 - queue_s / first_token_s)
        return cls(
            Latency(first_token_s, first_spread), Latency(per_token_s, np.sqrt(ANSWER_SPREAD**2 + variance))
        )

    def attainment(self, policy: Policy) -> Floats:
        """At each moment, the share of requests that meet both targets."""
        first = self.first_token.share_within(policy.first_token_ms / 1000)
        return first * self.per_token.share_within(policy.per_token_ms / 1000)
