"""Binds the scheduler's instructions to each of vLLM's two model runners."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank

from autoscale.speculation.marginal import MarginalCosts
from serve.engine.capabilities import can_cut
from serve.engine.instructions import Instructions, instructions_in, report_cuts, report_states
from serve.engine.workers import draft_loop
from serve.engine.workers.catch_up import Drafter, catch_up
from serve.engine.workers.confidence import Confidence, shortened
from serve.engine.workers.hidden_states import tapped
from serve.protocol.drafts import Draft, Job


class RunnerAdapter:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._instructions: Instructions | None = None
        self._scheduled: dict[str, int] = {}
        self._states: dict[str, bytes] = {}
        self._is_first_rank = get_tensor_model_parallel_rank() == 0

    def begin_step(self, step: Any) -> Any:
        """The step that the runner is to execute."""
        self._instructions, self._scheduled = instructions_in(step), step.num_scheduled_tokens
        return step

    def before_sampling(self) -> None:
        taps = self._instructions and self._instructions.state_rows
        # Every rank has the same states, and only the first one's output is read.
        self._states = tapped(self._runner, self._scheduled, taps) if taps and self._is_first_rank else {}

    def end_step(self, output: Any) -> None:
        if self._states:
            report_states(getattr(output, "model_runner_output", output), self._states)


class V1Adapter(RunnerAdapter):
    """Looked-up drafts need no help here: a synchronous scheduler sends V1 the tokens themselves."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        # The runner asserts its drafter's class, so it is the runner's method that gives way.
        self._stock_propose, runner.propose_draft_token_ids = runner.propose_draft_token_ids, self._propose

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
            drafter = Drafter(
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


class V2Adapter(RunnerAdapter):
    """Tokens and drafts stay on the device, so that the host can run ahead."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self._stock_propose, runner.speculator.propose = runner.speculator.propose, self._propose
        confident = can_cut(runner.vllm_config) and Confidence.is_in(runner.speculator)
        self._confidence = Confidence(runner.speculator) if confident else None
        self._cuts: dict[str, int] = {}

    @torch.inference_mode()
    def begin_step(self, step: Any) -> Any:
        super().begin_step(step)
        instructions = self._instructions
        if instructions and instructions.after_output and step.scheduled_spec_decode_tokens:
            self._take_drafts(step.scheduled_spec_decode_tokens)
        if instructions and instructions.lookups:
            states = self._runner.req_states
            pairs = [
                (states.req_id_to_index[request], distance) for request, distance in instructions.lookups
            ]
            rows, distances = torch.tensor(pairs).to(states.device, non_blocking=True).split(1, dim=1)
            ahead = torch.arange(states.num_speculative_steps, device=states.device) % distances
            sources = states.total_len.gpu[rows] - distances + ahead
            states.draft_tokens[rows[:, 0]] = states.all_token_ids.gpu[rows, sources].long()
        threshold = instructions and instructions.threshold
        self._cuts = self._confidence.cuts(step, threshold) if self._confidence and threshold else {}
        return shortened(step, self._cuts) if self._cuts else step

    def end_step(self, output: Any) -> None:
        super().end_step(output)
        if self._cuts:
            report_cuts(output.model_runner_output, self._cuts)

    def _take_drafts(self, drafts: dict[str, list[int]]) -> None:
        """V2 reads only the lengths of the scheduler's drafts, and their tokens from the device."""
        states = self._runner.req_states
        rows = torch.tensor([states.req_id_to_index[request] for request in drafts])
        tokens = [draft + [0] * (states.num_speculative_steps - len(draft)) for draft in drafts.values()]
        states.draft_tokens[rows.to(states.device)] = torch.tensor(tokens).to(states.draft_tokens)

    def _propose(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        speculator, instructions = self._runner.speculator, self._instructions
        if instructions is None:
            return self._stock_propose(batch, *args, **kwargs)
        if instructions.after_output:
            return self._runner.req_states.draft_tokens[batch.idx_mapping]
        if spans := instructions.catch_up:
            rows = [batch.req_ids.index(span.request) for span in spans]
            texts = [self._runner.req_states.all_token_ids.gpu[batch.idx_mapping_np[row]] for row in rows]
            tables = speculator.block_tables
            drafter = Drafter(
                speculator.vllm_config, speculator.model, speculator.attn_groups[0], tables.block_sizes[0]
            )
            catch_up(drafter, spans, texts, tables.input_block_tables[0][rows])
        config, k = speculator.speculative_config, kwargs["num_speculative_tokens"]
        if instructions.drafter_runs:
            if config.uses_draft_model():
                # It would make every pass that it was configured for, whatever K is. A head heeds K.
                with _replaced(speculator, "num_speculative_steps", max(k, 1)):
                    self._stock_propose(batch, *args, **kwargs)
            elif config.parallel_drafting and not k:
                # Only store the context. A graph would draft the block too, and `is_profile` avoids graphs.
                with _replaced(speculator, "_generate_draft", lambda *_, **__: None):
                    self._stock_propose(batch, *args, **kwargs, is_profile=True)
            else:
                drafts = self._stock_propose(batch, *args, **kwargs)
                if self._confidence:
                    self._confidence.note(batch.req_ids)
                return drafts
        return speculator.draft_tokens[: batch.num_reqs]  # The runner blanks those beyond K.


def wait_for_true_contexts(runner: Any) -> None:
    """Have asynchronous V1 read each row's context back from the device. See `attention_limits`."""
    prepare_inputs = runner._prepare_inputs

    def prepare_and_wait(*args: Any, **kwargs: Any) -> Any:
        prepared, rows = prepare_inputs(*args, **kwargs), runner.input_batch.num_reqs
        runner.optimistic_seq_lens_cpu[:rows].copy_(runner.seq_lens[:rows])
        return prepared

    runner._prepare_inputs = prepare_and_wait


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    stock = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock)
