"""The kinds of benchmark, from starting their servers to showing their results."""

import asyncio
import contextlib
import json
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.progress import MofNCompleteColumn, Progress

from cluster.bench.comparison.pairs import Comparison, ContestResult, compare
from cluster.bench.comparison.suite import Contest, check_contests
from cluster.bench.components.controller_time import measure_controller
from cluster.bench.components.gateway import measure_gateway
from cluster.bench.components.link_time import measure_link
from cluster.bench.components.memory_time import measure_memory
from cluster.bench.components.neighbours import measure_neighbours
from cluster.bench.components.overload import measure_overload
from cluster.bench.components.priority import measure_priority
from cluster.bench.components.reuse import measure_prediction, measure_reuse
from cluster.bench.components.routing import measure_routing
from cluster.bench.driver import plots, tables
from cluster.bench.driver.subject import BenchSubject
from cluster.bench.figures import LatencyTarget
from cluster.bench.scenario import Phase, Scenario
from cluster.bench.servers import ServerProcess, fleet_server
from cluster.bench.single import measure
from cluster.bench.traffic import Endpoint
from cluster.common.client import FleetClient
from cluster.common.console import err, print_json
from cluster.common.processes import owning_descendants
from cluster.common.waiting import polling
from configs.errors import UserError
from configs.schema.fleet import Fleet, Model
from configs.schema.policy import Policy

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Output:
    as_json: bool
    plot: Path | None

    def __post_init__(self) -> None:
        """Check the plot's path now, and not after an hour of measuring."""
        if self.plot and self.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UserError(f"--plot {self.plot}: the name should end in .png, .svg or .pdf")
        if self.plot and not os.access(self.plot.parent, os.W_OK):
            raise UserError(f"--plot {self.plot}: cannot write in {self.plot.parent}")

    def show(self, kind: str, results: object, as_table: Callable[[], None]) -> None:
        if self.as_json:
            print_json({"version": FORMAT_VERSION, kind: results})
        else:
            as_table()


def single(
    subject: BenchSubject, scenarios: Sequence[Scenario], repeats: int, latency: LatencyTarget, output: Output
) -> None:
    requests = repeats * sum(scenario.requests for scenario in scenarios)
    with subject.endpoint() as endpoint, _progress(requests) as advance:
        results = [
            asyncio.run(measure(endpoint, scenario, repeats, latency, advance)) for scenario in scenarios
        ]
    output.show("measurements", results, lambda: tables.show_measurements(results))
    if output.plot:
        plots.plot_measurements(results, output.plot)


def comparison(subject: BenchSubject, contests: Sequence[Contest], output: Output) -> None:
    if subject.is_url:
        raise UserError("a comparison starts its own servers, so it needs a fleet file, not a URL")
    model = subject.local_model()
    check_contests(model, contests)
    result = Comparison()
    try:
        with owning_descendants(), _progress(sum(contest.requests for contest in contests)) as advance:
            compare(model, contests, advance, _announce, result)
    finally:
        if result.outcomes:
            output.show("comparison", result, lambda: tables.show_comparison(result))
            if output.plot:
                plots.plot_comparison(result, output.plot)


def overload(subject: BenchSubject, phase: Phase, repeats: int, output: Output) -> None:
    with _replicas(subject, 1) as (endpoint, server):
        result = measure_overload(endpoint, phase, repeats, server.memory_bytes)
    output.show("overload", result, lambda: tables.show_overload(result))


def routing(subject: BenchSubject, phase: Phase, repeats: int, output: Output) -> None:
    with _replicas(subject, 2) as (endpoint, _):
        result = asyncio.run(measure_routing(endpoint, phase, repeats))
    output.show("routing", result, lambda: tables.show_routing(result))


def neighbours(subject: BenchSubject, phase: Phase, repeats: int, output: Output) -> None:
    with _two_keys(subject, "interactive") as (hostile, neighbour, server):
        result = asyncio.run(measure_neighbours(hostile, neighbour, phase, repeats, server))
    output.show("neighbours", result, lambda: tables.show_neighbours(result))


def priority(subject: BenchSubject, phase: Phase, repeats: int, output: Output) -> None:
    with _two_keys(subject, "batch") as (interactive, batch, _):
        result = asyncio.run(measure_priority(interactive, batch, phase, repeats))
    output.show("priority", result, lambda: tables.show_priority(result))


@contextlib.contextmanager
def _two_keys(
    subject: BenchSubject, second_priority: str
) -> Iterator[tuple[Endpoint, Endpoint, ServerProcess]]:
    model = _with_replicas(subject, 1)
    keys = [
        {"name": name, "key": secrets.token_hex(), "priority": its_priority}
        for name, its_priority in (("first", "interactive"), ("second", second_priority))
    ]
    with tempfile.TemporaryDirectory() as folder, owning_descendants():
        (file := Path(folder, "keys.yaml")).write_text(json.dumps({"keys": keys}))
        with fleet_server(Fleet(models=[model]), "--keys", str(file)) as server:
            first, second = (
                Endpoint(server.url, model.name, headers={"authorization": f"Bearer {each['key']}"})
                for each in keys
            )
            yield first, second, server


def _with_replicas(subject: BenchSubject, count: int) -> Model:
    if subject.is_url:
        raise UserError("this benchmark starts its own servers, so it needs a fleet file, not a URL")
    policy = Policy.model_validate({"version": 1, "min_replicas": count, "max_replicas": count})
    return subject.local_model().model_copy(update={"autoscale": policy})


@contextlib.contextmanager
def _replicas(subject: BenchSubject, count: int) -> Iterator[tuple[Endpoint, ServerProcess]]:
    model = _with_replicas(subject, count)
    with (
        owning_descendants(),
        fleet_server(Fleet(models=[model])) as server,
        polling(1, activity="Measuring") as pause,
    ):
        while len(FleetClient(server.url).report().models[0].replicas) < count:
            pause()
        yield Endpoint(server.url, model.name), server


def reuse(
    subject: BenchSubject, earlier: Sequence[str], phases: Sequence[Phase], repeats: int, output: Output
) -> None:
    """After earlier prompts or, if there are none, with predictions."""
    model = _with_replicas(subject, 1)
    with owning_descendants(), tempfile.TemporaryDirectory() as folder:
        if model.speculation and (learn := model.speculation.learn):  # The fleet's own folder is left alone.
            learn = learn.model_copy(update={"dir": folder, "every_hours": 0})
            model = model.model_copy(
                update={"speculation": model.speculation.model_copy(update={"learn": learn})}
            )
        if earlier:
            results = list(measure_reuse(model, earlier, phases, repeats))
        else:
            results = [each for phase in phases for each in measure_prediction(model, phase, repeats)]
    output.show("reuse", results, lambda: tables.show_reuse(results))


def memory(repeats: int, output: Output) -> None:
    time = measure_memory(repeats)
    output.show("memory_with_simulated_text", time, lambda: tables.show_memory(time))


def gateway(repeats: int, output: Output) -> None:
    loads = measure_gateway(repeats)
    output.show("gateway_with_simulated_target", loads, lambda: tables.show_gateway(loads))


def controller(repeats: int, output: Output) -> None:
    times = measure_controller(repeats)
    output.show("controller_with_simulated_engine", times, lambda: tables.show_controller(times))


def link(repeats: int, output: Output) -> None:
    times = measure_link(repeats)
    output.show("link_with_simulated_drafter", times, lambda: tables.show_link(times))


def _announce(outcome: ContestResult) -> None:
    speeds = f"{outcome.our_tokens_per_s:.1f} tokens/s to {outcome.rival_tokens_per_s:.1f}"
    err.print(f"{outcome.scenario}, against {outcome.rival}: {outcome.ratio:.2f}, {speeds}")


@contextlib.contextmanager
def _progress(requests: int) -> Iterator[Callable[[], None]]:
    # Drawn seldom, to take as little as possible from the servers' cores.
    with Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=err, refresh_per_second=0.5
    ) as bar:
        task = bar.add_task("Requests", total=requests)
        yield lambda: bar.advance(task)
