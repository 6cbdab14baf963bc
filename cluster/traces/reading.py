"""Any trace file as each model's load over time."""

import math
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import numpy as np

from autoscale.simulation.engine import Lengths
from autoscale.simulation.traces import TICK_S, TrafficTrace
from cluster.common.console import err
from cluster.traces.rates import MAX_DAYS, load_rates
from cluster.traces.requests import Requests, load_requests
from configs.errors import UserError

DAY_S = 86_400
SMOOTHING_S = 60  # The simulator itself allows for the chance in arrivals.


def load_traces(path: Path, models: Sequence[str]) -> list[TrafficTrace]:
    """One trace for each model."""
    if (requests := load_requests(path)) is None:
        return load_rates(path, models)
    first_s, span_s = _busiest_days(path, requests)
    return [_trace_of(path, requests, model, models, first_s, span_s) for model in models]


def _busiest_days(path: Path, requests: Requests) -> tuple[float, float]:
    """When the part that is simulated begins, and how long it lasts."""
    if (span_s := float(requests.times_s[-1])) <= MAX_DAYS * DAY_S:
        return 0.0, span_s
    by_day = np.bincount((requests.times_s // DAY_S).astype(int))
    first = int(np.convolve(by_day, np.ones(MAX_DAYS), "valid").argmax())
    err.print(
        f"note: {path} lasts {len(by_day):,} days; its busiest {MAX_DAYS} are used, from day {first + 1}",
        style="yellow",
    )
    return first * DAY_S, MAX_DAYS * DAY_S


def _trace_of(
    path: Path, requests: Requests, model: str, fleet: Sequence[str], first_s: float, span_s: float
) -> TrafficTrace:
    rows = (
        requests.rows_of(model, fleet)
        & (requests.times_s >= first_s)
        & (requests.times_s <= first_s + span_s)
    )
    if not (answered := rows & (requests.answer_tokens > 0)).any():
        raise UserError(f"{path}: holds no answered request for {model}; choose another with --model")
    means = (
        max(round(each[answered].mean()), 1) for each in (requests.prompt_tokens, requests.answer_tokens)
    )
    ticks = max(math.ceil(span_s / TICK_S), 1)
    counts, _ = np.histogram(requests.times_s[rows], ticks, (first_s, first_s + ticks * TICK_S))
    window = np.ones(min(round(SMOOTHING_S / TICK_S), ticks))
    smoothed = np.convolve(counts / np.convolve(np.ones(ticks), window[::-1], "same"), window, "same")
    rates = smoothed * counts.sum() / smoothed.sum() / TICK_S
    return TrafficTrace(rates, None, requests.start + timedelta(seconds=first_s), Lengths(*means))
