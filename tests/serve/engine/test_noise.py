"""The noise that a drafter shares with its target, against vLLM's own samplers."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler, apply_top_k_top_p

from serve.engine.draws import Draws
from serve.engine.sources.shared_noise import SharedNoise
from serve.engine.workers import noise
from serve.protocol.drafts import Draft, Noise

VOCABULARY = 16
CPU = torch.device("cpu")


def config(is_fp64=False):
    model = SimpleNamespace(use_fp64_gumbel=is_fp64, get_vocab_size=lambda: VOCABULARY)
    return SimpleNamespace(model_config=model)


@pytest.mark.parametrize("is_fp64", [False, True])
def test_a_generator_can_be_brought_to_any_token(is_fp64):
    """In float64 a CPU draws a row of exponential noise, as a GPU does."""
    sample, logits = TopKTopPSampler(use_fp64_gumbel=is_fp64), torch.zeros(1, VOCABULARY)
    own, draws = torch.Generator().manual_seed(-5), Draws(-5, config(is_fp64), CPU)
    text = [int(sample(logits, {0: own}, None, None)[0]) for _ in range(40)]
    for position in random.Random(0).choices(range(40), k=40):
        assert int(sample(logits, {0: draws.generator_after(position)}, None, None)[0]) == text[position]


@pytest.mark.parametrize("seed", range(30))
def test_a_drafter_with_the_targets_logits_draws_the_targets_token(seed):
    rng, logits = (
        random.Random(seed),
        torch.randn(8, VOCABULARY, generator=torch.Generator().manual_seed(seed)),
    )
    temperature, top_k, top_p = rng.uniform(0.2, 1.5), rng.choice((3, VOCABULARY)), rng.choice((0.6, 1.0))
    cut = apply_top_k_top_p(
        logits / temperature, torch.full((8,), top_k), None if top_k == 3 else torch.full((8,), top_p)
    )
    draws = Draws(seed, config(), CPU)
    sampled, _ = TopKTopPSampler()(cut, dict.fromkeys(range(8), draws.generator_after(3)), None, None)
    shared = Noise("splitmix64", seed, [], temperature, top_k, 1.0 if top_k == 3 else top_p, 0.0, True)
    best = logits.softmax(-1).topk(VOCABULARY)
    ranked = noise.ranked(
        noise.Ranked(best.indices.numpy(), best.values.numpy()), [shared] * 8, draws.cpu_seeds(3, 8)
    )
    assert ranked.tokens[:, 0].tolist() == sampled.tolist()
    assert ranked.confidences.sum(1) == pytest.approx(1, abs=1e-5)


def test_near_temperature_0_the_confidences_are_the_drafters_own():
    own = noise.Ranked(np.array([[7, 3, 9]]), np.array([[0.5, 0.3, 0.1]]))
    tokens, confidences = noise.ranked(own, [Noise("murmur3", -1, [], 0.1, math.inf, 2.0, 0.0, True)], [4])
    assert tokens.tolist() == [[7, 3, 9]]
    assert confidences == pytest.approx(own.confidences, abs=0.08)


def test_the_noise_is_shared_only_while_it_helps():
    shared, right, wrong = (
        SharedNoise(None, "murmur3"),
        (Draft("a", [1], [0.5], 2), 1),
        (Draft("a", [1], [0.5], 2), 2),
    )
    shared.observe([right] * 3 + [wrong] * 2)
    assert shared.is_shared
    shared.observe([wrong] * 3)
    assert not shared.is_shared
    shared.observe([right] * 5)  # These drafts are greedy ones.
    assert not shared.is_shared
    shared.observe([wrong] * 8)
    assert shared.is_shared
