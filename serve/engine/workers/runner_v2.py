"""The adapter of vLLM's V2 model runner."""

from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import torch
from vllm.model_executor.models.interfaces import LocalArgmaxMixin
from vllm.utils.torch_utils import async_tensor_h2d

from autoscale.speculation import Graphs
from serve.engine.capabilities import verifies_by_sampling
from serve.engine.instructions import Lookup
from serve.engine.patches.install import patch, patched
from serve.engine.workers.catch_up import DraftModel, catch_up
from serve.engine.workers.graphs import capture_every_k, v2_graphs
from serve.engine.workers.runner import RunnerAdapter
from serve.engine.workers.sampler_v2 import TokenIdLogprobs, use_targets_samples


class V2Adapter(RunnerAdapter):
    """Tokens and drafts stay on the device, so that the host can run ahead."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self._stock_propose = patch(runner.speculator, "propose", self._propose)
        self._blocks = capture_every_k(runner)
        if verifies_by_sampling(runner.vllm_config):
            use_targets_samples()
        if runner.rejection_sampler:  # Only the last stage of a pipeline samples.
            TokenIdLogprobs(runner.rejection_sampler)
        self._verified: Mapping[str, list[int]] = {}
        self._stock_adapters = patch(runner.lora_state, "make_lora_inputs", self._adapters_by_row)
        if _can_reduce_locally(runner.speculator):
            patch(runner.speculator, "use_local_argmax_reduction", True)

    def graphs(self) -> Graphs:
        return v2_graphs(self._runner.cudagraph_manager)

    @torch.inference_mode()
    def begin_step(self, step: Any) -> None:
        super().begin_step(step)
        instructions, self._verified = self._instructions, step.scheduled_spec_decode_tokens
        if instructions and instructions.host_drafts:
            self._take_drafts({request: self._verified[request] for request in instructions.host_drafts})
        if instructions and instructions.lookups:
            copy_lookups(self._runner.req_states, instructions.lookups)

    def _adapters_by_row(self, requests: list[str], *args: Any) -> tuple[Any, ...]:
        """vLLM lists one LoRA adapter for each request's logits, and each draft token adds a row of them."""
        by_request, *others = self._stock_adapters(requests, *args)
        rows = (1 + len(self._verified.get(request, ())) for request in requests)
        return tuple(chain.from_iterable(map(repeat, by_request, rows))), *others

    def _take_drafts(self, drafts: dict[str, list[int]]) -> None:
        """V2 reads only the lengths of the scheduler's drafts, and their tokens from the device."""
        states = self._runner.req_states
        rows = async_tensor_h2d([states.req_id_to_index[request] for request in drafts], states.device)
        tokens = [draft + [0] * (states.num_speculative_steps - len(draft)) for draft in drafts.values()]
        states.draft_tokens[rows] = async_tensor_h2d(tokens, states.device, states.draft_tokens.dtype)

    def _propose(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        speculator, instructions = self._runner.speculator, self._instructions
        if instructions is None:
            return self._stock_propose(batch, *args, **kwargs)
        if self._timer:
            self._timer.mark_sampled()
        if instructions.after_output:
            return self._runner.req_states.draft_tokens[batch.idx_mapping]
        if spans := instructions.catch_up:
            rows = [batch.req_ids.index(span.request) for span in spans]
            texts = [self._runner.req_states.all_token_ids.gpu[batch.idx_mapping_np[row]] for row in rows]
            tables = speculator.block_tables
            drafter = DraftModel(
                speculator.vllm_config, speculator.model, speculator.attn_groups[0], tables.block_sizes[0]
            )
            catch_up(drafter, spans, texts, tables.input_block_tables[0][rows])
        config, k = speculator.speculative_config, kwargs["num_speculative_tokens"]
        if instructions.drafter_runs:
            if config.uses_draft_model():
                # It would make every pass that it was configured for, whatever K is. A head follows K.
                with patched(speculator, "num_speculative_steps", max(k, 1)):
                    self._stock_propose(batch, *args, **kwargs)
            elif config.parallel_drafting and not k:
                # Only store the context. A graph would draft the block too, and `is_profile` avoids graphs.
                with patched(speculator, "_generate_draft", lambda *_, **__: None):
                    self._stock_propose(batch, *args, **kwargs, is_profile=True)
            elif self._blocks:
                with self._blocks.drafting(k):
                    self._stock_propose(batch, *args, **kwargs)
            else:
                return self._stock_propose(batch, *args, **kwargs)
        return speculator.draft_tokens[: batch.num_reqs]  # The runner blanks those beyond K.


def copy_lookups(states: Any, lookups: Sequence[Lookup]) -> None:
    """Cut each draft out of its expected tokens, behind those that the step in flight has generated."""
    longest, k = max(len(each.tokens) for each in lookups), states.num_speculative_steps
    table = [
        [states.req_id_to_index[request], start, has_draft, *tokens, *repeat(0, longest + k - len(tokens))]
        for request, start, tokens, has_draft in lookups
    ]
    sent = async_tensor_h2d(table, states.device, torch.int64)
    rows, starts, has_draft, expected = sent[:, 0], sent[:, 1:2], sent[:, 2], sent[:, 3:]
    places, texts = torch.arange(longest + k, device=states.device), states.all_token_ids.gpu
    generated = (states.total_len.gpu[rows, None] - starts).clamp(0, longest)
    actual = texts[rows[:, None], (starts + places).clamp(max=texts.shape[1] - 1)]
    has_left = ((actual != expected) & (places < generated)).any(dim=1)
    copies = expected.gather(1, generated + places[:k])
    states.draft_tokens[rows] = torch.where(
        (has_left & (has_draft > 0))[:, None], states.draft_tokens[rows], copies
    )


def _can_reduce_locally(speculator: Any) -> bool:
    """Whether the ranks can exchange their best draft tokens, and need not gather all logits in each pass."""
    config = speculator.vllm_config
    return (
        config.parallel_config.tensor_parallel_size > 1
        and config.speculative_config.draft_sample_method == "greedy"
        and not config.speculative_config.enable_adaptive_verification  # It may read the logits.
        and isinstance(getattr(speculator, "model", None), LocalArgmaxMixin)
    )
