"""Cases that each need one mechanism of the controller. docs/controller.md lists the mechanisms."""

import random
from dataclasses import replace
from statistics import mean

import pytest

from autoscale.speculation import Controller, Load, Reason, Step
from autoscale.speculation.acceptance import Acceptance
from autoscale.speculation.cost import StepCost
from autoscale.speculation.work import Work
from tests.autoscale.simulated import MACHINES, Engine


def test_frequent_stalls_do_not_mislead_it() -> None:
    machine = replace(MACHINES["cpu"], stall_chance=0.05)
    fleet = [Engine(machine, Controller(seed=seed), seed) for seed in range(4)]
    for engine in fleet:
        engine.run([0.8] * 2, 30)
    assert mean(engine.run([0.8] * 2, 150) for engine in fleet) > 0.96


def test_it_follows_text_that_turns_hard_and_easy_again() -> None:
    scores = []
    for streams in 1, 4:
        for seed in range(2):
            engine = Engine(MACHINES["cpu"], Controller(seed=seed), seed)
            engine.run([0.9] * streams, 100)
            scores += [engine.run([chance] * streams, 100) for chance in (0.35, 0.9, 0.35)]
    assert mean(scores) > 0.92


def test_a_drafter_stays_asleep_while_catching_up_would_cost_more_than_it_gains() -> None:
    engine = Engine(MACHINES["cpu-knee"], controller := Controller())
    for streams in 32, 2:
        engine.run([0.8] * streams, 150)
    controller.plan(Load(2, 0, 400, 0))
    assert controller.explain().best_k > 0
    assert not any(controller.choose(Load(2, 0, 400, 0, backlog_tokens=10**6)) for _ in range(300))


def test_the_seed_varies_when_probes_come() -> None:
    """Evenly spaced probes could fall on the hard part of a periodic load every time."""

    def probe_steps(seed: int) -> list[int]:
        engine = Engine(MACHINES["gpu-stairs"], Controller(seed=seed))
        engine.run([0.0], 600)
        return [step for step, plan in enumerate(engine.plans) if plan.reason is Reason.PROBE]

    assert probe_steps(0) != probe_steps(1)


def test_the_cost_model_learns_the_stairs_that_padding_makes() -> None:
    cost, rng, verify_s = StepCost(7, 7), random.Random(0), MACHINES["gpu-stairs"].verify_s
    for _ in range(1000):
        requests = rng.choice([8, 16, 32, 45, 64])
        cost.record(Work(requests, 0, 0, 0, 1000), verify_s(requests))
    seconds, _ = cost.predict([Work(requests, 0, 0, 0, 1000) for requests in (32, 45, 64)])
    assert seconds.tolist() == pytest.approx([verify_s(32), verify_s(45), verify_s(64)], rel=0.02)


def test_a_large_steady_batch_is_learned_from_in_few_calls(monkeypatch: pytest.MonkeyPatch) -> None:
    calls: list[str] = []

    def count(owner: type, name: str) -> None:
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (calls.append(name), method(*args))[1])

    count(StepCost, "_fit")
    count(Acceptance, "record")
    count(Controller, "_review")
    controller, load = Controller(), Load(256, 0, 256_000, 0)
    controller.pin(3)
    for _ in range(640):
        controller.plan(load)
        controller.observe(Step(load, 3, (3,) * 256, (3, 1) * 128, 0.05))
    assert calls.count("_fit") < 50
    assert calls.count("record") < 30
    assert calls.count("_review") < 30


def test_the_cost_model_learns_that_one_k_is_slow_at_every_batch_size() -> None:
    cost, rng = StepCost(7, 7), random.Random(0)
    for _ in range(1000):
        requests, k = rng.randint(1, 32), rng.randint(0, 7)
        seconds = (0.01 + 0.001 * k) * (1.4 if k == 3 else 1)
        cost.record(Work(requests, k, k, k * requests, 1000), seconds)
    seconds_by_k, _ = cost.predict([Work(8, k, k, 8 * k, 1000) for k in (3, 4)])
    assert seconds_by_k[0] / seconds_by_k[1] == pytest.approx(1.4 * 13 / 14, rel=0.1)


def test_it_finds_that_a_k_which_it_gave_up_has_become_the_best() -> None:
    controller, rng, load, previous_k = Controller((0, 1, 3, 7)), random.Random(0), Load(32, 0, 4000, 0), 0
    for step in range(5000):
        k = controller.choose(load)
        costs_s = [(0.01 + 0.001 * n) * (3 if n == 7 and step < 1000 else 1) for n in (k, previous_k)]
        seconds = mean(costs_s) * rng.lognormvariate(0, 0.05)
        controller.observe(Step(load, k, (previous_k,) * 32, (previous_k,) * 24 + (0,) * 8, seconds))
        previous_k = k
    assert controller.explain().best_k == 7


def test_a_lasting_slowdown_is_not_taken_for_stalls() -> None:
    cost, rng, work = StepCost(7, 7), random.Random(0), Work(8, 3, 3, 24, 1000)
    for seconds in [0.02] * 500 + [0.05] * 20:
        cost.record(work, seconds * rng.lognormvariate(0, 0.05))
    assert cost.predict([work])[0][0] == pytest.approx(0.05, rel=0.1)


def test_an_adapter_that_the_drafter_does_not_suit_costs_the_others_no_drafts() -> None:
    controller, drafts = Controller(), {"base": [], "tuned": []}
    for batch in range(40):
        names = (f"base {batch}", *(f"tuned {batch} {number}" for number in range(3)))
        for name in names[1:]:
            controller.assign(name, "tuned")
        for _ in range(8):
            plan = controller.plan(load := Load(4, 0, 400, 0, names))
            seconds = 0.01 + 0.0005 * plan.k + 0.0005 * sum(plan.lengths)
            controller.observe(Step(load, plan.k, plan.lengths, (plan.lengths[0], 0, 0, 0), seconds, names))
            drafts["base"].append(plan.lengths[0])
            drafts["tuned"].append(plan.lengths[1])
        for name in names:
            controller.forget(name)
    explanation = controller.explain()
    assert explanation.acceptance[0] > 0.9 > 0.1 > explanation.acceptance_by_adapter["tuned"][0]
    assert not explanation.drafter_useless
    assert mean(drafts["base"][-100:]) > 1.5 > 0.5 > mean(drafts["tuned"][-100:])
