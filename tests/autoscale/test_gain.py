"""The reported gain against the truth, on simulated engines whose true step times are known."""

import random
from dataclasses import dataclass, replace

import pytest

from autoscale.speculation import Controller, DrafterTraits, Load, Step
from tests.autoscale.simulated import BLOCK, MACHINES, REMOTE, SEARCH, Machine

MAX_K = 7


@dataclass(frozen=True)
class Case:
    machine: Machine
    streams: int = 1
    chance: float = 0.75
    found: float = 1.0
    """The share of planned drafts that come."""
    looked_up: float = 0.0
    """The share of requests with a repeat, which is always accepted."""
    prefill_s: float = 0.0
    """Spent on a prompt alone, after every 20 steps."""
    traits: DrafterTraits | None = None


def serve(case, controller, steps, seed=0):
    """The true gain: the time that K=0 would take for these tokens, over the time that they took."""
    rng, machine, names = random.Random(seed), case.machine, tuple(map(str, range(case.streams)))
    load, lengths = Load(case.streams, 0, 200 * case.streams, 0, names), (0,) * case.streams
    load = replace(load, found=case.found) if case.traits == SEARCH else load
    taken_s = at_k_0_s = 0.0
    slowness = 1.0
    for step in range(steps):
        looked_up = frozenset(name for name in names if rng.random() < case.looked_up)
        found = [length * (rng.random() < case.found) for length in lengths]
        verified = tuple(MAX_K if name in looked_up else n for name, n in zip(names, found, strict=True))
        lucks = [0.0 if name in looked_up else rng.random() for name in names]
        accepted = tuple(
            sum(luck < case.chance ** (place + 1) for place in range(n))
            for luck, n in zip(lucks, verified, strict=True)
        )
        plan = controller.plan(load)
        lengths = plan.lengths
        seconds = machine.verify_s(case.streams + sum(verified)) + machine.draft_s(plan.k, case.streams)
        taken_s += seconds
        at_k_0_s += machine.verify_s(case.streams) * (1 + sum(accepted) / case.streams)
        slowness *= rng.lognormvariate(0, machine.drift)
        noise = (
            slowness
            * rng.lognormvariate(0, machine.noise)
            * (10 if rng.random() < machine.stall_chance else 1)
        )
        trials = {
            name: [(0.9, place < hits) for place in range(min(hits + 1, n))]
            for name, n, hits in zip(names, verified, accepted, strict=True)
            if n
        }
        controller.observe(
            Step(load, plan.k, verified, accepted, seconds * noise, names, looked_up, 0, trials)
        )
        if case.prefill_s and step % 20 == 0:
            controller.observe(Step(Load(1, 0, 200, 200), 0, (), (), case.prefill_s * slowness))
            taken_s, at_k_0_s = taken_s + case.prefill_s, at_k_0_s + case.prefill_s
    return at_k_0_s / taken_s


QUIET_CPU = replace(MACHINES["cpu"], noise=0.06, stall_chance=0.002, drift=0.003)
SEARCHING = replace(MACHINES["cpu"], draft_s=lambda *_: 0.0)
WAITING = replace(QUIET_CPU, draft_s=lambda k, _: 0.01 * (k > 0))
CASES = {
    "ngram on chat": Case(SEARCHING, chance=0.5, found=0.05, traits=SEARCH),
    "ngram in a batch": Case(SEARCHING, 8, chance=0.5, found=0.1, traits=SEARCH),
    "a draft model": Case(QUIET_CPU),
    "a head on a GPU": Case(MACHINES["gpu-stairs"], 8),
    "a block on a GPU": Case(MACHINES["gpu-block"], 4, traits=BLOCK),
    "lookups beside a useless drafter": Case(MACHINES["cpu"], chance=0.0, looked_up=0.3),
    "a pool that is often late": Case(WAITING, found=0.5, traits=REMOTE),
    "long prompts": Case(MACHINES["gpu-stairs"], prefill_s=0.4),
    "too much load": Case(MACHINES["cpu"], 48),
}


@pytest.mark.parametrize("name", CASES)
def test_the_gain_is_within_a_tenth_of_the_truth(name):
    for seed in range(2):
        controller = Controller(range(MAX_K + 1), seed, CASES[name].traits)
        truth = serve(CASES[name], controller, 1000, seed)
        assert controller.explain().gain == pytest.approx(truth, rel=0.1)


def test_on_a_noisy_machine_the_gain_is_unknown_rather_than_wrong():
    controller, errors = Controller(range(MAX_K + 1)), []
    for seed in range(12):
        truth = serve(Case(MACHINES["cpu"], 2), controller, 300, seed)
        if (gain := controller.explain().gain) is not None:
            errors.append(abs(gain / truth - 1))
    assert max(errors) < 0.1


def test_ngram_has_a_gain_at_a_pinned_k_since_most_of_its_steps_have_no_draft():
    controller = Controller(range(MAX_K + 1), traits=SEARCH)
    controller.pin(5)
    truth = serve(CASES["ngram on chat"], controller, 300)
    assert controller.explain().gain == pytest.approx(truth, rel=0.1)


def test_the_throughput_predicted_for_ngram_counts_only_the_drafts_that_it_finds():
    controller = Controller(range(MAX_K + 1), traits=SEARCH)
    truth = serve(CASES["ngram on chat"], controller, 1000)
    rates = controller.explain().tokens_per_s
    assert max(rates.values()) / rates[0] == pytest.approx(truth, rel=0.1)


def test_a_pinned_k_has_a_gain_only_for_a_while_after_k_0_has_been_timed():
    case, controller, veteran = CASES["a head on a GPU"], Controller(range(8)), Controller(range(8))
    serve(case, veteran, 300)
    controller.adopt(veteran.knowledge())
    controller.pin(3)
    serve(case, controller, 300)
    assert controller.explain().gain is None
    controller.pin(0)
    serve(case, controller, 50)
    assert controller.explain().gain == pytest.approx(1, abs=0.05)
    controller.pin(3)
    truth = serve(case, controller, 300, seed=1)
    assert controller.explain().gain == pytest.approx(truth, rel=0.1)
    serve(case, controller, 2500, seed=2)
    assert controller.explain().gain is None


def test_a_pinned_k_loses_its_gain_when_steps_suddenly_cost_more():
    case, controller = CASES["a head on a GPU"], Controller(range(8))
    serve(case, controller, 300, seed=1)
    controller.pin(3)
    serve(case, controller, 50, seed=2)
    assert controller.explain().gain is not None
    serve(replace(case, machine=replace(case.machine, draft_s=lambda k, _: 0.01 * k)), controller, 50)
    assert controller.explain().gain is None


def test_k_0_timed_at_another_load_does_not_tell_the_gain():
    controller = Controller(range(MAX_K + 1))
    controller.pin(0)
    serve(Case(MACHINES["gpu-stairs"]), controller, 50)
    controller.pin(5)
    serve(Case(MACHINES["gpu-stairs"], 64), controller, 300)
    assert controller.explain().gain is None
