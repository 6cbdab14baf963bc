"""The scheduler seam: asks the K controller for a plan every step, and tells it how the step went."""

import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingType
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from autoscale.speculation import Controller, Knowledge, Load, Step
from configs.fleet import K
from serve.engine.instructions import Instructions, instruct
from serve.engine.tally import Tally
from serve.reports import SpeculationState

UTILITY = "ask_specfleet_scheduler"


@dataclass(frozen=True)
class _InFlight:
    load: Load
    passes: int
    decoders: list[str]
    """The requests that decode in this step. One whose prefill ends in it is not among them."""


class SteeredScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        max_k = self.num_spec_tokens
        # vLLM prepares for the longest draft; `schedule` then asks for less.
        self.dynamic_sd_lookup = [max_k] * (self.max_num_running_reqs + 1)
        self._controller = Controller(choices=range(max_k + 1))
        self._tally = Tally(max_k)
        self._drafter_reach = _drafter_reach(self.vllm_config)
        self._lengths: dict[str, int] = {}
        self._in_flight: deque[_InFlight] = deque()
        self._step_began: float | None = None
        self._previous_passes = 0

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        for request in self.running:
            # A new list: under asynchronous scheduling, requests share one list of placeholders.
            request.spec_token_ids = request.spec_token_ids[: self._lengths.get(request.request_id, 0)]
        now = time.perf_counter()
        output = super().schedule(*args, **kwargs)
        if output.num_scheduled_tokens:
            self._step_began = self._step_began or now
            self._plan(output)
        return output

    def update_from_output(self, scheduled: SchedulerOutput, result: ModelRunnerOutput) -> Any:
        if scheduled.num_scheduled_tokens:
            self._observe(scheduled, result)
        outputs = super().update_from_output(scheduled, result)
        if not self.running and not self._in_flight:
            self._step_began = None  # Time spent idle belongs to no step.
        return outputs

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._lengths.pop(request.request_id, None)
        self._controller.forget(request.request_id)
        self._step_began = self._step_began if self.running or self._in_flight else None
        return super()._free_request(request, *args, **kwargs)

    def steer(self, k: K) -> SpeculationState:
        """Pin K or free it, and say how things stand."""
        self._controller.pin(None if k == "adaptive" else k)
        explanation = self._controller.explain()
        return SpeculationState(
            k=explanation.best_k if k == "adaptive" else k,
            mode=k,
            reason=explanation.reason,
            tokens_per_s=explanation.tokens_per_s,
            acceptance=list(explanation.acceptance),
            estimated_gain=explanation.gain,
            drafter_useless=explanation.drafter_useless,
            drafted_tokens=self._tally.drafted_tokens,
            accepted_tokens=self._tally.accepted_tokens,
            steps_by_k=list(self._tally.steps_by_k),
            accepted_length=self._tally.accepted_length,
        )

    def knowledge(self) -> Knowledge:
        return self._controller.knowledge()

    def adopt(self, knowledge: object) -> None:
        self._controller.adopt(msgspec.convert(knowledge, Knowledge))

    def _plan(self, output: SchedulerOutput) -> None:
        batch = [self.requests[request_id] for request_id in output.num_scheduled_tokens]
        decoders, prefill_tokens = [], 0
        for request in batch:
            request_id = request.request_id
            new_tokens = output.num_scheduled_tokens[request_id]
            if new_tokens - len(output.scheduled_spec_decode_tokens.get(request_id, ())) == 1:
                decoders.append(request_id)
            else:
                prefill_tokens += new_tokens
        contexts = [request.num_computed_tokens for request in batch]
        within_reach = max(contexts) < self._drafter_reach
        decoding = [request for request in batch if not request.is_prefill_chunk]
        draftable = tuple(
            request.request_id for request in decoding if within_reach and _may_speculate(request)
        )
        load = Load(len(decoding), self.get_request_counts()[1], sum(contexts), prefill_tokens, draftable)

        plan = self._controller.plan(load)
        self._lengths.update(dict.fromkeys(output.num_scheduled_tokens, 0))
        self._lengths.update(zip(draftable, plan.lengths, strict=True))
        self._tally.steps_by_k[plan.k] += bool(decoding)
        self._in_flight.append(_InFlight(load, plan.k, decoders))
        output.num_spec_tokens_to_schedule = plan.k
        instruct(output, Instructions(drafter_runs=within_reach))

    def _observe(self, scheduled: SchedulerOutput, result: ModelRunnerOutput) -> None:
        step, now = self._in_flight.popleft(), time.perf_counter()
        seconds, self._step_began = now - (self._step_began or now), now
        # On a GPU, V2 hands its tokens over before it drafts, so the passes are timed with the next step.
        late = self.use_v2_model_runner and self.vllm_config.device_config.device_type != "cpu"
        passes, self._previous_passes = self._previous_passes if late else step.passes, step.passes

        requests, verified, accepted = [], [], []
        ungrammatical = scheduled.num_invalid_spec_tokens or {}
        for request_id in step.decoders:
            row = result.req_id_to_index.get(request_id)
            if row is not None and result.sampled_token_ids[row] and request_id in self.requests:
                drafts = scheduled.scheduled_spec_decode_tokens.get(request_id, ())
                requests.append(request_id)
                verified.append(len(drafts) - ungrammatical.get(request_id, 0))
                accepted.append(len(result.sampled_token_ids[row]) - 1)
        self._tally.record(verified, accepted)
        self._controller.observe(
            Step(step.load, passes, tuple(verified), tuple(accepted), seconds, tuple(requests))
        )


class AsyncSteeredScheduler(SteeredScheduler, AsyncScheduler):
    pass


def build_scheduler(*, vllm_config: VllmConfig, **arguments: Any) -> SteeredScheduler:
    """Stands in for a `scheduler_cls`, because vLLM decides only after parsing whether it is asynchronous."""
    setattr(EngineCore, UTILITY, _ask_scheduler)
    kind = AsyncSteeredScheduler if vllm_config.scheduler_config.async_scheduling else SteeredScheduler
    return kind(vllm_config=vllm_config, **arguments)


def _ask_scheduler(core: EngineCore, method: str, arguments: list[object]) -> object:
    """A utility call reaches methods of the engine core only. It runs between steps, so it needs no lock."""
    return msgspec.to_builtins(getattr(core.scheduler, method)(*arguments))


def _may_speculate(request: Request) -> bool:
    """Verifying a draft uses up random numbers, so a seeded request's text would change with K."""
    return bool(request.sampling_params.sampling_type != SamplingType.RANDOM_SEED)


def _drafter_reach(config: VllmConfig) -> float:
    """The context length from which the drafter cannot run, for any request in the batch.

    There, V1 drafts token 0 for the whole batch, and V2 reads past the end of a shorter drafter's positions.
    """
    drafter, target_length = config.speculative_config.draft_model_config, config.model_config.max_model_len
    length = drafter.max_model_len if drafter else target_length
    if config.use_v2_model_runner and length >= target_length:
        return math.inf
    return float(length - config.num_speculative_tokens)
