"""Serving each drafter in a fleet of its own, and timing it in turns with the present one."""

import asyncio
import contextlib
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cluster.bench.comparison.pairs import WARM_UP, Runner, await_pool, pair, runner
from cluster.bench.cores import confine, spared_cores
from cluster.bench.figures import LatencyTarget, Spread, tokens_per_s
from cluster.bench.scenario import Phase, Scenario
from cluster.bench.servers import ServerProcess, fleet_server
from cluster.bench.single import measure
from cluster.bench.traffic import Endpoint
from cluster.common import host
from cluster.common.client import FleetClient
from cluster.common.console import err, progress
from cluster.common.processes import owning_descendants
from cluster.local.foreground import download
from cluster.train.evaluation.verdict import Score
from cluster.train.migration import migrate
from cluster.train.prompts import MOST_HELD_OUT, Prompts, json_lines, read_workloads
from cluster.train.run import Folder
from cluster.train.subject import Subject
from configs.errors import UserError
from configs.schema.fleet import Fleet, Model, Speculation

NO_SPECULATION = "no speculation"
_STREAMS_FOR_ACCEPTANCE = 16


@dataclass(frozen=True)
class EvaluationOptions:
    only: str | None
    k: int
    max_tokens: int
    temperature: float
    concurrency: int
    repeats: int

    def phase(self, file: Path, concurrency: int, requests: int) -> Phase:
        return Phase(
            workload=str(file),
            concurrency=concurrency,
            requests=requests,
            max_tokens=self.max_tokens,
            temperature=self.temperature,
        )


@dataclass(frozen=True)
class Evaluation:
    present: Model
    others: list[Model]
    workloads: dict[str, Prompts]
    trained_on: int
    """How many prompts were left out, because a drafter had been trained on them."""
    options: EvaluationOptions


def prepare(
    subject: Subject, drafters: Sequence[str], sources: Sequence[str], options: EvaluationOptions
) -> Evaluation:
    present = subject.drafted_by(subject.model.speculation)
    entrants = [*(subject.with_drafter(each, "--drafter") for each in drafters), subject.drafted_by(None)]
    others = list({_name(each): each for each in entrants if _name(each) != _name(present)}.values())
    if not others:
        raise UserError(f"{present.name} has no drafter to evaluate; name one with --drafter")
    folders = [Folder.at(Path(drafter)) for each in (*others, present) for drafter in each.checkpoints[1:]]
    for folder in (folder for folder in folders if folder.outcome.exists()):
        try:
            migrate(folder)
        except UserError as error:  # The prompts can still be read from their old place.
            err.print(f"warning: {error}", style="yellow")
    held_out = [folder.held_out for folder in folders if folder.held_out_files()]
    if not sources and not held_out:
        raise UserError("no drafter here has held-out prompts of its own; give --prompts")
    seen = {key for folder in folders for key in folder.fingerprints()}
    given = read_workloads(sources or [str(held_out[0])])
    workloads = {
        name: {key: prompts[key] for key in unseen[:MOST_HELD_OUT]}
        for name, prompts in given.items()
        if (unseen := sorted(prompts.keys() - seen))
    }
    if not workloads:
        raise UserError("a drafter was trained on every one of these prompts; give others with --prompts")
    return Evaluation(
        present, others, workloads, sum(len(each.keys() & seen) for each in given.values()), options
    )


def evaluate(evaluation: Evaluation, scores: list[Score]) -> None:
    """Fills `scores` as it goes, so that an interruption keeps what was measured."""
    options, present = evaluation.options, evaluation.present
    timed = options.only != "acceptance"
    host.require_pinned_vllm()
    for other in evaluation.others:
        host.require_memory(Fleet.model_construct(models=[present, other] if timed else [other]))
    with owning_descendants(), _as_files(evaluation.workloads) as files, contextlib.ExitStack() as stack:
        if not timed:
            for model in (model for model in (present, *evaluation.others) if model.speculation):
                with _serving(model) as server:
                    scores.append(_scored(server, model, evaluation, files))
            return
        baseline = stack.enter_context(_serving(present))
        scores.append(_scored(baseline, present, evaluation, files))
        phases = (options.phase(file, options.concurrency, options.concurrency) for file in files.values())
        scenario, present_speeds = Scenario("held-out prompts", tuple(phases)), []
        for model in evaluation.others:
            with contextlib.ExitStack() as turn:
                with baseline.frozen():
                    server = turn.enter_context(_serving(model))
                    scores.append(score := _scored(server, model, evaluation, files))
                with progress(f"Timing {score.name}") as tick:
                    ours, theirs = (
                        _runner(server, baseline, model, tick),
                        _runner(baseline, server, present, tick),
                    )
                    pair(ours, theirs, WARM_UP, 0)
                    runs = [pair(ours, theirs, scenario, repeat) for repeat in range(options.repeats)]
            speeds = [(tokens_per_s(own), tokens_per_s(other)) for own, other in runs]
            present_speeds += [other for _, other in speeds]
            score.ratio = Spread.of([own / other for own, other in speeds])
            score.tokens_per_s = statistics.median(own for own, _ in speeds)
            scores[0].tokens_per_s = statistics.median(present_speeds)


def _name(model: Model) -> str:
    speculation = model.speculation
    return (speculation.drafter or speculation.method) if speculation else NO_SPECULATION


@contextlib.contextmanager
def _as_files(workloads: Mapping[str, Prompts]) -> Iterator[dict[str, Path]]:
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, f"{name}.jsonl") for name in workloads}
        for name, file in files.items():
            file.write_bytes(json_lines(workloads[name].values()))
        yield files


@contextlib.contextmanager
def _serving(model: Model) -> Iterator[ServerProcess]:
    err.print(f"With {_name(model)}:")
    with fleet_server(Fleet(models=[download(model)])) as server:
        confine(server, spared_cores(model))
        await_pool(server)
        yield server


def _runner(server: ServerProcess, other: ServerProcess, model: Model, tick: Callable[[], None]) -> Runner:
    """Run the model at the K that it would be served with."""
    return runner(server, other, model, model.speculation.k if model.speculation else None, tick)


def _scored(server: ServerProcess, model: Model, evaluation: Evaluation, files: Mapping[str, Path]) -> Score:
    """Measure acceptance at a pinned K. That disables prompt lookup and cutting drafts by confidence."""
    speculation, options = model.speculation, evaluation.options
    score = Score(
        _name(model), _fleet_lines(speculation) if speculation else None, model is evaluation.present
    )
    if speculation is None or options.only == "speed":
        return score
    FleetClient(server.url).set_k(model.name, min(options.k, speculation.max_k))
    endpoint, any_latency = Endpoint(server.url, model.name), LatencyTarget(math.inf, math.inf)
    with progress("Counting accepted drafts") as tick:
        for name, file in files.items():
            phase = options.phase(file, _STREAMS_FOR_ACCEPTANCE, len(evaluation.workloads[name]))
            measured = asyncio.run(measure(endpoint, Scenario(name, (phase,)), 1, any_latency, tick))
            score.acceptance[name] = measured.acceptance
    return score


def _fleet_lines(speculation: Speculation) -> dict[str, object]:
    lines = {"method": speculation.method, "drafter": speculation.drafter, "lookup": speculation.lookup}
    return {key: value for key, value in lines.items() if value not in (None, True)}
