"""An engine from the output of `specfleet bench --json`, and how well it predicts what it was not given."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np

from autoscale.simulation.calibrated import CalibratedEngine, Level, chance_of_acceptance
from autoscale.simulation.engine import Lengths, steady_batch
from autoscale.simulation.latency import Latencies
from cluster.bench.single import Measurement
from configs.errors import UserError
from configs.files.text_file import read_text

MAX_BYTES = 64 << 20
_FIX = "make one with `specfleet bench FILE --concurrency 1,4,16 --json`"
_LOAD = re.compile(
    r"(?P<workload>.*), (?:(?P<streams>[1-9]\d{0,5}) at once|(?P<rate>\d[\d.]*(?:e[-+]\d+)?)/s)"
)


@dataclass(frozen=True)
class CalibrationCheck:
    scenario: str
    figure: str
    measured: float
    predicted: float
    error: float


@dataclass(frozen=True)
class _BenchResult:
    measurements: list[Measurement]


def calibrate(
    path: Path, lengths: Lengths, batch_limit: int
) -> tuple[CalibratedEngine, list[CalibrationCheck]]:
    """Runs at a concurrency make the engine. Its batch never exceeds the largest that was measured."""
    loads = [(found, each) for each in _read(path) if (found := _LOAD.fullmatch(each.scenario))]
    if len(workloads := sorted({found["workload"] for found, _ in loads})) > 1:
        raise UserError(f"{path}: measures {' and '.join(workloads)}; calibrate from one workload")
    closed = {int(found["streams"]): each for found, each in loads if found["streams"]}
    if 1 not in closed or len(closed) < 2:
        raise UserError(f"{path}: needs a run at one stream, and one at more; {_FIX}")
    for _, each in loads:
        _refuse_unsound(path, each)
    levels = tuple(_level(streams, closed[streams]) for streams in sorted(closed))
    engine = CalibratedEngine(levels, lengths, min(batch_limit, levels[-1].streams))
    checks = []
    for level in levels[1:-1]:
        without = replace(engine, levels=tuple(each for each in levels if each != level))
        predicted = without.tokens_per_s(level.streams)
        checks.append(_check(closed[level.streams], "tokens/s", level.tokens_per_s, predicted))
    for found, each in loads:
        if found["rate"]:
            checks += _at_rate(engine, each, float(found["rate"]))
    return engine, checks


def measured_answer_tokens(path: Path) -> int | None:
    """None for a result that holds no lengths."""
    means = [mean for each in _read(path) if (mean := each.figures.answer_tokens)]
    return max(1, round(fmean(means))) if means else None


def _read(path: Path) -> list[Measurement]:
    try:
        return msgspec.json.decode(read_text(path, MAX_BYTES), type=_BenchResult).measurements
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path}: not the result of a benchmark without rivals ({error}); {_FIX}") from None


def _refuse_unsound(path: Path, run: Measurement) -> None:
    figures = run.figures
    if figures.failures:
        raise UserError(f"{path}: {figures.failures} requests of {run.scenario} failed; measure again")
    times = (figures.per_token_s, figures.first_token_s)
    if figures.tokens_per_s <= 0 or not all(each and each.p50 > 0 for each in times):
        raise UserError(f"{path}: {run.scenario} timed no tokens; measure again, with --max-tokens above 1")


def _level(streams: int, run: Measurement) -> Level:
    figures = run.figures
    assert figures.per_token_s
    assert figures.first_token_s
    k = fmean(k for _, k in run.k_over_time) if run.k_over_time else 0.0
    acceptance = chance_of_acceptance(run.acceptance)
    return Level(
        streams, figures.tokens_per_s, figures.per_token_s.p50, figures.first_token_s.p50, k, acceptance
    )


def _at_rate(engine: CalibratedEngine, run: Measurement, rate: float) -> list[CalibrationCheck]:
    """A rate that the engine could not keep up with has no steady latency, so its throughput is compared."""
    batch, measured = steady_batch(engine, rate, None), _level(0, run)
    if batch is None:
        return [_check(run, "tokens/s", measured.tokens_per_s, engine.tokens_per_s(int(engine.max_batch)))]
    latencies, weights = Latencies.of([engine.pace(batch, None)], [batch]), np.ones(1)
    return [
        _check(run, f"median {name}, ms", 1000 * seconds, 1000 * latency.quantile_s(0.5, weights))
        for name, seconds, latency in (
            ("per token", measured.per_token_s, latencies.per_token),
            ("first token", measured.first_token_s, latencies.first_token),
        )
    ]


def _check(run: Measurement, figure: str, measured: float, predicted: float) -> CalibrationCheck:
    return CalibrationCheck(run.scenario, figure, measured, predicted, predicted / measured - 1)
