"""Binds the scheduler's instructions to each of vLLM's two model runners."""

from typing import Any

import torch

from serve.engine.catch_up import Drafter, catch_up
from serve.engine.instructions import Instructions


class RunnerAdapter:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._instructions: Instructions | None = None

    def begin_step(self, instructions: Instructions | None) -> None:
        self._instructions = instructions


class V1Adapter(RunnerAdapter):
    """Looked-up drafts need no help here: a synchronous scheduler sends V1 the tokens themselves."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        # The runner asserts its drafter's class, so it is the runner's method that gives way.
        self._stock_propose, runner.propose_draft_token_ids = runner.propose_draft_token_ids, self._propose
        self._stock_take, runner.take_draft_token_ids = runner.take_draft_token_ids, self._take
        self._postponed: tuple[Any, ...] = ()

    def _propose(self, *args: Any) -> Any:
        if self._instructions and self._instructions.after_output:
            self._postponed = args
            return [[] for _ in self._runner.input_batch.req_ids]
        return self._draft(*args)

    @torch.inference_mode()
    def _take(self) -> Any:
        """The engine asks for drafts once the step's tokens are on their way to the clients."""
        runner, args, self._postponed = self._runner, self._postponed, ()
        if args:
            step = args[0]
            if all(_has_ended(runner.requests[request]) for request in runner.input_batch.req_ids):
                step.num_spec_tokens_to_schedule = 0  # The one pass that is left keeps the cache whole.
            runner._draft_token_ids = self._draft(*args)
            runner._copy_draft_token_ids_to_cpu(step)
        return self._stock_take()

    def _draft(self, *args: Any) -> Any:
        runner, instructions = self._runner, self._instructions
        batch = runner.input_batch
        if instructions and (spans := instructions.catch_up):
            rows = [batch.req_id_to_index[span.request] for span in spans]
            proposer = runner.drafter
            drafter = Drafter(
                proposer.vllm_config, proposer.model, proposer.draft_attn_groups, proposer.block_size
            )
            blocks = batch.block_table[0].get_device_tensor(batch.num_reqs)[rows]
            catch_up(drafter, spans, [batch.token_ids_cpu_tensor[row] for row in rows], blocks)
        if instructions and not instructions.drafter_runs and not runner.use_async_scheduling:
            return [[] for _ in batch.req_ids]
        return self._stock_propose(*args)


def _has_ended(request: Any) -> bool:
    output, params = request.output_token_ids, request.sampling_params
    return bool(output) and (len(output) >= params.max_tokens or output[-1] == params.eos_token_id)


class V2Adapter(RunnerAdapter):
    """Tokens and drafts stay on the device, so that the host can run ahead."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self._stock_propose, runner.speculator.propose = runner.speculator.propose, self._propose

    @torch.inference_mode()
    def begin_step(self, instructions: Instructions | None) -> None:
        super().begin_step(instructions)
        if instructions and instructions.lookups:
            states = self._runner.req_states
            pairs = [
                (states.req_id_to_index[request], distance) for request, distance in instructions.lookups
            ]
            rows, distances = torch.tensor(pairs).to(states.device, non_blocking=True).split(1, dim=1)
            ahead = torch.arange(states.num_speculative_steps, device=states.device) % distances
            sources = states.total_len.gpu[rows] - distances + ahead
            states.draft_tokens[rows[:, 0]] = states.all_token_ids.gpu[rows, sources].long()

    def _propose(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        speculator, instructions = self._runner.speculator, self._instructions
        if instructions is None:
            return self._stock_propose(batch, *args, **kwargs)
        if spans := instructions.catch_up:
            rows = [batch.req_ids.index(span.request) for span in spans]
            texts = [self._runner.req_states.all_token_ids.gpu[batch.idx_mapping_np[row]] for row in rows]
            tables = speculator.block_tables
            drafter = Drafter(
                speculator.vllm_config, speculator.model, speculator.attn_groups[0], tables.block_sizes[0]
            )
            catch_up(drafter, spans, texts, tables.input_block_tables[0][rows])
        if instructions.drafter_runs:
            if not speculator.speculative_config.uses_draft_model():
                return self._stock_propose(batch, *args, **kwargs)
            # A draft model would make every pass that it was configured for, whatever K is.
            configured = speculator.num_speculative_steps
            speculator.num_speculative_steps = max(kwargs["num_speculative_tokens"], 1)
            try:
                self._stock_propose(batch, *args, **kwargs)
            finally:
                speculator.num_speculative_steps = configured
        return speculator.draft_tokens[: batch.num_reqs]  # The runner blanks those beyond K.
