"""The adapter of vLLM's V1 model runner."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from vllm.v1.worker.gpu_input_batch import InputBatch

from autoscale.speculation import Graphs
from autoscale.speculation.marginal import MarginalCosts
from serve.engine.patches.install import patch
from serve.engine.resuming import generated_tokens
from serve.engine.workers import draft_loop
from serve.engine.workers.catch_up import DraftModel, catch_up
from serve.engine.workers.graphs import v1_graphs
from serve.engine.workers.runner import RunnerAdapter
from serve.protocol.drafts import Draft, Job

_add_to_batch = InputBatch.add_request


class V1Adapter(RunnerAdapter):
    """Looked-up drafts need no help here: a synchronous scheduler sends V1 the tokens themselves."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        # The runner asserts its drafter's class, so we replace the runner's method and not the drafter.
        self._stock_propose = patch(runner, "propose_draft_token_ids", self._propose)
        if runner.speculative_config.draft_sample_method != "greedy" and hasattr(runner, "drafter"):
            # With noise of their own, they would match the target's samples less often than greedy drafts.
            patch(runner.drafter, "_enable_probabilistic_draft_probs", False, must_exist=False)

    def after_cache_init(self) -> None:
        # With asynchronous scheduling, only this keeps the count of a request's tokens true for its seed.
        patch(self._runner.input_batch, "logitsprocs_need_output_token_ids", True)
        if self._runner.scheduler_config.async_scheduling and self.attention_limits().equal_drafts:
            self._stock_prepare = patch(self._runner, "_prepare_inputs", self._prepare_with_true_contexts)

    def graphs(self) -> Graphs:
        return v1_graphs(self._runner.cudagraph_dispatcher)

    def end_step(self, output: Any) -> None:
        if self._timer and self._instructions:  # V1 hands over a step's tokens only after it has drafted.
            self._timer.mark_sampled()
        super().end_step(output)

    @torch.inference_mode()
    def draft(self, jobs: Sequence[Job], costs: MarginalCosts) -> list[Draft]:
        batch = self._runner.input_batch
        rows = [batch.req_id_to_index[job.request] for job in jobs]
        table = batch.block_table[0]
        blocks = table.get_device_tensor(batch.num_reqs)[rows]
        return draft_loop.draft(self._runner.drafter, jobs, blocks, table.block_size, costs)

    def _propose(self, step: Any, *args: Any) -> Any:
        runner, instructions = self._runner, self._instructions
        batch = runner.input_batch
        if instructions and (spans := instructions.catch_up):
            rows = [batch.req_id_to_index[span.request] for span in spans]
            proposer = runner.drafter
            drafter = DraftModel(
                proposer.vllm_config, proposer.model, proposer.draft_attn_groups, proposer.block_size
            )
            blocks = batch.block_table[0].get_device_tensor(batch.num_reqs)[rows]
            catch_up(drafter, spans, [batch.token_ids_cpu_tensor[row] for row in rows], blocks)
        if instructions and not instructions.drafter_runs and not runner.use_async_scheduling:
            return [[] for _ in batch.req_ids]
        if runner.speculative_config.parallel_drafting and step.num_spec_tokens_to_schedule:
            # P-EAGLE's slots are laid out for the whole block. The scheduler cuts it to K.
            step = copy(step)
            step.num_spec_tokens_to_schedule = runner.num_spec_tokens
        return self._stock_propose(step, *args)

    def _prepare_with_true_contexts(self, *args: Any, **kwargs: Any) -> Any:
        """Read each row's context length back from the device. See `attention_limits`."""
        runner = self._runner
        prepared, rows = self._stock_prepare(*args, **kwargs), runner.input_batch.num_reqs
        runner.optimistic_seq_lens_cpu[:rows].copy_(runner.seq_lens[:rows])
        return prepared


def patch_input_batch() -> None:
    """Let V1 resume a request. It is sent only a new request's prompt, where V2 is sent all its tokens."""

    def add_request(batch: InputBatch, request: Any) -> Any:
        if not request.output_token_ids:
            request.output_token_ids.extend(generated_tokens(request))
        index = _add_to_batch(batch, request)
        batch.generators.clear()  # `V1Sampler` has its own. vLLM would rewind these, which a CPU's cannot do.
        return index

    patch(InputBatch, "add_request", add_request)
