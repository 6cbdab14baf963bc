"""One recipe against stock vLLM on the same simulated device."""

import functools
from dataclasses import dataclass
from itertools import chain, groupby

from cluster.bench.comparison.rivals import Rival
from configs.load.loading import load_fleet
from serve.engine.options import engine_options
from tests.rehearsal import loads, traffic
from tests.rehearsal.engine import Engine
from tests.rehearsal.graphs import FULL

HOST_TIMES = (0.002, 0.01, 0.04)
STEADY = {f"{n}": functools.partial(loads.steady, streams=n, is_mixed=False) for n in traffic.STREAMS}
MIXED = {
    f"{n} mixed": functools.partial(loads.steady, streams=n, is_mixed=True) for n in traffic.MIXED_STREAMS
}
LOADS = STEADY | MIXED | {"shifting": loads.shifting, "Azure": loads.azure}
NONE, TABLE = Rival("none"), Rival("table")


@dataclass(frozen=True)
class Score:
    load: str
    host_s: float
    over_best: float
    """Ours over the best of no speculation and each fixed K."""
    best_k: int
    over_table: float | None
    """Ours over vLLM with a table of the best K for each steady load. Only for loads that change."""
    full_share: float
    """Of our steps, those in full graphs."""


@dataclass(frozen=True)
class Result:
    recipe: str
    graphs: int
    stock_graphs: int
    """At `max_k`."""
    missed_batches: int
    """Equal-length batches that miss their full graph, though stock vLLM at that K has one."""
    misread_rows: int
    scores: list[Score]


@dataclass(frozen=True)
class Rivals:
    """What stock vLLM achieves. K is 0 for no speculation."""

    by_k: dict[tuple[str, float], dict[int, float]]
    """By load and host time, like `with_table`."""
    with_table: dict[tuple[str, float], float]
    graphs: int
    graphed_batches: dict[int, set[int]]


def rehearse(recipe, heads, names=tuple(LOADS), host_times=HOST_TIMES):
    return contest(recipe, heads, run_rivals(recipe, heads, names, host_times))


def run_rivals(recipe, heads, names, host_times):
    (model,) = load_fleet(recipe).fleet.models

    def stock(rival, clocks, best_ks=None):
        launched, options = rival.launch(model, best_ks or {})
        options.pop("async_scheduling", None)  # Only a pool's target needs it off.
        return Engine(launched, options, heads, clocks)

    by_k, graphed = {(name, host_s): {} for host_s in host_times for name in names}, {}
    for rival in [NONE, *(Rival("vllm", k) for k in range(1, model.speculation.max_k + 1))]:
        engine = stock(rival, host_times)
        graphed[rival.k] = graphed_batches(engine.graphs, rival.k)
        for name in names:
            # A rival's steps do not depend on the time, unless arrivals do. So one run serves all clocks.
            engines = [stock(rival, [host_s]) for host_s in host_times] if name == "Azure" else [engine]
            for host_s, score in zip(host_times, chain(*map(LOADS[name], engines)), strict=True):
                by_k[name, host_s][rival.k] = score

    with_table = {}
    for name, host_s in (key for key in by_k if key[0] not in STEADY | MIXED):
        table = {int(each): best_k(by_k[each, host_s]) for each in names if each in STEADY}
        (with_table[name, host_s],) = LOADS[name](stock(TABLE, [host_s], table))
    return Rivals(by_k, with_table, engine.graphs.count, graphed)


def contest(recipe, heads, rivals):
    """For each host time, one engine of ours meets the loads one after another, without notice."""
    (model,) = load_fleet(recipe).fleet.models
    scores, misread = [], 0
    for host_s, keys in groupby(rivals.by_k, lambda key: key[1]):
        ours = Engine(model, engine_options(model), heads, [host_s])
        for key in keys:
            before, theirs, table = ours.device.steps.copy(), rivals.by_k[key], rivals.with_table.get(key)
            (score,), steps = LOADS[key[0]](ours), ours.device.steps - before
            ratios = score / max(theirs.values()), best_k(theirs), table and score / table
            scores.append(Score(*key, *ratios, steps["full"] / steps["all"]))
        misread += ours.device.steps["misread"]
    missed = sum(
        len(batches - graphed_batches(ours.graphs, k)) for k, batches in rivals.graphed_batches.items()
    )
    return Result(recipe, ours.graphs.count, rivals.graphs, missed, misread, scores)


def best_k(scores):
    return max(scores, key=scores.get)


def graphed_batches(graphs, k):
    return {n for n in range(1, 1025) if graphs.dispatch(n, n * (k + 1), k + 1, k + 1)[0] == FULL}
