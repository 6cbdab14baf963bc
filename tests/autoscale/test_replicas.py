import math
import pickle
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoscale.replicas import (
    Claim,
    LoadReport,
    Memory,
    PoolUse,
    ReplicaCounts,
    alone_per_token_s,
    capacity_per_s,
    decide,
    decide_pool,
    mean_report,
    share,
)
from autoscale.replicas.schedule import minimum_at
from autoscale.speculation import Controller, Load, Step
from configs.schema.policy import Policy

seeded = settings(derandomize=True, deadline=None, max_examples=150)


def policy(**keys):
    plain = {"version": 1, "min_replicas": 1, "max_replicas": 50, "latency_headroom": 0, "load_headroom": 0}
    return Policy(**plain | keys)


def report(rate, slowdown=1.0):
    """Answers of 100 tokens, at 10 ms and 1 ms more for each request. Within 50 ms that is 8 a second."""
    alone_s, crowding_s = 0.01 * slowdown, 0.001 * slowdown
    slack = 1 - 100 * rate * crowding_s
    running = min(100 * rate * alone_s / slack, 200) if slack > 0 else 200
    return LoadReport(rate, running, 0, 200, 100, alone_s + crowding_s * running, 0.1, alone_s)


def counts(rules, load, seconds, start, period_s=10, slowdown=1.0):
    """The count by time, where replicas start at once. `load` gives None for no metrics."""
    memory, count, found = Memory(), start, {}
    for tick in range(round(seconds / period_s) + 1):
        now_s = tick * period_s
        rate = load(now_s)
        said = None if rate is None else report(rate / max(count, 1), slowdown)
        count, *_, memory = decide(rules, memory, now_s, ReplicaCounts(count, count), said)
        found[round(now_s, 1)] = count
    return found


@pytest.mark.parametrize("rate", [5, 8, 9.5, 30])
def test_capacity_is_the_rate_at_the_latency_target_whatever_the_present_load(rate):
    assert capacity_per_s(policy(), report(rate)) == pytest.approx(8)


def test_capacity_is_limited_by_the_batch_that_fits():
    assert capacity_per_s(policy(), report(5)._replace(max_running=10)) == pytest.approx(9 / 0.019 / 100)


def test_a_slow_first_token_lowers_capacity():
    assert capacity_per_s(policy(first_token_ms=50), report(8)) == pytest.approx(6)


def test_falling_acceptance_needs_more_replicas_for_the_same_load():
    assert counts(policy(), lambda _: 60, 900, 8)[900] == 8
    assert counts(policy(), lambda _: 60, 900, 8, slowdown=2)[900] in (20, 21)


def test_a_target_that_a_lone_request_misses_does_not_fill_the_cluster():
    assert counts(policy(per_token_ms=5), lambda _: 9, 900, 1)[900] == 5


@pytest.mark.parametrize("alone_s", [0, 0.005, 0.013])
def test_a_wrong_or_missing_prediction_for_a_lone_request_costs_a_replica_at_most(alone_s):
    rules, memory, count = policy(scale_down_delay_s=60), Memory(), 14
    history = []
    for now_s in range(0, 1800, 10):
        said = report(76 / count)._replace(alone_per_token_s=alone_s)
        count, *_, memory = decide(rules, memory, now_s, ReplicaCounts(count, count), said)
        history.append(count)
    assert set(history[-90:]) <= {10, 11}


def test_without_that_prediction_room_for_bursts_does_not_run_away():
    said, rules = report(2)._replace(alone_per_token_s=0), policy(burst_factor=3, scale_up_delay_s=0)
    assert decide(rules, Memory(), 0, ReplicaCounts(4, 4), said).replicas == 4


@pytest.mark.parametrize("period_s", [0.1, 10])
def test_the_delays_hold_however_often_it_is_asked(period_s):
    rules = policy(scale_up_delay_s=40, scale_down_delay_s=200)
    up, down = (counts(rules, lambda _: 30, 220, start, period_s) for start in (2, 6))
    assert (up[30], up[50]) == (2, 4)
    assert (down[190], down[210]) == (6, 4)


def test_a_spike_shorter_than_the_delay_starts_nothing():
    found = counts(policy(scale_up_delay_s=120), lambda s: 20 if 100 <= s < 120 else 10, 600, 2)
    assert set(found.values()) == {2}


def test_a_rising_load_is_met_as_far_ahead_as_a_replica_takes_to_start():
    def load(now_s):
        return 50 + now_s / 20

    slow, quick = (
        counts(policy(replica_start_s=s, scale_up_delay_s=0), load, 3000, 7)[3000] for s in (600, 0)
    )
    assert slow == math.ceil(load(3600) / 8)
    assert quick <= math.ceil(load(3000) / 8) + 1


def test_room_for_bursts_is_kept_above_the_usual_load_and_not_above_a_burst():
    rules = policy(burst_factor=2, replica_start_s=0, scale_down_delay_s=0)
    found = counts(rules, lambda s: 62 if s < 1000 else 110, 1400, 8)
    assert found[990] == 16
    assert found[1400] <= 18


@pytest.mark.parametrize("rate", [0.02, 0.5, 3])
def test_the_chance_clumps_of_a_light_load_start_nothing(rate):
    random = np.random.default_rng(0)
    found = counts(policy(scale_up_delay_s=0), lambda _: random.poisson(10 * rate) / 10, 20_000, 1)
    assert set(found.values()) == {1}


def test_a_surge_is_met_at_once_but_not_without_limit():
    found = counts(policy(scale_up_delay_s=0), lambda s: 30 if s < 3000 else 80, 3300, 4)
    assert found[3000] >= 10
    assert max(found.values()) <= 20


def test_a_large_fleet_shrinks_in_stages():
    found = counts(policy(), lambda _: 1, 1000, 45)
    assert list(dict.fromkeys(found.values())) == [45, 15, 5, 2]


def test_missing_metrics_hold_the_count_and_restart_the_delay():
    found = counts(policy(), lambda s: None if 100 < s < 2000 else 30, 2400, 6)
    assert {count for now_s, count in found.items() if now_s < 2300} == {6}
    assert found[2400] == 4


def test_reports_count_only_if_most_are_fresh_and_sound():
    good, broken = report(5), report(5)._replace(running=math.nan)
    assert mean_report([(100, good), (100, good), (0, report(9))], 3, 110) == good
    assert mean_report([(100, good), (0, good)], 2, 110) is None
    assert mean_report([(100, good), (100, broken)], 2, 110) is None
    assert mean_report([], 0, 110) is None


def test_an_idle_replica_halves_the_mean_load_but_not_the_latency():
    mean = mean_report([(0, report(6)), (0, LoadReport(0, 0, 0, 0, 0, 0, 0))], 2, 0)
    assert (mean.arrivals_per_s, mean.per_token_s) == (3, report(6).per_token_s)


def test_an_idle_model_goes_to_zero_and_a_request_wakes_it():
    rules = policy(min_replicas=0)
    found = counts(rules, lambda s: 1 if s <= 100 else 0, 500, 1)
    assert (found[390], found[410]) == (1, 0)
    woken = decide(rules, Memory(), 600, ReplicaCounts(0, 0, queued=1), None)
    assert (woken.replicas, woken.missing_target) == (1, True)


def test_a_long_answer_keeps_the_last_replica():
    busy = report(1)._replace(arrivals_per_s=0, running=1)
    assert (
        decide(policy(min_replicas=0, scale_down_delay_s=0), Memory(), 0, ReplicaCounts(1, 1), busy).replicas
        == 1
    )


@pytest.mark.parametrize(("busy", "wanted"), [(0.95, 6), (0.65, 4), (0.3, 2), (None, 4)])
def test_a_pool_follows_its_own_load(busy, wanted):
    rules, said = policy(scale_up_delay_s=0, scale_down_delay_s=0), busy and PoolUse(busy)
    assert decide_pool(rules, Memory(), 0, ReplicaCounts(4, 4), said).replicas == wanted


@pytest.mark.parametrize(
    ("moment", "minimum"),
    [
        ("2026-07-03 21:56+02:00", 1),
        ("2026-07-03 21:58+02:00", 4),  # Early by a replica's start.
        ("2026-07-04 01:59+02:00", 4),
        ("2026-07-04 02:00+02:00", 1),
        ("2026-07-04 23:00+02:00", 1),
        ("2026-01-02 21:58+01:00", 4),
    ],
)
def test_a_friday_night_s_minimum_follows_the_local_clock(moment, minimum):
    window = {"days": ["Friday"], "start": "22:00", "end": "2:00", "min_replicas": 4}
    rules, now_s = (
        policy(schedule=[window], timezone="Europe/Paris"),
        datetime.fromisoformat(moment).timestamp(),
    )
    assert minimum_at(rules, now_s) == minimum
    assert decide(rules, Memory(), now_s, ReplicaCounts(1, 1), None).replicas == minimum


def test_the_controller_predicts_a_lone_request_and_is_left_as_it_was():
    controller = Controller((0, 2))
    assert alone_per_token_s(controller, 100) == 0
    for batch in (2, 4, 8, 16) * 40:
        load = Load(batch, 0, 100 * batch, 0)
        k = controller.choose(load)
        controller.observe(Step(load, k, (k,) * batch, (k,) * batch, 0.01 + 0.0002 * batch * (1 + k)))
    before = controller.explain()
    assert alone_per_token_s(controller, 100) == pytest.approx(0.0106 / 3, rel=0.2)
    assert controller.explain() == before


amounts = st.one_of(st.just(0.0), st.floats(1e-6, 1e6))
moments = st.tuples(
    st.floats(-100, 1e5), st.integers(0, 60), st.none() | st.builds(LoadReport, *[amounts] * 8)
)


@seeded
@given(st.lists(moments, max_size=12), st.integers(0, 5), st.integers(5, 40))
def test_any_reports_at_any_times_give_a_count_within_the_bounds(history, low, high):
    rules, memory, now_s, count = policy(min_replicas=low, max_replicas=high), Memory(), 1e9, 45
    for elapsed_s, ready, said in history:
        now_s += elapsed_s
        count, *_, memory = decide(
            rules, pickle.loads(pickle.dumps(memory)), now_s, ReplicaCounts(count, ready), said
        )
        assert low <= count <= high
        assert len(memory.peaks) <= high + 2


def claim(priority, held, wanted, minimum=1, gpus_each=1, missing=False):
    return Claim(priority, gpus_each, held, wanted, minimum, missing)


def test_a_model_that_misses_its_target_takes_from_the_lowest_down_to_its_minimum():
    claims = {
        "chat": claim(2, 2, 7, missing=True),
        "code": claim(1, 4, 4),
        "batch": claim(0, 6, 6, minimum=2),
    }
    assert share(claims, 12) == {"chat": 7, "code": 3, "batch": 2}


@pytest.mark.parametrize(
    "taker", [claim(1, 2, 7), claim(0, 2, 7, missing=True)], ids=["on target", "an equal"]
)
def test_no_other_takes_more_than_is_free(taker):
    assert share({"chat": taker, "batch": claim(0, 6, 6)}, 9) == {"chat": 3, "batch": 6}


def test_nothing_is_taken_unless_it_makes_a_whole_replica():
    claims = {"large": claim(1, 1, 2, gpus_each=8, missing=True), "small": claim(0, 8, 8)}
    assert share(claims, 16) == {"large": 1, "small": 8}


def test_a_lost_node_costs_the_lowest_priority():
    assert share({"chat": claim(1, 8, 8), "batch": claim(0, 8, 8)}, 10) == {"chat": 8, "batch": 2}


@st.composite
def clusters(draw):
    claims = {}
    for name in "abcd":
        minimum, gpus_each = draw(st.integers(0, 2)), draw(st.sampled_from([0, 1, 2, 8]))
        held, wanted = draw(st.integers(minimum, 6)), draw(st.integers(minimum, 9))
        claims[name] = claim(draw(st.integers(0, 2)), held, wanted, minimum, gpus_each, draw(st.booleans()))
    return claims, sum(each.held * each.gpus_each for each in claims.values()) + draw(st.integers(0, 10))


@seeded
@given(clusters())
def test_shares_fit_respect_minimums_and_do_not_flap(cluster):
    claims, gpus = cluster
    granted = share(claims, gpus)
    assert sum(granted[name] * each.gpus_each for name, each in claims.items()) <= gpus
    for name, each in claims.items():
        assert each.minimum <= granted[name] <= each.wanted
        if granted[name] < min(each.held, each.wanted):
            assert any(other.missing_target and other.priority > each.priority for other in claims.values())
    assert share({name: each._replace(held=granted[name]) for name, each in claims.items()}, gpus) == granted
