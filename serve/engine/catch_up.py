"""Has a draft model read the tokens it slept through. It knows no model runner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata

from serve.engine.instructions import Span


@dataclass(frozen=True)
class Drafter:
    config: VllmConfig
    model: torch.nn.Module
    attention_groups: Sequence[Any]
    block_size: int


def catch_up(
    drafter: Drafter, spans: Sequence[Span], texts: Sequence[torch.Tensor], blocks: torch.Tensor
) -> None:
    """One pass that only fills the drafter's KV cache. Each span has a text and a row of `blocks`."""
    device = blocks.device
    lengths = torch.tensor([span.end - span.start for span in spans])
    ends = torch.tensor([span.end for span in spans], dtype=torch.int32)
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    tokens = torch.cat([text[span.start : span.end] for span, text in zip(spans, texts, strict=True)])
    positions = torch.cat([torch.arange(span.start, span.end) for span in spans]).to(device)
    rows = torch.repeat_interleave(lengths).to(device)
    slots = (
        blocks[rows, positions // drafter.block_size].long() * drafter.block_size
        + positions % drafter.block_size
    )
    batch = CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=ends.to(device),
        seq_lens_cpu_upper_bound=ends,
        num_reqs=len(spans),
        num_actual_tokens=len(tokens),
        max_query_len=int(lengths.max()),
        max_seq_len=int(ends.max()),
        block_table_tensor=blocks,
        slot_mapping=slots,
        positions=positions,
        is_prefilling=torch.ones(len(spans), dtype=torch.bool),
    )
    attention: dict[str, object] = {}
    for group in drafter.attention_groups:
        attention |= dict.fromkeys(group.layer_names, group.build_metadata_for_drafting(batch, 0))
    slots_by_layer = dict.fromkeys(attention, slots)
    with set_forward_context(attention, drafter.config, num_tokens=len(tokens), slot_mapping=slots_by_layer):
        drafter.model(input_ids=tokens.to(device), positions=positions, inputs_embeds=None)
