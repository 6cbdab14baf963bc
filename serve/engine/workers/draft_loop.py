"""Runs one of vLLM's drafters one forward pass at a time, on rows that we choose."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata

from autoscale.speculation.marginal import MarginalCosts
from serve.engine.workers import noise
from serve.protocol.drafts import Draft, Guess, Job, Row


def attention_inputs(
    groups: Sequence[Any], block_size: int, ranges: Sequence[range], blocks: torch.Tensor
) -> tuple[dict[str, object], torch.Tensor, torch.Tensor]:
    """The attention metadata by layer, the positions and the slot mapping. `blocks` is the block table."""
    device = blocks.device
    starts = torch.tensor([0, *accumulate(map(len, ranges))], dtype=torch.int32)
    ends = torch.tensor([positions.stop for positions in ranges], dtype=torch.int32)
    rows = torch.repeat_interleave(starts.diff()).to(device)
    positions = torch.cat([torch.arange(each.start, each.stop) for each in ranges]).to(device)
    slots = blocks[rows, positions // block_size].long() * block_size + positions % block_size
    batch = CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=ends.to(device),
        seq_lens_cpu_upper_bound=ends,
        num_reqs=len(ranges),
        num_actual_tokens=len(positions),
        max_query_len=max(map(len, ranges)),
        max_seq_len=max(each.stop for each in ranges),
        block_table_tensor=blocks,
        slot_mapping=slots,
        positions=positions,
        is_prefilling=torch.tensor([len(each) > 1 for each in ranges]),
    )
    attention: dict[str, object] = {}
    for group in groups:
        attention |= dict.fromkeys(group.layer_names, group.build_metadata_for_drafting(batch, 0))
    return attention, positions, slots


def run_pass(
    proposer: Any, rows: Sequence[Row], blocks: torch.Tensor, block_size: int, candidates: int = 1
) -> list[Guess]:
    """`proposer` is V1's. Its own buffers are used, because its GPU graphs were captured on them."""
    ranges = [range(row.start, row.start + len(row.tokens)) for row in rows]
    attention, positions, slots = attention_inputs(proposer.draft_attn_groups, block_size, ranges, blocks)
    count = len(positions)
    graphs, padded, _ = proposer._determine_batch_execution_and_padding(count)
    proposer.input_ids[:count] = torch.tensor([token for row in rows for token in row.tokens])
    proposer._get_positions(count)[...] = positions
    inputs = {"input_ids": proposer.input_ids[:padded], "positions": proposer._get_positions(padded)}
    if proposer.pass_hidden_states_to_model:
        proposer.hidden_states[:count] = torch.cat([_states_for(proposer, row) for row in rows])
        inputs["hidden_states"] = proposer.hidden_states[:padded]
    with set_forward_context(
        attention,
        proposer.vllm_config,
        num_tokens=padded,
        cudagraph_runtime_mode=graphs,
        slot_mapping=proposer._get_slot_mapping(padded, slots),
    ):
        output = proposer.model(**inputs, inputs_embeds=None)

    last = [end - 1 for end in accumulate(map(len, ranges))]
    hidden, carried = output if isinstance(output, tuple) else (output, None)
    chances = proposer.model.compute_logits(hidden[last]).softmax(-1, dtype=torch.float32).nan_to_num_()
    states = [b""] * len(rows) if carried is None else list(map(to_bytes, carried[last].cpu()))
    return _guesses(chances, rows, candidates, states)


def _guesses(chances: torch.Tensor, rows: Sequence[Row], count: int, states: Sequence[bytes]) -> list[Guess]:
    """Each row's best `count` tokens: by the target's noise where it is shared, and otherwise by chance."""
    noises = {n: row.noise for n, row in enumerate(rows) if row.noise and row.drafted < len(row.noise.keys)}
    wanted = min(max(count, noise.CANDIDATES), chances.shape[1]) if noises else count
    best = chances.topk(wanted) if wanted > 1 else chances.max(-1, keepdim=True)
    tokens, confidences = best.indices.cpu().numpy(), best.values.cpu().numpy()
    rivals: list[int | None] = [None] * len(rows)
    if noises:
        keys = [each.keys[rows[n].drafted] for n, each in noises.items()]
        noisy = noise.ranked(
            noise.Ranked(tokens[[*noises]], confidences[[*noises]]), [*noises.values()], keys
        )
        for (n, each), its_tokens, its_confidences in zip(noises.items(), *noisy, strict=True):
            rivals[n] = int(tokens[n, 0] if each.is_shared else its_tokens[0])
            if each.is_shared:
                tokens[n], confidences[n] = its_tokens, its_confidences
    return list(map(Guess, tokens[:, :count].tolist(), confidences[:, :count].tolist(), states, rivals))


def draft(
    proposer: Any, jobs: Sequence[Job], blocks: torch.Tensor, block_size: int, costs: MarginalCosts
) -> list[Draft]:
    """Unlike vLLM's own loop, it reads no token twice, and drops a request once its draft stops paying."""
    drafted: list[list[Guess]] = [[] for _ in jobs]
    survivals = [job.survival for job in jobs]
    rows = {place: Row(job.start, job.tokens, noise=job.noise) for place, job in enumerate(jobs)}
    while rows:
        guesses = run_pass(proposer, list(rows.values()), blocks[list(rows)], block_size)
        unfinished = []
        for (place, row), guess in zip(rows.items(), guesses, strict=True):
            if jobs[place].length:
                drafted[place].append(guess)
                survivals[place] *= costs.chance(guess.confidences[0])
            if len(drafted[place]) < jobs[place].length:
                start = row.start + len(row.tokens)
                unfinished.append((place, Row(start, guess.tokens, noise=row.noise, drafted=row.drafted + 1)))
        chosen = costs.worth_a_pass([survivals[place] for place, _ in unfinished])
        rows = dict(unfinished[index] for index in chosen)
    return [Draft.of(job.request, guesses) for job, guesses in zip(jobs, drafted, strict=True)]


def to_bytes(states: torch.Tensor) -> bytes:
    return bytes(states.contiguous().view(torch.uint8).cpu().numpy().data)


def _states_for(proposer: Any, row: Row) -> torch.Tensor:
    states = torch.frombuffer(bytearray(row.states), dtype=proposer.dtype).view(len(row.tokens), -1)
    states = states.to(proposer.device)
    return states if row.own_states else proposer.model.combine_hidden_states(states)
