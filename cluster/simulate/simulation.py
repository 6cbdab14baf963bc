"""`specfleet simulate`: from its options to its figures."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autoscale.simulation.deployment import Service
from autoscale.simulation.engine import Lengths, SimulatedEngine, finished_per_s
from autoscale.simulation.estimated import EstimatedEngine
from autoscale.simulation.fleet import simulate
from autoscale.simulation.outcome import SimulationResult
from autoscale.simulation.traces import BUILT_IN, TrafficTrace
from cluster.common.console import progress
from cluster.simulate.calibration import CalibrationCheck, calibrate, measured_answer_tokens
from cluster.simulate.engines import batch_limit, device_name, estimated
from cluster.simulate.figures import ModelFigures, Run, Simulation
from cluster.simulate.limits import context_problems, estimate_problems, setups_of
from cluster.simulate.subjects import only
from cluster.traces.reading import load_traces
from configs.errors import UserError
from configs.files.section import suggestion
from configs.schema.fleet import Model
from configs.schema.policy import Policy
from configs.schema.pool import pool_model, pool_policy, pool_replicas
from serve.protocol.admission import MIN_DEFAULT_QUEUE

PROMPT_TOKENS, ANSWER_TOKENS, BENCH_ANSWER_TOKENS = 1000, 300, 64
DEFAULT_LOAD = 0.4  # Without --rate, a trace peaks at this share of what `max_replicas` full batches carry.


@dataclass(frozen=True)
class SimulationOptions:
    models: Sequence[Model]
    policies: Sequence[Policy]
    traces: Sequence[str]
    rate: float | None
    gpus: int | None
    prompt_tokens: int | None
    answer_tokens: int | None
    acceptance: float | None
    bench_result: Path | None
    against_ray: bool
    seed: int
    plot: Path | None


def run_simulation(options: SimulationOptions) -> Simulation:
    _refuse_mistakes(options)
    names = [name for each in options.traces for name in ([each] if _exists(each) else each.split(","))]
    files = {
        name: _from_file(options, name.strip()) for name in names if name.strip().lower() not in BUILT_IN
    }
    lengths = _lengths(options, files)
    engines, basis, checks = _engines(options, lengths)
    fleets = {
        name: _services(options, engines, name, files.get(name) or _built_in(options, engines, name))
        for name in names
    }
    outcomes = {name: simulate(services, options.gpus, options.seed) for name, services in fleets.items()}
    if options.plot:
        from cluster.simulate.plot import plot

        plot(outcomes, options.plot)
    runs = [_run(options, *each) for each in outcomes.items()]
    return Simulation(True, basis, lengths[0], runs, checks)


def _refuse_mistakes(options: SimulationOptions) -> None:
    if (plot := options.plot) and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {plot}: the name should end in .png, .svg or .pdf")
    if plot and not os.access(plot.parent, os.W_OK):
        raise UserError(f"--plot {plot}: cannot write in {plot.parent}")
    if options.against_ray:
        only(options.models, "--against-ray")
        if options.gpus or options.policies[0].schedule or _has_pool(options.models[0]):
            raise UserError("--against-ray compares one deployment: drop --gpus, schedules and pools")
    if options.gpus:
        pairs = list(zip(options.models, options.policies, strict=True))
        if len(kinds := sorted({device_name(model) for model, _ in pairs if model.gpus})) > 1:
            raise UserError(f"--gpus counts one kind, and the fleet has {' and '.join(kinds)}; use --model")
        least = max(
            sum(
                m.gpus * p.min_replicas + (pool.min_replicas if (pool := _pool_policy(m, p)) else 0)
                for m, p in pairs
            ),
            *(model.gpus for model, _ in pairs),
        )
        if least > options.gpus:
            raise UserError(f"--gpus is {options.gpus}, and the fleet needs {least} at the least")


def _engines(
    options: SimulationOptions, by_model: Sequence[Lengths]
) -> tuple[Sequence[SimulatedEngine], str, list[CalibrationCheck]]:
    for setup, lengths in zip(setups_of(options.models), by_model, strict=True):
        problems = estimate_problems(setup, lengths)
        if options.bench_result:  # It has run, with prompts of the benchmark's own.
            problems = context_problems(setup, (options.prompt_tokens or 1) + lengths.answer)
        if problem := next(problems, None):
            raise UserError(f"{setup.model.name}: {problem}")
    if path := options.bench_result:
        engine, checks = calibrate(path, by_model[0], batch_limit(only(options.models, "--calibrate")))
        return [engine], f"calibrated from {path.name}", checks
    devices = " and ".join(sorted(set(map(device_name, options.models))))
    return list(map(estimated, options.models, by_model)), f"estimated for {devices}", []


def _services(
    options: SimulationOptions, engines: Sequence[SimulatedEngine], name: str, traces: Sequence[TrafficTrace]
) -> list[Service]:
    if (chance := options.acceptance) is not None:
        if any(trace.acceptance is not None for trace in traces):
            raise UserError(f"the trace {name} has an acceptance of its own; drop --acceptance")
        traces = [replace(trace, acceptance=np.full_like(trace.requests_per_s, chance)) for trace in traces]
    return [
        Service(
            model.name,
            engine,
            model.gpus,
            policy,
            trace,
            _pool_busy(model, engine),
            _pool_policy(model, policy),
            _places(model),
        )
        for model, engine, policy, trace in zip(
            options.models, engines, options.policies, traces, strict=True
        )
    ]


def _has_pool(model: Model) -> bool:
    return bool(model.speculation and model.speculation.is_separate)


def _pool_policy(model: Model, policy: Policy) -> Policy | None:
    """The file's, with its counts in GPUs. A pool without a policy keeps its `replicas`."""
    if (pool := pool_model(model)) is None:
        return None
    own, fixed = pool_policy(model), pool_replicas(model)
    least, most = (own.min_replicas, own.max_replicas) if own else (fixed, fixed)
    counts = {"min_replicas": least * pool.tensor_parallel, "max_replicas": most * pool.tensor_parallel}
    return (own or policy.model_copy(update={"schedule": ()})).model_copy(update=counts)


def _places(model: Model) -> int:
    batch = batch_limit(model)
    return batch + (max(2 * batch, MIN_DEFAULT_QUEUE) if model.max_queue is None else model.max_queue)


def _pool_busy(model: Model, engine: SimulatedEngine) -> Callable[[float, float], float] | None:
    """A benchmark does not tell a pool's load, so a calibrated engine has none."""
    return engine.pool_busy if _has_pool(model) and isinstance(engine, EstimatedEngine) else None


def _built_in(
    options: SimulationOptions, engines: Sequence[SimulatedEngine], name: str
) -> list[TrafficTrace]:
    peaks = [options.rate or _default_rate(*pair) for pair in zip(engines, options.policies, strict=True)]
    return [BUILT_IN[name.strip().lower()](peak, options.seed + index) for index, peak in enumerate(peaks)]


def _from_file(options: SimulationOptions, name: str) -> list[TrafficTrace]:
    if not _exists(name):
        raise UserError(f"{name:.200}: no such file or trace; {suggestion(name, BUILT_IN)}")
    if options.rate:
        raise UserError(f"{name} has rates of its own; drop --rate")
    return load_traces(Path(name), [model.name for model in options.models])


def _lengths(options: SimulationOptions, files: Mapping[str, list[TrafficTrace]]) -> list[Lengths]:
    """For each model: as the options say, or else as a trace of requests does."""
    usual = Lengths(PROMPT_TOKENS, ANSWER_TOKENS)
    if options.bench_result:
        usual = Lengths(PROMPT_TOKENS, measured_answer_tokens(options.bench_result) or BENCH_ANSWER_TOKENS)
    if len(with_lengths := [name for name, traces in files.items() if traces[0].lengths]) > 1:
        raise UserError(f"{' and '.join(with_lengths)} each have their own lengths; simulate one at a time")
    told = (
        [each.lengths or usual for each in files[with_lengths[0]]]
        if with_lengths
        else [usual] * len(options.models)
    )
    return [
        Lengths(options.prompt_tokens or each.prompt, options.answer_tokens or each.answer) for each in told
    ]


def _default_rate(engine: SimulatedEngine, policy: Policy) -> float:
    full = finished_per_s(engine, engine.pace(engine.max_batch, None), engine.max_batch)
    return float(f"{DEFAULT_LOAD * policy.max_replicas * full:.2g}")


def _run(options: SimulationOptions, trace: str, outcomes: Sequence[SimulationResult]) -> Run:
    figures = list(map(ModelFigures.of, outcomes))
    if not options.against_ray:
        return Run(trace, figures, None)
    from cluster.simulate.against_ray import compare_with_ray

    with progress(f"Tuning both policies for {trace}") as tick:
        return Run(trace, figures, compare_with_ray(outcomes[0].service, options.seed, tick))


def _exists(name: str) -> bool:
    try:
        return bool(name) and Path(name).exists()
    except OSError:
        return False
