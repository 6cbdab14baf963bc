"""The kinds of benchmark, from starting their servers to showing their results."""

import asyncio
import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.progress import MofNCompleteColumn, Progress

from cluster.bench import plots, tables
from cluster.bench.compare import Comparison, Outcome, compare
from cluster.bench.controller_time import measure_controller
from cluster.bench.figures import LatencyTarget
from cluster.bench.gateway import measure_gateway
from cluster.bench.link_time import measure_link
from cluster.bench.neighbours import TwoKeys, measure_neighbours
from cluster.bench.overload import measure_overload
from cluster.bench.routing import measure_routing
from cluster.bench.scenario import Phase, Scenario
from cluster.bench.servers import Server, fleet_server
from cluster.bench.single import measure, only_model
from cluster.bench.suite import Contest, check_contests
from cluster.bench.traffic import Endpoint
from cluster.common.client import FleetClient
from cluster.common.console import err, print_json
from cluster.common.processes import owning_descendants
from cluster.common.waiting import polling
from cluster.local.foreground import download, runnable_fleet
from configs.errors import UserError
from configs.schema.fleet import Fleet, Model, parse_k
from configs.schema.policy import Policy

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Subject:
    target: str
    model: str | None
    k: str | None
    lookup: bool = True

    @property
    def is_url(self) -> bool:
        return bool(re.match(r"https?://|[\w.-]+:\d+(/|$)", self.target))

    def local_model(self) -> Model:
        models = runnable_fleet(self.target).models
        named = [model for model in models if self.model in (None, model.name)]
        if len(named) != 1:
            raise UserError(f"choose with --model among {', '.join(model.name for model in models)}")
        model = named[0]
        if model.speculation and not self.lookup:
            model = model.model_copy(
                update={"speculation": model.speculation.model_copy(update={"lookup": False})}
            )
        if self.k is None:
            return download(model)
        if model.speculation is None:
            raise UserError(f"--k needs `speculation`, and {model.name} has none")
        try:
            k = parse_k(self.k)
        except ValueError as error:
            raise UserError(f"--k: {error}") from None
        if k != "adaptive" and k > model.speculation.max_k:
            raise UserError(f"--k is {k}, above max_k, which is {model.speculation.max_k}")
        return download(
            model.model_copy(update={"speculation": model.speculation.model_copy(update={"k": k})})
        )

    @contextlib.contextmanager
    def endpoint(self) -> Iterator[Endpoint]:
        if not self.is_url:
            model = self.local_model()
            with owning_descendants(), fleet_server(Fleet(models=[model])) as server:
                yield Endpoint(server.url, model.name)
        elif not self.lookup:
            raise UserError("--no-lookup needs a fleet file; a running fleet keeps its own setting")
        elif self.k is None:
            yield Endpoint(self.target, self.model or only_model(self.target))
        else:
            raise UserError("a benchmark leaves a running fleet's K alone; set it with `specfleet k`")


@dataclass(frozen=True)
class Output:
    as_json: bool
    plot: Path | None

    def __post_init__(self) -> None:
        """A mistake here should not come to light after an hour of measuring."""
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
    subject: Subject, scenarios: Sequence[Scenario], repeats: int, latency: LatencyTarget, output: Output
) -> None:
    requests = repeats * sum(scenario.requests for scenario in scenarios)
    with subject.endpoint() as endpoint, _progress(requests) as advance:
        results = [
            asyncio.run(measure(endpoint, scenario, repeats, latency, advance)) for scenario in scenarios
        ]
    output.show("measurements", results, lambda: tables.show_measurements(results))
    if output.plot:
        plots.plot_measurements(results, output.plot)


def comparison(subject: Subject, contests: Sequence[Contest], output: Output) -> None:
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


def overload(subject: Subject, phase: Phase, repeats: int, output: Output) -> None:
    with _replicas(subject, 1) as (endpoint, server):
        result = measure_overload(endpoint, phase, repeats, server.memory_bytes)
    output.show("overload", result, lambda: tables.show_overload(result))


def routing(subject: Subject, phase: Phase, repeats: int, output: Output) -> None:
    with _replicas(subject, 2) as (endpoint, _):
        result = asyncio.run(measure_routing(endpoint, phase, repeats))
    output.show("routing", result, lambda: tables.show_routing(result))


def neighbours(subject: Subject, phase: Phase, repeats: int, output: Output) -> None:
    model = _with_replicas(subject, 1)
    with tempfile.TemporaryDirectory() as folder, owning_descendants():
        keys = TwoKeys.written_to(file := Path(folder, "keys.yaml"))
        with fleet_server(Fleet(models=[model]), "--keys", str(file)) as server:
            result = asyncio.run(measure_neighbours(Endpoint(server.url, model.name), keys, phase, repeats))
    output.show("neighbours", result, lambda: tables.show_neighbours(result))


def _with_replicas(subject: Subject, count: int) -> Model:
    if subject.is_url:
        raise UserError("this benchmark starts its own servers, so it needs a fleet file, not a URL")
    policy = Policy.model_validate({"version": 1, "min_replicas": count, "max_replicas": count})
    return subject.local_model().model_copy(update={"autoscale": policy})


@contextlib.contextmanager
def _replicas(subject: Subject, count: int) -> Iterator[tuple[Endpoint, Server]]:
    model = _with_replicas(subject, count)
    with (
        owning_descendants(),
        fleet_server(Fleet(models=[model])) as server,
        polling(1, activity="Measuring") as pause,
    ):
        while len(FleetClient(server.url).report().models[0].replicas) < count:
            pause()
        yield Endpoint(server.url, model.name), server


def gateway(repeats: int, output: Output) -> None:
    loads = measure_gateway(repeats)
    output.show("gateway_with_simulated_target", loads, lambda: tables.show_gateway(loads))


def controller(repeats: int, output: Output) -> None:
    times = measure_controller(repeats)
    output.show("controller_with_simulated_engine", times, lambda: tables.show_controller(times))


def link(repeats: int, output: Output) -> None:
    times = measure_link(repeats)
    output.show("link_with_simulated_drafter", times, lambda: tables.show_link(times))


def _announce(outcome: Outcome) -> None:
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
