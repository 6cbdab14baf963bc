"""The start-up profile, and what the controller makes of GPU graphs, on made-up step times."""

import random

import pytest

from autoscale.speculation import Controller, Graphs, Load, Reason, Step
from autoscale.speculation.arrivals import Arrivals
from autoscale.speculation.graphs import Launch
from autoscale.speculation.profile import Profile

MAX_K = 7
SIZES = (1, 2, 4, *range(8, 513, 8))
GRAPHS = Graphs(
    {k: tuple(n * (k + 1) for n in range(1, 512 // (k + 1) + 1)) for k in range(MAX_K + 1)}, (), SIZES
)


def step_s(verified, passes, host_s=0.0, scale=1.0):
    tokens = len(verified) + sum(verified)
    device_s = 0.01 + 0.0001 * tokens + 0.0005 * passes
    return scale * max(device_s, host_s * (len(set(verified)) > 1 or tokens > 512))


def profiled(graphs=None, budget_s=20, seed=0, **machine):
    """One step in twenty stalls, and the first takes 100 times as long."""
    rng, profile = random.Random(seed), Profile(Controller(range(MAX_K + 1), graphs=graphs), 256, budget_s)
    while shape := profile.next_shape():
        batch = shape.batch
        plan = profile.plan(load := Load(batch, 0, 0, 0))
        noise = (
            rng.lognormvariate(0, 0.05) * (3 if rng.random() < 0.05 else 1) * (1 if profile.steps else 100)
        )
        seconds = noise * step_s(plan.lengths, plan.k, **machine)
        profile.observe(Step(load, plan.k, plan.lengths, (0,) * batch, seconds))
    controller = Controller(range(MAX_K + 1), graphs=graphs)
    controller.calibrate(profile.steps)
    return controller, profile.steps


@pytest.mark.parametrize("seed", range(5))
def test_a_profile_predicts_sizes_and_ks_that_it_never_ran(seed):
    controller, _ = profiled(seed=seed)
    for batch, k in ((1, 5), (7, 2), (37, 4), (101, 0), (200, 6)):
        assert controller.step_s(batch, k) == pytest.approx(step_s((k,) * batch, k), rel=0.12)


@pytest.mark.parametrize("batch", [1, 24, 200])
def test_the_first_plan_after_a_profile_is_nearly_the_best(batch):
    def rate(k):
        return sum(0.7**n for n in range(k + 1)) / step_s((k,) * batch, k)

    controller, _ = profiled()
    controller.plan(Load(batch, 0, 0, 0))
    assert rate(controller.explain().best_k) > 0.96 * max(map(rate, range(MAX_K + 1)))


def test_a_profiles_acceptance_is_not_learned():
    explanation = profiled()[0].explain()
    assert (explanation.acceptance, explanation.drafter_useless) == ((), False)


@pytest.mark.parametrize("scale", [1, 10, 30])
def test_a_slow_machine_is_profiled_within_the_budget(scale):
    _, steps = profiled(scale=scale)
    assert sum(step.seconds for step in steps[1:]) < 21
    assert max(len(step.verified) for step in steps) >= (256 if scale == 1 else 4)


def test_another_replicas_costs_do_not_replace_a_profile():
    (controller, _), (slower, _) = profiled(), profiled(scale=3)
    controller.adopt(slower.knowledge())
    assert controller.step_s(1, 0) == pytest.approx(step_s((0,), 0), rel=0.12)


@pytest.mark.parametrize(("host_s", "stays_equal"), [(0.05, True), (0.002, False)])
def test_drafts_stay_equal_only_where_the_host_is_slow(host_s, stays_equal):
    controller, _ = profiled(GRAPHS, host_s=host_s)
    while (plan := controller.plan(Load(8, 0, 0, 0))).reason is not Reason.BEST:
        pass
    assert plan.keeps_equal == stays_equal


def test_a_slow_host_keeps_a_batch_within_the_largest_graph():
    controller, _ = profiled(GRAPHS, host_s=0.3)
    fast, _ = profiled(GRAPHS, host_s=0.0, seed=1)
    assert controller.step_s(130, 3) > 4 * controller.step_s(128, 3)
    assert fast.step_s(130, 3) < 1.1 * fast.step_s(128, 3)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ((12, 3, False), (Launch.FULL, 12)),
        ((12, None, False), (Launch.PIECEWISE, 16)),
        ((12, 3, True), (Launch.PIECEWISE, 16)),
        ((516, 3, False), (Launch.EAGER, 516)),
    ],
)
def test_dispatch(step, expected):
    assert GRAPHS.dispatch(*step) == expected


def test_graphs_for_any_lengths_take_unequal_drafts():
    assert Graphs(mixed=SIZES).dispatch(12, None, False) == (Launch.FULL, 16)


def test_the_more_a_step_generates_the_likelier_it_has_a_prefill():
    arrivals = Arrivals()
    assert arrivals.in_a_step(100) == (0, 0)
    for _ in range(500):
        arrivals.record_end()
        arrivals.record_step(generated_tokens=200, prefill_tokens=1000)
    assert arrivals.in_a_step(2) == pytest.approx((0.01, 1005), rel=0.01)
    assert arrivals.in_a_step(2000) == pytest.approx((1, 10_000), rel=0.01)
