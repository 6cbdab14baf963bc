"""The replica policy against Ray Serve's default, each tuned for the same trace by the same search."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from autoscale.simulation.deployment import Service
from autoscale.simulation.fleet import simulate
from autoscale.simulation.ideal import ideal_replica_hours
from autoscale.simulation.latency import GOAL
from autoscale.simulation.outcome import SimulationResult
from autoscale.simulation.sizing import sized
from autoscale.simulation.tuning import Search, Settings, Tuned
from cluster.simulate.figures import RayComparison
from cluster.simulate.ray_default import under_ray_default

DELAYS_S = (0, 10, 30, 60, 120, 180, 300, 600, 1200, 2400, 4800)
FACTORS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0, 1.5, 2.0)


def compare_with_ray(service: Service, seed: int, on_try: Callable[[], None]) -> RayComparison:
    def run_ours(settings: Settings) -> SimulationResult:
        on_try()
        return simulate([replace(service, policy=service.policy.model_copy(update=settings))], seed=seed)[0]

    def run_theirs(settings: Settings) -> SimulationResult:
        on_try()
        return under_ray_default(service, settings, seed)

    ours = _tune_ours(run_ours)
    theirs, target_only = _tune_theirs(run_theirs, service)
    comparable = min(ours.attainment, theirs.attainment) >= GOAL and theirs.replica_hours
    saving = 1 - ours.replica_hours / theirs.replica_hours if comparable else None
    return RayComparison(ours, theirs, target_only, ideal_replica_hours(service), saving)


def _tune_ours(run: Callable[[Settings], SimulationResult]) -> Tuned:
    knobs: dict[str, list[float]] = {
        "load_headroom": [step / 400 for step in range(361)],
        "burst_factor": [1 + step / 10 for step in range(31)],
        "scale_down_delay_s": list(DELAYS_S),
        "latency_headroom": [step / 20 for step in range(15)],
    }
    start = {"load_headroom": 0.1, "burst_factor": 1.0, "scale_down_delay_s": 60, "latency_headroom": 0.2}
    return Search(run, knobs, "load_headroom").best([start])


def _tune_theirs(run: Callable[[Settings], SimulationResult], service: Service) -> tuple[Tuned, Tuned]:
    """With every setting tuned, and with only the target. `gentle` damps the swings of a slow start."""
    low, high = service.policy.min_replicas, service.policy.max_replicas
    peak, batch = _at_peak(service)
    counts = [int(np.clip(round(peak * step / 16), max(low, 1), high)) for step in range(25)]
    targets = [float(f"{target:.4g}") for target in np.geomspace(2 * service.engine.max_batch, 0.1, 900)]
    knobs = {
        "target_ongoing_requests": targets,
        "upscaling_factor": FACTORS,
        "downscaling_factor": FACTORS[:-2],
        "min_replicas": sorted({low, *counts[:12]}),
        "max_replicas": sorted({*counts[12:], high}),
        "upscale_delay_s": DELAYS_S,
        "downscale_delay_s": DELAYS_S,
        "look_back_period_s": (11, 20, *DELAYS_S[2:]),
        "aggregation_function": ("min", "mean", "max"),
    }
    defaults = {
        "target_ongoing_requests": min(targets, key=lambda target: abs(target - batch)),
        "upscaling_factor": 1.0,
        "downscaling_factor": 1.0,
        "min_replicas": low,
        "max_replicas": high,
        "upscale_delay_s": 30,
        "downscale_delay_s": 600,
        "look_back_period_s": 30,
        "aggregation_function": "mean",
    }
    quick = {"upscale_delay_s": 0, "downscale_delay_s": 10, "aggregation_function": "max"}
    gentle = defaults | quick | {"upscaling_factor": 0.05, "downscaling_factor": 0.1}
    search = Search(run, knobs, "target_ongoing_requests")
    return search.best([defaults, gentle]), search.dialled(defaults)


def _at_peak(service: Service) -> tuple[int, float]:
    """The replicas and the batch that the trace's worst would need, to give the search its scale."""
    trace = service.trace
    acceptance = None if trace.acceptance is None else float(trace.acceptance.min())
    sizing = sized(service.engine, service.policy, float(trace.requests_per_s.max()), acceptance)
    return (sizing.replicas, sizing.batch) if sizing else (service.policy.max_replicas, 1.0)
