"""What replicas tell the policy. Every field is a plain number, because Ray Serve carries nothing else."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

WINDOW_S = 10.0  # What a report covers, and how often Serve forwards one.
STALE_S = 45.0


class LoadReport(NamedTuple):
    """A target replica's last `WINDOW_S`. A time or a length that it does not know is 0."""

    arrivals_per_s: float
    running: float
    waiting: float
    max_running: float
    """The batch that `max_num_seqs` and the KV cache allow."""
    answer_tokens: float
    """The mean length of recent answers."""
    per_token_s: float
    """`running` over the tokens generated in a second. Acceptance and K reach the policy through this."""
    first_token_s: float
    alone_per_token_s: float = 0.0
    """What `per_token_s` would be for a lone request, at the K in force. Better too low than too high."""


class PoolUse(NamedTuple):
    busy: float
    """The share of its time that a drafter replica spends drafting."""


R = TypeVar("R", LoadReport, PoolUse)

_ZERO_IF_UNKNOWN = {"max_running", "answer_tokens", "per_token_s", "first_token_s", "alone_per_token_s"}


def mean_report(reports: Iterable[tuple[float, R]], ready: int, now_s: float) -> R | None:
    """Averages the replicas' latest (time, report) pairs. None unless most are fresh and valid."""
    fresh = [
        report
        for at_s, report in reports
        if abs(now_s - at_s) <= STALE_S and all(0 <= value < math.inf for value in report)
    ]
    if 2 * len(fresh) <= ready or not fresh:
        return None
    means = []
    for field, values in zip(fresh[0]._fields, zip(*fresh, strict=True), strict=True):
        known = sum(map(bool, values)) if field in _ZERO_IF_UNKNOWN else len(values)
        means.append(sum(values) / max(known, 1))
    return type(fresh[0])(*means)
