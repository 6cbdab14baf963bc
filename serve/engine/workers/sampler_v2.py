"""Verifies drafts on V2 so that the text is the one which the target samples without them.

V2's random noise depends only on the seed, the position and the token. So each position is sampled as it
would be at K=0, and a draft is accepted while it matches. A greedy draft is accepted as often as by vLLM's
ratio test.
"""

from functools import partial
from typing import Any

import torch
from vllm.triton_utils import tl
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from serve.engine.patches.install import patch, patched


def use_targets_samples() -> None:
    """Probabilistic drafts then draw the target's own noise, which would bias vLLM's ratio test."""
    patch(rejection_sampler, "rejection_sample", verify_by_sampling)
    patch(gumbel, "_DRAFT_NOISE_SALT", tl.constexpr(0))


def verify_by_sampling(
    logits: torch.Tensor,
    _draft_logits: None,
    inputs: torch.Tensor,
    row_starts: torch.Tensor,
    positions: torch.Tensor,
    _requests: torch.Tensor,
    request_of_row: torch.Tensor,
    _place_of_row: torch.Tensor,
    temperatures: torch.Tensor,
    seeds: torch.Tensor,
    max_k: int,
    *_: object,
    use_fp64: bool,
    **__: object,
) -> tuple[torch.Tensor, torch.Tensor]:
    """In place of vLLM's `rejection_sample`: each request's tokens, and how many of them count.

    A request has a row for its last token and one for each draft token, and `inputs` are those tokens.
    """
    sampled = gumbel.gumbel_sample(
        logits,
        request_of_row,
        temperatures,
        seeds,
        positions,
        apply_temperature=False,
        is_drafting=False,
        use_fp64=use_fp64,
    )
    rows = row_starts[:-1, None] + torch.arange(max_k + 1, device=logits.device)
    is_own = rows < row_starts[1:, None]
    rows = rows.clamp(max=len(sampled) - 1)
    tokens = sampled[rows]
    matches = is_own[:, 1:] & (inputs[rows[:, 1:]] == tokens[:, :-1])
    return tokens, 1 + matches.cumprod(dim=1).sum(dim=1, dtype=torch.int32)


class TokenIdLogprobs:
    """Adds `logprob_token_ids` to vLLM's verifier, which would give the top logprobs in their place."""

    def __init__(self, verifier: Any) -> None:
        self._sampler = verifier.sampler
        self._widest = 0
        self._request_of_row: torch.Tensor | None = None
        self._stock_chunks = patch(verifier, "_verify_in_chunks", self._verify_in_chunks)
        self._stock_verify = patch(verifier, "_verify", self._verify)
        self._stock_logprobs = patch(verifier, "_get_logprobs_tensors", self._logprobs)
        dimensions = self._sampler.get_logprobs_dims
        patch(self._sampler, "get_logprobs_dims", lambda requests, **_: dimensions(requests))

    def _verify_in_chunks(self, logits: torch.Tensor, batch: Any, *args: Any) -> Any:
        self._widest = self._sampler.logprob_token_ids_state.max_num_token_ids(batch.idx_mapping_np)
        return self._stock_chunks(logits, batch, *args)

    def _verify(self, *args: Any) -> Any:
        *_, self._request_of_row, _, _, _ = args
        return self._stock_verify(*args)

    def _logprobs(self, *args: Any) -> Any:
        if not self._widest:
            return self._stock_logprobs(*args)
        with_token_ids = partial(
            rejection_sampler.compute_topk_scores,
            logprob_token_ids_state=self._sampler.logprob_token_ids_state,
            expanded_idx_mapping=self._request_of_row,
            max_per_req_token_ids=self._widest,
        )
        *others, top_logprobs = args
        with patched(rejection_sampler, "compute_topk_scores", with_token_ids):
            return self._stock_logprobs(*others, max(top_logprobs, 0))
