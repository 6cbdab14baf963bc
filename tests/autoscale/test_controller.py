"""The controller's contract, whatever the engine."""

import json
import math
from dataclasses import asdict, replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoscale.speculation import Controller, Knowledge, Load, Plan, Reason, Step
from tests.autoscale.simulated import MACHINES, Engine

LOAD = Load(decoding=4, waiting=0, context_tokens=400, prefill_tokens=0)
NAMES = st.lists(st.sampled_from("abcdefgh"), unique=True).map(tuple)
CHOICES = st.sampled_from([(0, 1, 2, 3, 5, 7), tuple(range(16)), (0,), (3,), (0, 15)])
SECONDS = st.floats(1e-9, 1e6) | st.sampled_from([0.0, -1.0, math.nan, math.inf])


@st.composite
def loads(draw: st.DrawFn) -> Load:
    requests = draw(st.none() | NAMES)
    decoding = len(requests or ()) + draw(st.sampled_from([0, 0, 1, 3000]))
    return Load(decoding, 0, draw(st.integers(0, 10**7)), draw(st.sampled_from([0, 0, 8192])), requests)


@st.composite
def steps(draw: st.DrawFn, max_k: int) -> Step:
    requests = draw(NAMES)
    verified = tuple(draw(st.integers(0, max_k)) for _ in requests)
    accepted = tuple(length if name < "e" else 0 for name, length in zip(requests, verified, strict=True))
    named = draw(st.sampled_from([requests, requests, None]))
    return Step(draw(loads()), draw(st.integers(0, max_k)), verified, accepted, draw(SECONDS), named)


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(CHOICES, st.data())
def test_any_history_gives_valid_plans_and_finite_reports(
    choices: tuple[int, ...], data: st.DataObject
) -> None:
    controller = Controller(choices)
    for _ in range(15):
        controller.observe(data.draw(steps(max(choices))))
        controller.forget(data.draw(st.sampled_from("ahz")))
        controller.pin(pinned := data.draw(st.none() | st.integers(0, max(choices))))
        plan = controller.plan(load := data.draw(loads()))

        assert len(plan.lengths) == load.draftable
        assert plan.k == max(plan.lengths, default=0) <= max(choices)
        assert min(plan.lengths, default=0) >= 0
        if load.draftable and pinned is not None:
            assert set(plan.lengths) == {pinned}
        elif load.draftable and load.requests is None:
            assert plan.k in choices
        assert json.loads(json.dumps(asdict(controller.explain()), allow_nan=False))["k"] == plan.k
        knowledge = controller.knowledge()
        assert (
            msgspec.convert(json.loads(json.dumps(asdict(knowledge), allow_nan=False)), Knowledge)
            == knowledge
        )


def test_nothing_is_drafted_when_no_request_may_get_drafts() -> None:
    controller = Controller()
    controller.pin(3)
    assert controller.plan(replace(LOAD, requests=())) == Plan(0, (), Reason.IDLE)


@pytest.mark.parametrize("k", [-1, 8])
def test_a_pin_out_of_range_is_refused(k: int) -> None:
    with pytest.raises(ValueError, match=f"from 0 to 7, not {k}"):
        Controller().pin(k)


@pytest.mark.parametrize("choices", [(), (-1, 2), (0, 1000)])
def test_impossible_choices_are_refused(choices: tuple[int, ...]) -> None:
    with pytest.raises(ValueError, match="choices must be"):
        Controller(choices)


def test_it_learns_while_pinned_and_acts_when_freed() -> None:
    engine = Engine(MACHINES["cpu"], controller := Controller())
    controller.pin(4)
    engine.run([0.0], 60)
    explanation = controller.explain()
    assert {plan.k for plan in engine.plans} == {4}
    assert (explanation.pinned, explanation.best_k, explanation.drafter_useless) == (4, 0, True)
    assert explanation.tokens_per_s[4] < explanation.tokens_per_s[0]

    controller.pin(None)
    engine.run([0.0], 30)
    assert engine.plans[-1].k == 0


def test_a_batch_that_is_filling_up_is_planned_for_as_it_will_be() -> None:
    engine = Engine(MACHINES["cpu"], Controller())
    for streams in (2, 64):
        engine.run([0.7] * streams, 200)
    best = []
    for joining in (0, 62):
        engine.controller.plan(Load(2, joining, 200, 500, joining=joining))
        best.append(engine.controller.explain().best_k)
    assert best[0] > best[1] == 0


def test_a_cold_controller_claims_nothing() -> None:
    explanation = Controller().explain()
    assert (explanation.tokens_per_s, explanation.acceptance, explanation.gain) == ({}, (), None)
    assert not explanation.drafter_useless


def test_positions_that_were_not_verified_do_not_count_as_rejected() -> None:
    controller = Controller()
    controller.pin(3)
    for _ in range(100):
        controller.observe(Step(LOAD, 3, verified=(3, 3, 1, 0), accepted=(3, 3, 1, 0), seconds=0.1))
        controller.plan(LOAD)
    assert controller.explain().acceptance[:3] == pytest.approx((1.0, 1.0, 1.0), abs=0.03)


def test_acceptance_is_reported_as_the_unconditional_chance_of_each_position() -> None:
    controller = Controller()
    controller.pin(3)
    for _ in range(200):
        controller.observe(Step(LOAD, 3, verified=(3, 3, 3, 3), accepted=(3, 2, 1, 0), seconds=0.1))
        controller.plan(LOAD)
    assert controller.explain().acceptance[:3] == pytest.approx((0.75, 0.5, 0.25), abs=0.03)


def test_the_same_seed_and_steps_give_the_same_plans() -> None:
    first, second = (Engine(MACHINES["cpu"], Controller(seed=1)) for _ in range(2))
    assert first.run([0.9, 0.2, 0.7], 100) == second.run([0.9, 0.2, 0.7], 100)
    assert first.plans == second.plans


def test_a_replica_that_adopts_knowledge_starts_at_the_right_k() -> None:
    Engine(MACHINES["gpu-block"], veteran := Controller()).run([0.8] * 8, 200)
    warm = Controller()
    warm.adopt(veteran.knowledge())
    load = replace(LOAD, decoding=8)
    assert warm.choose(load) == veteran.explain().best_k != Controller().choose(load)


def test_knowledge_that_does_not_fit_is_ignored() -> None:
    Engine(MACHINES["gpu-block"], veteran := Controller()).run([0.0] * 8, 50)
    good = veteran.knowledge()
    for bad in (
        replace(good, choices=(0, 7)),
        replace(good, acceptance=good.acceptance[1:], cost=()),
        replace(good, acceptance=(), cost=(math.nan,) * len(good.cost)),
    ):
        controller = Controller()
        controller.adopt(bad)
        assert controller.plan(LOAD) == Controller().plan(LOAD)
