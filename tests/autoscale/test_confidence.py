"""Drafts that end by the drafter's confidence, on a simulated engine."""

import random
from dataclasses import replace
from statistics import mean

import pytest

from autoscale.speculation import Controller, Load, Step
from autoscale.speculation.cost import StepCost
from autoscale.speculation.marginal import Calibration, MarginalCosts
from autoscale.speculation.work import Work
from tests.autoscale.simulated import REMOTE, SCORED

MAX_K = 7


def throughput(controller, streams, seed=0, honesty=1.0, wait_s=None, steps=250, unscored=50):
    """Half of the tokens are nearly certain. With `wait_s`, drafting takes that long whatever K is."""
    rng, names = random.Random(seed), tuple(map(str, range(streams)))
    load, tokens, elapsed_s = Load(streams, 0, 100 * streams, 0, names), 0, 0.0
    for number in range(steps):
        plan = controller.plan(load)
        costs, drafts, survivals = plan.costs or MarginalCosts.free(), [[] for _ in names], [1.0] * streams
        rows, drafting_s = [row for row, length in enumerate(plan.lengths) if length], 0.0
        while rows:
            drafting_s = wait_s or drafting_s + 0.01 + 0.001 * len(rows)
            for row in rows:
                confidence = rng.choice([0.98, rng.uniform(0.1, 0.7)])
                drafts[row].append((confidence, rng.random() < confidence * honesty))
                survivals[row] *= costs.chance(confidence)
            rows = [row for row in rows if len(drafts[row]) < plan.lengths[row]]
            rows = [rows[index] for index in costs.worth_a_pass([survivals[row] for row in rows])]
        verified = tuple(costs.appraise(costs.chance(c) for c, _ in draft)[0] for draft in drafts)
        right = [[*(hit for _, hit in draft), False].index(False) for draft in drafts]
        accepted = tuple(map(min, verified, right))
        trials = {name: d[: a + 1] for name, d, a in zip(names, drafts, accepted, strict=True) if d}
        seconds = drafting_s + max(0.15 + 0.004 * (n := streams + sum(verified)), 0.013 * n)
        step = Step(
            load, max(map(len, drafts)), verified, accepted, seconds * rng.lognormvariate(0, 0.08), names
        )
        controller.observe(replace(step, trials=trials, drafting_seconds=drafting_s))
        if number >= unscored:
            tokens, elapsed_s = tokens + streams + sum(accepted), elapsed_s + seconds
    return tokens / elapsed_s


def pinned(k, streams, **options):
    controller = Controller(range(MAX_K + 1))
    controller.pin(k)
    return throughput(controller, streams, **options)


@pytest.mark.parametrize(
    ("streams", "ks", "gain"), [(1, (2, 3, 4), 1.03), (6, (1, 2), 1.03), (48, (0,), 0.97)]
)
def test_it_beats_the_best_fixed_k_until_the_engine_is_saturated(streams, ks, gain):
    seeds = range(4 if streams < 48 else 1)
    ours = mean(throughput(Controller(range(MAX_K + 1), traits=SCORED), streams, seed) for seed in seeds)
    assert ours > gain * max(mean(pinned(k, streams, seed=seed) for seed in seeds) for k in ks)


def test_cutting_drafts_does_not_flatter_the_acceptance_that_it_reports():
    controller = Controller(range(MAX_K + 1), traits=SCORED)
    throughput(controller, 6)
    assert controller.explain().acceptance[0] == pytest.approx((0.98 + 0.4) / 2, abs=0.08)


def test_a_drafter_that_is_sure_and_wrong_is_turned_off():
    controller = Controller(range(MAX_K + 1), traits=SCORED)
    assert throughput(controller, 1, honesty=0) > 0.97 * pinned(0, 1)
    assert controller.explain().drafter_useless


@pytest.mark.parametrize("traits", [None, SCORED, REMOTE])
@pytest.mark.parametrize("wait_s", [0.002, 0.05, 0.5])
def test_a_useless_drafter_is_soon_named_and_left_alone_whatever_drafting_costs(traits, wait_s):
    for seed in range(10):
        controller = Controller(range(MAX_K + 1), traits=traits)
        throughput(controller, 1, seed, honesty=0, wait_s=wait_s, steps=20, unscored=0)
        assert controller.explain().drafter_useless
        assert sum(bool(controller.choose(Load(1, 0, 100, 0))) for _ in range(100)) <= 18


def test_the_test_of_a_drafter_ends_though_its_drafts_stop_coming():
    controller, load = Controller(range(MAX_K + 1)), Load(1, 0, 100, 0)
    throughput(controller, 1, honesty=0, wait_s=0.5, steps=8, unscored=0)
    ks = []
    for _ in range(200):
        ks.append(k := controller.choose(load))
        controller.observe(Step(load, k, (0,), (0,), 0.65 if k else 0.15))
    assert all(ks[:20])
    assert ks[40:].count(0) > 150


def test_a_probe_is_verified_whatever_the_costs_say():
    controller = Controller(range(MAX_K + 1), traits=SCORED)
    throughput(controller, 48, steps=60)
    plans = (controller.plan(Load(48, 0, 4800, 0)) for _ in range(2000))
    probe = next(plan for plan in plans if plan.k)
    assert (probe.k, probe.costs) == (1, None)


def test_drafts_that_do_not_come_are_not_counted_on():
    controller, gains = Controller(range(MAX_K + 1), traits=REMOTE), []
    throughput(controller, 1, wait_s=0.002)
    for delivered in 1.0, 0.3:
        controller.pin(3)
        controller.plan(Load(1, 0, 100, 0, delivered=delivered))
        rates = controller.explain().tokens_per_s
        gains.append(rates[3] / rates[0])
    assert gains[1] < 0.7 * gains[0]


def test_a_pinned_k_is_drafted_whole():
    controller = Controller(range(MAX_K + 1), traits=SCORED)
    controller.pin(3)
    plan = controller.plan(Load(2, 0, 10, 0))
    assert (plan.k, plan.lengths, plan.costs) == (3, (3, 3), None)


def test_calibration_follows_the_target_and_not_the_drafter():
    calibration = Calibration()
    for number in range(400):
        calibration.record(0.99, accepted=number % 2 == 0)
    costs = replace(MarginalCosts.free(), chances=tuple(calibration.chances), verifying=0.2)
    assert costs.appraise(map(costs.chance, [0.99] * 5))[0] == 2


@pytest.mark.parametrize(("wait_s", "drafts"), [(0.002, True), (0.6, False)])
def test_the_wait_for_a_pool_is_a_cost(wait_s, drafts):
    controller = Controller(range(MAX_K + 1), traits=REMOTE)
    assert throughput(controller, 1, wait_s=wait_s) > (1.8 if drafts else 0.97) * pinned(0, 1)
    assert bool(controller.explain().best_k) == drafts
    assert 0.07 < controller.plan(Load(1, 0, 100, 0)).wait_s < 0.6


def test_another_pass_is_made_on_easy_text_and_not_on_hard():
    def extends(accepted_of_ten):
        calibration = Calibration()
        for number in range(300):
            calibration.record(0.5, accepted=number % 10 < accepted_of_ten)
        return replace(MarginalCosts.free(), verifying=0.6, next_chance=calibration.overall).worth_a_pass(
            [0.8]
        )

    assert (extends(9), extends(6)) == ([0], [])


@pytest.mark.parametrize("stalls", [1, 2])
def test_a_short_stall_is_not_taken_for_the_cost_of_the_drafts_that_met_it(stalls):
    cost, rng = StepCost(MAX_K, MAX_K), random.Random(0)

    def step(k, slowness=1.0):
        target_s = (0.22 + 0.012 * 8 * (k + 1)) * slowness * rng.lognormvariate(0, 0.05)
        cost.record(Work(8, k, k, 8 * k, 500), target_s + 0.04 * k, 0.04 * k)

    for number in range(120):
        step(number % 3)
    for _ in range(stalls):
        step(3, slowness=2.4)
    for number in range(6):
        step(number % 2)
    (verifying_s,), _ = cost.predict([Work(8, 0, 3, 24, 500)])
    assert verifying_s == pytest.approx(0.22 + 0.012 * 32, rel=0.12)
