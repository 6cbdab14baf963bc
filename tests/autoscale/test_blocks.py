"""The controller for block drafters, on made-up step costs."""

import random

import pytest

from autoscale.speculation import Controller, Load, Step
from tests.autoscale.simulated import BLOCK

STREAMS, MAX_K = 8, 7
LOAD = Load(decoding=STREAMS, waiting=0, context_tokens=1000, prefill_tokens=0)


def taught(token_s):
    """A controller that has seen every K, with drafts that were cut and drafts that were not."""
    controller, rng = Controller(range(MAX_K + 1), traits=BLOCK), random.Random(0)
    for step in range(900):
        controller.plan(LOAD)
        k = rng.randint(0, MAX_K)
        verified = (k, *(rng.randint(min(k, 1), k) if step % 2 else k for _ in range(STREAMS - 1)))
        accepted = tuple(
            next((n for n in range(length) if rng.random() > 0.8), length) for length in verified
        )
        seconds = 0.01 + 0.002 * (k > 0) + token_s * (STREAMS + sum(verified))
        controller.observe(Step(LOAD, min(k, 1), verified, accepted, seconds))
    return controller


def test_where_verifying_is_free_the_whole_block_is_verified():
    controller = taught(token_s=0)
    controller.plan(LOAD)
    explanation = controller.explain()
    assert explanation.best_k == MAX_K
    rates = explanation.tokens_per_s
    assert rates[MAX_K] / rates[0] == pytest.approx(sum(0.8**n for n in range(MAX_K + 1)) / 1.2, rel=0.15)
