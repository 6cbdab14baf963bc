"""Timing a fleet and a rival in turns, since a machine's speed can drift by more than the two differ."""

import asyncio
import contextlib
import secrets
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from cluster.bench.comparison.rivals import TABLE, Rival
from cluster.bench.comparison.suite import Contest
from cluster.bench.cores import confine, pool_dead, spared_cores
from cluster.bench.figures import Spread, tokens_per_s
from cluster.bench.scenario import Phase, Scenario
from cluster.bench.servers import ServerProcess, fleet_server, vllm_server
from cluster.bench.traffic import Endpoint, PhaseRun, send
from cluster.common.client import FleetClient
from cluster.common.waiting import polling
from configs.errors import UserError
from configs.schema.fleet import Fleet, K, Model

THAW_S = 1.5  # A server that was frozen first runs all its overdue timers.
POOL_START_S = 1800
WARM_UP = Scenario("warm-up", (Phase(workload="chat", concurrency=1, requests=1, max_tokens=16),))

Run = list[PhaseRun]
Runner = Callable[[Scenario, int], Run]


@dataclass(frozen=True)
class Footprint:
    start_s: float
    memory_bytes: int
    """Measured after the server's last run."""


@dataclass(frozen=True)
class ContestResult:
    scenario: str
    rival: str
    our_tokens_per_s: float
    rival_tokens_per_s: float
    ratio: Spread
    """Our throughput divided by the rival's, for each pair of runs."""
    first_token_later_s: Spread
    """Our time to first token minus the rival's. Each pair of runs gives the median over its requests."""


@dataclass
class Comparison:
    outcomes: list[ContestResult] = field(default_factory=list)
    footprints: dict[str, Footprint] = field(default_factory=dict)
    table: dict[int, int] = field(default_factory=dict)
    """The K that did best on plain vLLM at each concurrency. The rival `table` is given these."""


def compare(
    model: Model,
    contests: Sequence[Contest],
    on_answer: Callable[[], None],
    on_outcome: Callable[[ContestResult], None],
    comparison: Comparison,
) -> None:
    """Fills `comparison` as it goes, so that an interrupted hour keeps what it has measured.

    Each rival starts once, for all its contests. `table` comes last, because the others tune it.
    """
    rivals = dict.fromkeys(rival for contest in contests for rival in contest.rivals)
    speeds: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    spared = spared_cores(model)
    own_k = model.speculation.k if model.speculation else None
    with fleet_server(Fleet(models=[model])) as fleet:
        confine(fleet, spared)
        await_pool(fleet)
        runner(fleet, None, model, own_k, on_answer)(WARM_UP, 0)
        for rival in sorted(rivals, key=lambda rival: rival == TABLE):
            with _started(rival, model, fleet, comparison) as server:
                if server:
                    confine(server, 0 if rival.kind == "colocated:all" else spared)
                    theirs = runner(server, fleet, model, None, on_answer)
                else:
                    theirs = runner(fleet, None, model, rival.k, on_answer)
                theirs(WARM_UP, 0)
                for contest in (contest for contest in contests if rival in contest.rivals):
                    ours = runner(fleet, server, model, own_k if contest.k is None else contest.k, on_answer)
                    await_pool(fleet)
                    with pool_dead(fleet) if contest.pool_dead else contextlib.nullcontext():
                        pairs = [
                            pair(ours, theirs, contest.scenario, turn) for turn in range(contest.repeats)
                        ]
                    comparison.outcomes.append(_outcome(contest.name, rival, pairs))
                    on_outcome(comparison.outcomes[-1])
                    if TABLE in contest.rivals and rival.kind in ("none", "vllm"):
                        for batch, speed in _relative_speeds(contest.scenario, pairs):
                            speeds[batch][rival.k].append(speed)
            comparison.table = {batch: _best(by_k) for batch, by_k in speeds.items()}
        comparison.footprints["specfleet"] = Footprint(fleet.start_s, fleet.memory_bytes())


@contextlib.contextmanager
def _started(
    rival: Rival, model: Model, fleet: ServerProcess, comparison: Comparison
) -> Iterator[ServerProcess | None]:
    """Start the rival's server. Yields None if the rival is the fleet itself at a pinned K."""
    if rival.kind == "pinned":
        yield None
        return
    with contextlib.ExitStack() as stack:
        with fleet.frozen():
            if rival.is_colocated:
                server = stack.enter_context(fleet_server(Fleet(models=[rival.beside(model)])))
            else:
                server = stack.enter_context(vllm_server(*rival.launch(model, comparison.table)))
        yield server
        comparison.footprints[str(rival)] = Footprint(server.start_s, server.memory_bytes())


def await_pool(fleet: ServerProcess) -> None:
    """Wait until every replica that drafts in a pool is connected to it."""
    with polling(0.5, POOL_START_S) as pause:
        while any(
            replica.speculation and replica.speculation.link and not replica.speculation.link.connected
            for model in FleetClient(fleet.url).report().models
            for replica in model.replicas
        ):
            if not pause():
                raise UserError("the fleet's target has no link to its pool")


def runner(
    server: ServerProcess,
    other: ServerProcess | None,
    model: Model,
    k: K | None,
    on_answer: Callable[[], None],
) -> Runner:
    def run(scenario: Scenario, repeat: int) -> Run:
        if k is not None:
            FleetClient(server.url).set_k(model.name, k)
        # A new salt keeps the fleet from finding, in its prefix cache, what it answered for an earlier rival.
        endpoint = Endpoint(server.url, model.name, {"cache_salt": secrets.token_hex(8)})
        with other.frozen() if other else contextlib.nullcontext():
            time.sleep(THAW_S)
            phases = asyncio.run(
                send(endpoint, scenario, repeat, (lambda: None) if scenario is WARM_UP else on_answer)
            )
        if failures := [failure for phase in phases for failure in phase.failures]:
            raise UserError(
                f"a request of {scenario.name} failed, so the pair cannot be compared: {failures[0]}"
            )
        return phases

    return run


def pair(ours: Runner, theirs: Runner, scenario: Scenario, repeat: int) -> tuple[Run, Run]:
    """Run both sides once. Which of them goes first alternates between repeats."""
    if repeat % 2:
        return ours(scenario, repeat), theirs(scenario, repeat)
    their_run = theirs(scenario, repeat)
    return ours(scenario, repeat), their_run


def _outcome(name: str, rival: Rival, pairs: Sequence[tuple[Run, Run]]) -> ContestResult:
    def first_tokens(run: Run) -> list[float]:
        return [answer.first_token_s for phase in run for answer in phase.answers]

    later = [
        statistics.median(a - b for a, b in zip(first_tokens(ours), first_tokens(theirs), strict=True))
        for ours, theirs in pairs
    ]
    return ContestResult(
        scenario=name,
        rival=str(rival),
        our_tokens_per_s=statistics.median(tokens_per_s(ours) for ours, _ in pairs),
        rival_tokens_per_s=statistics.median(tokens_per_s(theirs) for _, theirs in pairs),
        ratio=Spread.of([tokens_per_s(ours) / tokens_per_s(theirs) for ours, theirs in pairs]),
        first_token_later_s=Spread.of(later),
    )


def _relative_speeds(scenario: Scenario, pairs: Sequence[tuple[Run, Run]]) -> Iterator[tuple[int, float]]:
    """Yield each concurrency with the rival's speed relative to ours, so that drift in time cancels out."""
    for ours, theirs in pairs:
        for phase, our_run, their_run in zip(scenario.phases, ours, theirs, strict=True):
            if phase.concurrency:
                yield phase.concurrency, tokens_per_s([their_run]) / tokens_per_s([our_run])


def _best(speeds_by_k: dict[int, list[float]]) -> int:
    return max(speeds_by_k, key=lambda k: statistics.geometric_mean(speeds_by_k[k]))
