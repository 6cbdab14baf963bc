"""The adapter of vLLM's V2 model runner."""

from collections.abc import Sequence
from typing import Any

import torch

from serve.engine.capabilities import can_cut
from serve.engine.instructions import Lookup, report_cuts
from serve.engine.patches.install import patch, patched
from serve.engine.workers.catch_up import DraftModel, catch_up
from serve.engine.workers.confidence import ConfidenceCutter, has_confidence_head, shortened
from serve.engine.workers.runner import RunnerAdapter


class V2Adapter(RunnerAdapter):
    """Tokens and drafts stay on the device, so that the host can run ahead."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self._stock_propose = patch(runner.speculator, "propose", self._propose)
        cuts_drafts = can_cut(runner.vllm_config) and has_confidence_head(runner.speculator)
        self._confidence = ConfidenceCutter(runner.speculator) if cuts_drafts else None
        self._cuts: dict[str, int] = {}

    @torch.inference_mode()
    def begin_step(self, step: Any) -> Any:
        super().begin_step(step)
        instructions = self._instructions
        if instructions and instructions.host_drafts:
            drafts = step.scheduled_spec_decode_tokens
            self._take_drafts({request: drafts[request] for request in instructions.host_drafts})
        if instructions and instructions.lookups:
            self._copy_lookups(instructions.lookups)
        threshold = instructions and instructions.threshold
        self._cuts = self._confidence.cuts(step, threshold) if self._confidence and threshold else {}
        return shortened(step, self._cuts) if self._cuts else step

    def end_step(self, output: Any) -> None:
        super().end_step(output)
        if self._cuts:
            report_cuts(output.model_runner_output, self._cuts)

    def _copy_lookups(self, lookups: Sequence[Lookup]) -> None:
        """Copy each draft from the request's own text. A draft longer than its distance repeats itself."""
        states = self._runner.req_states
        pairs = [(states.req_id_to_index[request], distance) for request, distance in lookups]
        rows, distances = torch.tensor(pairs).to(states.device, non_blocking=True).split(1, dim=1)
        ahead = torch.arange(states.num_speculative_steps, device=states.device) % distances
        sources = states.total_len.gpu[rows] - distances + ahead
        states.draft_tokens[rows[:, 0]] = states.all_token_ids.gpu[rows, sources].long()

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
            else:
                drafts = self._stock_propose(batch, *args, **kwargs)
                if self._confidence:
                    self._confidence.copy_chances(batch.req_ids)
                return drafts
        return speculator.draft_tokens[: batch.num_reqs]  # The runner blanks those beyond K.
