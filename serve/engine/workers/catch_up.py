"""Fills a draft model's KV cache with the tokens of the steps that it skipped."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context

from serve.engine.instructions import Span
from serve.engine.workers.draft_loop import attention_inputs


@dataclass(frozen=True)
class DraftModel:
    config: VllmConfig
    model: torch.nn.Module
    attention_groups: Sequence[Any]
    block_size: int


def catch_up(
    drafter: DraftModel, spans: Sequence[Span], texts: Sequence[torch.Tensor], blocks: torch.Tensor
) -> None:
    """Run one forward pass. Each span has its request's tokens in `texts`, and a row of `blocks`."""
    ranges = [range(span.start, span.end) for span in spans]
    attention, positions, slots = attention_inputs(
        drafter.attention_groups, drafter.block_size, ranges, blocks
    )
    tokens = torch.cat([text[span.start : span.end] for span, text in zip(spans, texts, strict=True)])
    slots_by_layer = dict.fromkeys(attention, slots)
    with set_forward_context(attention, drafter.config, num_tokens=len(tokens), slot_mapping=slots_by_layer):
        drafter.model(input_ids=tokens.to(blocks.device), positions=positions, inputs_embeds=None)
