"""Ranks a drafter's candidates by the Gumbel noise with which the target will sample.

The target takes the token whose logit, over the temperature, plus its noise is the greatest. A drafter that
adds the same noise to its own logits picks that token more often than by its logits alone.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve.protocol.drafts import Noise

CANDIDATES = 16
_TINY = 1e-30

Array = NDArray[Any]


class Ranked(NamedTuple):
    tokens: Array
    confidences: Array


def ranked(candidates: Ranked, noises: Sequence[Noise], keys: Sequence[int]) -> Ranked:
    """Each row has a noise and a key. The confidences tend to the drafter's own as the temperature falls."""
    tokens, chances = candidates
    options = [(noise.temperature, noise.top_k, noise.top_p, noise.min_p) for noise in noises]
    temperature, top_k, top_p, min_p = np.array(options).T[..., None]
    logits = np.log(chances.astype(float).clip(_TINY))
    logits -= logits[:, :1]
    weights = np.exp(logits / temperature)
    before = (weights.cumsum(1) - weights) / weights.sum(1, keepdims=True)
    is_cut = (np.arange(tokens.shape[1]) >= top_k) | (before >= top_p) | (weights < min_p)
    scores = np.where(is_cut, -np.inf, logits + temperature * gumbel(tokens, noises, keys))
    shares = np.exp(scores - scores.max(1, keepdims=True))
    confidences = shares * (chances.sum(1) / shares.sum(1))[:, None]
    order = np.argsort(-scores, axis=1)
    return Ranked(np.take_along_axis(tokens, order, 1), np.take_along_axis(confidences, order, 1))


def gumbel(tokens: Array, noises: Sequence[Noise], keys: Sequence[int]) -> Array:
    """A pool's targets may differ in their kind of noise."""
    seeds = np.array([noise.seed for noise in noises], np.int64).view(np.uint64)[:, None]
    is_murmur = np.array([noise.kind == "murmur3" for noise in noises])[:, None]
    key = np.array(keys, np.uint64)[:, None]
    uniform = np.where(is_murmur, _v2_uniform(seeds, key, tokens), _v1_cpu_uniform(key, tokens))
    noise: Array = -np.log(-np.log(uniform))
    return noise


def _v2_uniform(seeds: Array, positions: Array, tokens: Array) -> Array:
    """From the 32-bit MurmurHash3 of four words."""
    state: Array = np.zeros(1, np.uint32)
    for word in (seeds, seeds >> 32, positions, tokens):
        mixed = _rotated(word.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = _rotated(state ^ mixed, 13) * 5 + 0xE6546B64
    state ^= 16
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor
    return 1 - (state + 0.5) / 2**32


def _rotated(words: Array, bits: int) -> Array:
    return words << bits | words >> 32 - bits


def _v1_cpu_uniform(draws: Array, tokens: Array) -> Array:
    """A token's number is its place in a SplitMix64 stream, which the draw seeds."""
    bits = _splitmix64(_splitmix64(draws) + (tokens.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15)
    return ((bits >> 12) + 0.5) / 2**52


def _splitmix64(state: Array) -> Array:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ state >> shift) * factor
    return state
