"""`specfleet simulate`: from its options to its figures."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autoscale.simulation.deployment import Service
from autoscale.simulation.engine import Engine, Lengths, finished_per_s
from autoscale.simulation.estimated import EstimatedEngine
from autoscale.simulation.fleet import simulate
from autoscale.simulation.outcome import Outcome
from autoscale.simulation.traces import BUILT_IN, Trace
from cluster.common.console import progress
from cluster.simulate.calibration import Check, calibrate, measured_answer_tokens
from cluster.simulate.engines import batch_limit, device_name, estimated
from cluster.simulate.figures import Figures, Run, Simulation
from cluster.simulate.limits import context_problems, estimate_problems, setups_of
from cluster.simulate.subjects import only
from cluster.simulate.trace_file import load_traces
from configs.errors import UserError
from configs.schema.fleet import Model, suggestion
from configs.schema.policy import Policy
from configs.schema.pool import pool_model, pool_policy, pool_replicas
from serve.protocol.admission import LEAST_DEFAULT_QUEUE

PROMPT_TOKENS, ANSWER_TOKENS, BENCH_ANSWER_TOKENS = 1000, 300, 64
DEFAULT_LOAD = 0.4  # Without --rate, a trace peaks at this share of what `max_replicas` full batches carry.


@dataclass(frozen=True)
class Question:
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


def answer(question: Question) -> Simulation:
    _refuse_mistakes(question)
    usual_answer = ANSWER_TOKENS
    if question.bench_result:
        usual_answer = measured_answer_tokens(question.bench_result) or BENCH_ANSWER_TOKENS
    lengths = Lengths(question.prompt_tokens or PROMPT_TOKENS, question.answer_tokens or usual_answer)
    engines, basis, checks = _engines(question, lengths)
    names = [name for each in question.traces for name in ([each] if _is_file(each) else each.split(","))]
    fleets = {name: _services(question, engines, name.strip()) for name in names}
    outcomes = {name: simulate(services, question.gpus, question.seed) for name, services in fleets.items()}
    if question.plot:
        from cluster.simulate.plot import plot

        plot(outcomes, question.plot)
    runs = [_run(question, *each) for each in outcomes.items()]
    return Simulation(True, basis, lengths, runs, checks)


def _refuse_mistakes(question: Question) -> None:
    if (plot := question.plot) and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {plot}: the name should end in .png, .svg or .pdf")
    if plot and not os.access(plot.parent, os.W_OK):
        raise UserError(f"--plot {plot}: cannot write in {plot.parent}")
    if question.against_ray:
        only(question.models, "--against-ray")
        if question.gpus or question.policies[0].schedule or _has_pool(question.models[0]):
            raise UserError("--against-ray compares one deployment: drop --gpus, schedules and pools")
    if question.gpus:
        pairs = list(zip(question.models, question.policies, strict=True))
        if len(kinds := sorted({device_name(model) for model, _ in pairs if model.gpus})) > 1:
            raise UserError(f"--gpus counts one kind, and the fleet has {' and '.join(kinds)}; use --model")
        least = max(
            sum(
                m.gpus * p.min_replicas + (pool.min_replicas if (pool := _pool_policy(m, p)) else 0)
                for m, p in pairs
            ),
            *(model.gpus for model, _ in pairs),
        )
        if least > question.gpus:
            raise UserError(f"--gpus is {question.gpus}, and the fleet needs {least} at the least")


def _engines(question: Question, lengths: Lengths) -> tuple[Sequence[Engine], str, list[Check]]:
    for setup in setups_of(question.models):
        problems = estimate_problems(setup, lengths)
        if question.bench_result:  # It has run, with prompts of the benchmark's own.
            problems = context_problems(setup, (question.prompt_tokens or 1) + lengths.answer)
        if problem := next(problems, None):
            raise UserError(f"{setup.model.name}: {problem}")
    if path := question.bench_result:
        engine, checks = calibrate(path, lengths, batch_limit(only(question.models, "--calibrate")))
        return [engine], f"calibrated from {path.name}", checks
    devices = " and ".join(sorted(set(map(device_name, question.models))))
    return [estimated(model, lengths) for model in question.models], f"estimated for {devices}", []


def _services(question: Question, engines: Sequence[Engine], name: str) -> list[Service]:
    traces = _traces(question, engines, name)
    if (chance := question.acceptance) is not None:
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
            question.models, engines, question.policies, traces, strict=True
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
    return batch + (max(2 * batch, LEAST_DEFAULT_QUEUE) if model.max_queue is None else model.max_queue)


def _pool_busy(model: Model, engine: Engine) -> Callable[[float, float], float] | None:
    """A benchmark does not tell a pool's load, so a calibrated engine has none."""
    return engine.pool_busy if _has_pool(model) and isinstance(engine, EstimatedEngine) else None


def _traces(question: Question, engines: Sequence[Engine], name: str) -> list[Trace]:
    if build := BUILT_IN.get(name.lower()):
        peaks = [
            question.rate or _default_rate(*pair) for pair in zip(engines, question.policies, strict=True)
        ]
        return [build(peak, question.seed + index) for index, peak in enumerate(peaks)]
    if not _is_file(name):
        raise UserError(f"{name:.200}: no such file or trace; {suggestion(name, BUILT_IN)}")
    if question.rate:
        raise UserError(f"{name} has rates of its own; drop --rate")
    return load_traces(Path(name), [model.name for model in question.models])


def _default_rate(engine: Engine, policy: Policy) -> float:
    full = finished_per_s(engine, engine.pace(engine.max_batch, None), engine.max_batch)
    return float(f"{DEFAULT_LOAD * policy.max_replicas * full:.2g}")


def _run(question: Question, trace: str, outcomes: Sequence[Outcome]) -> Run:
    figures = list(map(Figures.of, outcomes))
    if not question.against_ray:
        return Run(trace, figures, None)
    from cluster.simulate.contest import contest

    with progress(f"Tuning both policies for {trace}") as tick:
        return Run(trace, figures, contest(outcomes[0].service, question.seed, tick))


def _is_file(name: str) -> bool:
    try:
        return Path(name).is_file()
    except OSError:
        return False
