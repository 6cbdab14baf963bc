"""Fixes for the V1 sampler on CPUs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.v1.sample import rejection_sampler

from serve.engine.patches.install import patch

_apply_sampling_constraints = rejection_sampler.apply_sampling_constraints


def patch_rejection_sampler() -> None:
    patch(rejection_sampler, "expand_batch_to_tokens", expand_batch_to_tokens)
    patch(rejection_sampler, "apply_sampling_constraints", apply_sampling_constraints)


def expand_batch_to_tokens(
    values: torch.Tensor, ends: torch.Tensor, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> torch.Tensor:
    """Repeat each request's value for each of its drafts.

    vLLM's CPU kernel writes into a copy, so temperatures, `top_k` and `top_p` stay uninitialised, and one
    sampled request can garble its whole batch (vllm#55005).
    """
    counts = torch.diff(ends, prepend=ends.new_zeros(1))
    return torch.where(values == replace_from, replace_to, values).repeat_interleave(
        counts, output_size=num_tokens
    )


def apply_sampling_constraints(logits: torch.Tensor, *args: Any) -> torch.Tensor:
    """On a step without drafts, `top_k` takes the maximum of no rows, which kills the engine."""
    return _apply_sampling_constraints(logits, *args) if len(logits) else logits


@contextmanager
def unfinished_prefills_unseeded(runner: Any) -> Iterator[None]:
    """vLLM samples after every chunk of a prefill and rewinds the generator, which a CPU's cannot do."""
    generators = runner.input_batch.generators
    hidden = {row: generators.pop(row) for row in list(generators) if runner.discard_request_mask.np[row]}
    try:
        yield
    finally:
        generators.update(hidden)
