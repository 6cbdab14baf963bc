from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoscale.simulation import traces
from autoscale.simulation.deployment import Deployment, Service
from autoscale.simulation.engine import Lengths, accepted_length
from autoscale.simulation.estimated import DEVICES, EstimatedDrafter, EstimatedEngine, Size
from autoscale.simulation.fleet import simulate
from autoscale.simulation.ideal import ideal_replica_hours
from autoscale.simulation.latency import GOAL
from autoscale.simulation.outcome import SimulationResult
from autoscale.simulation.planner import Candidate, ranked
from autoscale.simulation.sizing import sized
from autoscale.simulation.traces import TICK_S, TrafficTrace
from autoscale.simulation.tuning import Search
from configs.schema.policy import resolve_policy

TARGET = Size(weight_bytes=60e9, active_parameters=30e9, layers=60, kv_bytes=100e3)
DRAFTER = EstimatedDrafter(TARGET.times(0.04), drafts_block=False, acceptance=0.8, choices=tuple(range(6)))
ENGINE = EstimatedEngine(DEVICES["MI355X"], 2, TARGET, DRAFTER, Lengths(1000, 300), max_batch=256)
LATENCY = resolve_policy("latency").model_copy(update={"max_replicas": 200})


def service(rates, acceptance=None, name="chat", policy=LATENCY, **keys):
    return Service(
        name, ENGINE, 2, policy.model_copy(update=keys), TrafficTrace(np.array(rates, float), acceptance)
    )


@pytest.mark.parametrize("acceptance", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("batch", [1, 12, 192])
def test_the_controller_settles_near_the_best_k(batch, acceptance):
    speeds = [accepted_length(k, acceptance) / ENGINE.step_s(batch, k) for k in DRAFTER.choices]
    assert speeds[ENGINE.pace(batch, acceptance).k] > 0.93 * max(speeds)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.floats(0, 500), st.integers(0, 6)), min_size=1, max_size=40))
def test_whatever_the_load_and_the_count_the_figures_are_sound(history):
    deployment = Deployment(service([rate for rate, _ in history], replica_start_s=30), 1, 0, seed=0)
    for _, count in history:
        before = deployment.ongoing
        deployment.advance()
        assert -1e-9 <= deployment.ongoing <= before + deployment.ticks[-1].arrived + 1e-9
        deployment.resize(count)
        assert deployment.replicas.asked == count
    outcome = SimulationResult.of(deployment)
    assert 0 <= outcome.attainment <= 1
    assert (outcome.held >= outcome.ready).all()


def test_a_starting_replica_costs_gpus_and_serves_nothing():
    (outcome,) = simulate([service([0] * 40 + [5] * 60, min_replicas=0, replica_start_s=120)])
    assert (outcome.held - outcome.ready).sum() * TICK_S == 120
    assert outcome.latencies.first_token.mean_s[40] == pytest.approx(130, abs=10)
    assert outcome.met[41:52].max() < 0.01
    assert outcome.gpu_hours == pytest.approx(2 * outcome.held.sum() / 360)


def test_the_cost_policy_pays_nothing_for_an_idle_night():
    (outcome,) = simulate([service([1] * 30 + [0] * 330, policy=resolve_policy("cost"))])
    assert outcome.held[:55].all()
    assert not outcome.held[65:].any()


def test_a_steady_load_settles_where_the_planner_says():
    (outcome,) = simulate([service([300] * 360)])
    assert 0 <= np.median(outcome.ready) - sized(ENGINE, LATENCY, 300).replicas <= 1
    assert outcome.attainment >= GOAL


def test_falling_acceptance_lowers_k_and_brings_replicas():
    (outcome,) = simulate([service([300] * 300, np.interp(range(300), (100, 160), (0.9, 0.4)))])
    assert outcome.k[-1] < outcome.k[90]
    assert outcome.ready[-1] > 1.3 * outcome.ready[90]
    assert outcome.met[-30:].min() >= GOAL


def test_on_a_full_cluster_the_higher_priority_recovers_at_the_lower_s_cost():
    chat = service([40] * 60 + [400] * 200, priority=1)
    batch = service([300] * 260, name="batch", priority=0, min_replicas=3)
    gpus = 2 * (sized(ENGINE, LATENCY, 400).replicas + 3)
    high, low = simulate([chat, batch], gpus)
    assert 2 * (high.ready + low.ready).max() <= gpus
    assert (low.ready.min(), low.ready[50]) == (3, pytest.approx(sized(ENGINE, LATENCY, 300).replicas, abs=1))
    assert high.met[-1] >= GOAL > low.met[-1]


def test_a_pool_grows_and_shrinks_with_its_targets_load_and_its_gpus_are_counted():
    engine = EstimatedEngine(ENGINE.device, 2, TARGET, replace(DRAFTER, separate=True), ENGINE.lengths, 256)
    rates = np.interp(range(1000), (0, 300, 400, 600), (50, 600, 600, 50))
    (outcome,) = simulate([replace(service(rates), engine=engine, pool_busy=engine.pool_busy)])
    assert outcome.pool_held[400] > 4 * max(outcome.pool_held[0], outcome.pool_held[-1])
    assert outcome.gpu_hours == pytest.approx((2 * outcome.held + outcome.pool_held).sum() / 360)
    assert outcome.attainment > 0.95


def test_a_scheduled_minimum_is_ready_on_time():
    window = {"days": ["mon"], "start": "00:30", "end": "00:45", "min_replicas": 5}
    policy = LATENCY.model_validate(LATENCY.model_dump() | {"schedule": [window]})
    (outcome,) = simulate([service([1] * 360, policy=policy)])
    assert [outcome.ready[minute * 6] for minute in (29, 30, 44, 59)] == [1, 5, 5, 1]


def test_the_latency_policy_holds_a_day_of_a_thousand_gpus_for_little_above_the_ideal():
    day = service(traces.daily(9000, 0).requests_per_s, max_replicas=1000)
    (outcome,) = simulate([day])
    assert 2 * outcome.held.max() > 1000
    assert outcome.attainment >= GOAL
    assert 1 < outcome.replica_hours / ideal_replica_hours(day) < 1.35


@pytest.mark.parametrize("name", ["daily", "bursty", "shifting"])
def test_a_built_in_trace_is_fixed_by_its_seed(name):
    first, again, other = (traces.BUILT_IN[name](100, seed).requests_per_s for seed in (0, 0, 1))
    assert (first == again).all()
    assert (first != other).any()


def test_a_plan_has_the_fewest_gpus_first_and_counts_its_pool():
    engines = [
        EstimatedEngine(ENGINE.device, ranks, TARGET, drafter, ENGINE.lengths, 256)
        for ranks in (1, 4)
        for drafter in (None, DRAFTER, replace(DRAFTER, separate=True))
    ]
    layouts = ranked([Candidate(None, None, engine) for engine in engines], LATENCY, 300, None)
    assert [each.gpus for each in layouts] == sorted(each.gpus for each in layouts)
    assert layouts[0].k > 0
    assert {each.placement for each in layouts} == {None, "colocated", "separate"}
    for each in layouts:
        assert each.gpus == each.replicas * each.tensor_parallel + each.pool_replicas
        assert (each.pool_replicas > 0) == (each.placement == "separate")


def test_without_headroom_one_replica_fewer_than_planned_misses_the_goal():
    tight = LATENCY.model_copy(update={"load_headroom": 0, "latency_headroom": 0})
    count = sized(ENGINE, tight, 300).replicas
    enough, fewer = (
        simulate([service([300] * 60, min_replicas=n, max_replicas=n)])[0].met[-1] for n in (count, count - 1)
    )
    assert fewer < GOAL <= enough


def test_the_search_finds_the_cheapest_settings_that_reach_the_goal():
    def run(settings):
        needed = 40 + 3 * abs(settings["knob"] - 7)
        return SimpleNamespace(
            attainment=GOAL + (settings["dial"] - needed) / 1e4, replica_hours=settings["dial"]
        )

    best = Search(run, {"dial": range(200), "knob": range(12)}, "dial").best([{"dial": 10, "knob": 0}])
    assert best.settings == {"dial": 40, "knob": 7}
