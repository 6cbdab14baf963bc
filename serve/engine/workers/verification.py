"""Verifies drafts on V2 so that the text is the one which the target samples without them.

V2's random noise depends only on the seed, the position and the token. So each position is sampled as it
would be at K=0, and a draft is accepted while it matches. A greedy draft is accepted as often as by vLLM's
ratio test.
"""

import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample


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
    sampled = gumbel_sample(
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
