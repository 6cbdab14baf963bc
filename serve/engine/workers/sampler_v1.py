"""Verifies drafts on V1 so that the text is the one which the target samples without them.

Each position of each draft goes through vLLM's plain sampler as if it were a request of its own, with the
random draw that it would get at K=0. A draft is accepted while it matches.
"""

from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import LogprobsTensors, SamplerOutput
from vllm.v1.sample.logits_processor import BUILTIN_LOGITS_PROCESSORS, BatchUpdate, LogitsProcessors
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

from serve.engine.draws import Draws
from serve.engine.patches.install import patch

_REJECTED = -1
_TENSORS = ("temperature", "top_p", "top_k", "allowed_token_ids_mask")
_PENALTY_TENSORS = ("prompt_token_ids", "frequency_penalties", "presence_penalties", "repetition_penalties")


class _Row(NamedTuple):
    request: int
    """Its index in the batch."""
    position: int
    """How many of the request's draft tokens come before the token that it samples."""


class V1Sampler:
    """Takes the place of the runner's `_sample`, also without speculation, for its seeds and logprobs."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._draws: dict[str, Draws] = {}
        patch(runner, "_sample", self._sample)
        self._stock_gather = patch(runner.sampler, "gather_specific_token_logprobs", self._gather_logprobs)

    def _sample(self, logits: torch.Tensor, drafts: SpecDecodeMetadata | None) -> SamplerOutput:
        runner, batch = self._runner, self._runner.input_batch
        batch.update_async_output_token_ids()
        if drafts is None:
            return runner.sampler(logits, replace(batch.sampling_metadata, generators=self._generators()))

        # Each request's first row keeps its index, by which vLLM holds the state of a thinking budget.
        lengths, width = drafts.num_draft_tokens, drafts.max_spec_len + 1
        rows = [_Row(i, at) for at in range(width) for i, length in enumerate(lengths) if at <= length]
        requests, positions = async_tensor_h2d(rows, logits.device, torch.long).unbind(1)
        starts = drafts.cu_num_sampled_tokens - drafts.cu_num_sampled_tokens.diff(prepend=positions[:1])
        output = runner.sampler(logits[starts[requests] + positions], self._metadata(rows, requests))
        if width == 1:
            return output

        row_at = requests.new_zeros(len(lengths), width)
        row_at[requests, positions] = torch.arange(len(rows), device=logits.device)
        tokens = self._accept(output.sampled_token_ids[row_at, 0], drafts, requests, positions)
        logprobs = output.logprobs_tensors
        return SamplerOutput(
            tokens, logprobs and LogprobsTensors(*(t[row_at.flatten()] for t in logprobs[:3]))
        )

    def _accept(
        self,
        sampled: torch.Tensor,
        drafts: SpecDecodeMetadata,
        requests: torch.Tensor,
        positions: torch.Tensor,
    ) -> torch.Tensor:
        """Each request's sampled tokens, up to the first that its draft did not predict."""
        drafted = torch.full_like(sampled[:, 1:], _REJECTED)
        requests, positions = requests[len(sampled) :], positions[len(sampled) :] - 1
        starts = drafts.cu_num_draft_tokens - drafts.cu_num_draft_tokens.diff(prepend=positions[:1])
        drafted[requests, positions] = drafts.draft_token_ids[starts[requests] + positions].to(drafted.dtype)
        if (rates := self._runner.rejection_sampler.synthetic_conditional_rates) is not None:
            is_lucky = torch.rand_like(drafted, dtype=rates.dtype) < rates[: drafted.shape[1]]
            sampled[:, :-1] = drafted.where(is_lucky & (drafted != _REJECTED), sampled[:, :-1])
            drafted.masked_fill_(~is_lucky, _REJECTED)
        sampled[:, 1:].masked_fill_((drafted == sampled[:, :-1]).cumprod(dim=1) == 0, _REJECTED)
        return sampled

    def _metadata(self, rows: Sequence[_Row], requests: torch.Tensor) -> SamplingMetadata:
        """The batch's sampling options, with a request's repeated for each of its rows."""
        given = self._runner.input_batch.sampling_metadata
        names = _TENSORS + (() if given.no_penalties else _PENALTY_TENSORS)
        if budgets := given.thinking_budget_state_holder:
            patch(budgets, "in_spec_mode", False)  # A request with a budget gets no drafts.

        def by_row(by_request: dict[int, Any] | None) -> dict[int, Any]:
            values = by_request or {}
            return {n: values[row.request] for n, row in enumerate(rows) if row.request in values}

        return replace(
            given,
            **{name: tensor[requests] for name in names if (tensor := getattr(given, name)) is not None},
            generators=by_row(self._generators()),
            bad_words_token_ids=by_row(given.bad_words_token_ids),
            logprob_token_ids=by_row(given.logprob_token_ids),
            output_token_ids=self._outputs(rows),
            spec_token_ids=None,
            logitsprocs=self._logits_processors(rows),
        )

    def _generators(self) -> dict[int, torch.Generator]:
        """By index in the batch. A request's rows draw from one generator, in their order."""
        runner, generators = self._runner, {}
        self._draws = {name: draws for name, draws in self._draws.items() if name in runner.requests}
        for index, name in enumerate(runner.input_batch.req_ids):
            request = runner.requests[name]
            if request.generator is not None:
                if name not in self._draws:
                    self._draws[name] = Draws(request.sampling_params.seed, runner.vllm_config, runner.device)
                generators[index] = self._draws[name].generator_after(len(request.output_token_ids))
        return generators

    def _outputs(self, rows: Sequence[_Row]) -> list[list[int]]:
        """The tokens that the request has generated before each row, if an option reads them."""
        runner, batch = self._runner, self._runner.input_batch
        outputs: list[list[int]] = batch.req_output_token_ids
        if batch.no_penalties and not batch.bad_words_token_ids:
            return outputs
        if runner.use_async_scheduling and runner._draft_token_req_ids is not None:
            batch.update_async_spec_token_ids(runner._get_draft_token_ids_cpu()[0])
        return [outputs[i] + batch.spec_token_ids[i][:at] if at else outputs[i] for i, at in rows]

    def _logits_processors(self, rows: Sequence[_Row]) -> LogitsProcessors:
        """vLLM's own for `min_p`, `logit_bias` and `min_tokens`, made for these rows."""
        runner = self._runner
        requests = [runner.requests[name] for name in runner.input_batch.req_ids]
        added = []
        for n, row in enumerate(rows):
            params, generated = requests[row.request].sampling_params, requests[row.request].output_token_ids
            if params.min_p or params.logit_bias or params.min_tokens > len(generated):
                added.append(
                    (n, params, None, range(len(generated) + row.position))
                )  # Only its length counts.
        if not added:
            return LogitsProcessors()
        sized = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=len(rows)))
        processors = [
            kind(sized, runner.device, runner.sampler.pin_memory) for kind in BUILTIN_LOGITS_PROCESSORS
        ]
        for processor in processors:
            processor.update_state(BatchUpdate(len(rows), removed=(), added=added, moved=()))
        return LogitsProcessors(processors)

    def _gather_logprobs(
        self, logprobs: torch.Tensor, token_ids: dict[int, list[int]], sampled: torch.Tensor
    ) -> LogprobsTensors:
        """vLLM gives no top logprobs to any request in a batch of which one has `logprob_token_ids`."""
        count = max(self._runner.input_batch.max_num_logprobs or 0, *map(len, token_ids.values()))
        gathered = self._runner.sampler.gather_logprobs(logprobs, count, sampled)
        rows = async_tensor_h2d(list(token_ids), logprobs.device)
        own = self._stock_gather(logprobs[rows], dict(enumerate(token_ids.values())), sampled[rows])
        for whole, part in zip(gathered[:2], own[:2], strict=True):
            whole[rows, : part.shape[1]] = part
        return gathered
