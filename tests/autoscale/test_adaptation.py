"""How well the controller does on simulated engines. A score is throughput over the best fixed K's."""

from dataclasses import replace
from itertools import pairwise
from statistics import mean

import pytest

from autoscale.speculation import Controller, Load, Reason, Step
from tests.autoscale.simulated import MACHINES, Engine

EASY, HARD, USELESS = 0.8, 0.15, 0.0


def engines(machine: str, count: int = 3) -> list[Engine]:
    return [Engine(MACHINES[machine], Controller(seed=seed), seed) for seed in range(count)]


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    ("streams", "chance"), [(1, EASY), (8, EASY), (32, EASY), (1, USELESS), (8, USELESS)]
)
def test_it_matches_the_best_fixed_k(machine: str, streams: int, chance: float) -> None:
    fleet = engines(machine, 3 if machine.startswith("cpu") else 1)  # The noisy ones need an average.
    for engine in fleet:
        engine.run([chance] * streams, 60)
    assert mean(engine.run([chance] * streams, 300) for engine in fleet) > 0.97


@pytest.mark.parametrize("machine", ["cpu", "cpu-knee"])
def test_one_stream_is_near_its_best_within_a_few_dozen_steps(machine: str) -> None:
    assert mean(engine.run([EASY], 40) for engine in engines(machine, 8)) > 0.94


def test_a_long_warm_up_does_not_mislead_it() -> None:
    fleet = [Engine(replace(MACHINES["cpu"], slow_steps=8), Controller(seed=seed), seed) for seed in range(5)]
    assert mean(engine.run([EASY], 100) for engine in fleet) > 0.95


def test_it_follows_rising_concurrency_down_to_no_speculation() -> None:
    fleet = engines("cpu")
    for streams in 1, 2, 4, 8, 16, 32:
        assert mean(engine.run([EASY] * streams, 80) for engine in fleet) > 0.95
    assert [engine.controller.explain().best_k for engine in fleet] == [0, 0, 0]


def test_a_trickle_of_prefills_does_not_make_k_thrash() -> None:
    switches = []
    for engine in engines("cpu"):
        engine.run([EASY] * 4, 100, trickle=0.3)
        assert engine.run([EASY] * 4, 300, trickle=0.3) > 0.95
        plans = engine.plans[100:]
        settled = [plan for plan in plans if plan.reason is Reason.BEST]
        switches.append(sum(a.k != b.k for a, b in pairwise(settled)))
        assert sum(a.k != b.k for a, b in pairwise(plans)) <= 30
    assert mean(switches) <= 6


def test_hard_requests_back_off_while_easy_ones_keep_their_gain() -> None:
    fleet, chances = engines("gpu-stairs"), [0.9, HARD] * 8
    for engine in fleet:
        engine.run(chances, 60)
    assert mean(engine.run(chances, 200) for engine in fleet) > 1.05


def test_a_hard_request_gets_the_shorter_draft() -> None:
    controller, names = Controller(), ("easy", "hard", "also easy", "also hard")
    load, verified = Load(4, 0, 400, 0, names), (0, 0, 0, 0)
    totals = [0] * 4
    for _ in range(200):
        plan = controller.plan(load)
        accepted = (verified[0], 0, verified[2], 0)
        seconds = 0.1 + 0.01 * sum(verified) + 0.002 * plan.k
        controller.observe(Step(load, plan.k, verified, accepted, seconds, names))
        verified = plan.lengths
        totals = [total + length for total, length in zip(totals, verified, strict=True)]
    assert min(totals[0], totals[2]) > 4 * max(totals[1], totals[3])


def test_lengths_stay_equal_where_unequal_ones_cost_more_than_they_save() -> None:
    for engine in engines("gpu-block", 2):
        engine.run([0.9, HARD] * 3, 300)
        assert mean(len(set(plan.lengths)) > 1 for plan in engine.plans[100:]) < 0.05


@pytest.mark.parametrize("streams", [1, 4])
def test_a_useless_drafter_is_reported_and_its_recovery_noticed(streams: int) -> None:
    for engine in engines("cpu"):
        engine.run([USELESS] * streams, 100)
        explanation = engine.controller.explain()
        assert (explanation.best_k, explanation.drafter_useless) == (0, True)

        engine.run([0.9] * streams, 400)
        explanation = engine.controller.explain()
        assert explanation.best_k > 0
        assert not explanation.drafter_useless


def test_a_good_drafter_that_load_switched_off_is_not_called_useless() -> None:
    (engine,) = engines("cpu", 1)
    engine.run([EASY] * 64, 150)
    explanation = engine.controller.explain()
    assert (explanation.best_k, explanation.drafter_useless) == (0, False)


@pytest.mark.parametrize("slowdown", [0.4, 2.5])
def test_a_sudden_change_of_machine_speed_does_not_mislead_it(slowdown: float) -> None:
    fleet, before = engines("cpu"), MACHINES["cpu"]
    for engine in fleet:
        engine.run([EASY], 150)
        engine.machine = replace(
            before,
            verify_s=lambda tokens: slowdown * before.verify_s(tokens),
            draft_s=lambda passes, requests: slowdown * before.draft_s(passes, requests),
        )
    assert mean(engine.run([EASY], 200) for engine in fleet) > 0.95
