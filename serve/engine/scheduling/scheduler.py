"""The scheduler seam: asks the K controller for a plan every step, and tells it how the step went."""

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
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from autoscale.replicas import alone_per_token_s
from autoscale.speculation import Controller, Knowledge, Step
from autoscale.speculation.blocks import BlockController
from autoscale.speculation.search import SearchController
from configs.schema.fleet import K
from serve.engine.attention_limits import AttentionLimits
from serve.engine.capabilities import (
    can_cut,
    can_look_up,
    can_sleep,
    drafter_reach,
    drafts_block,
    keeps_cache,
)
from serve.engine.instructions import Bar, Instructions, Lookup, cuts_in, instruct
from serve.engine.scheduling.planner import Drafting, Planner, Scheduled
from serve.engine.scheduling.stats import Tally
from serve.engine.sources.backlog import Ledger, Write
from serve.protocol.reports import SpeculationState

UTILITY = "ask_specfleet_scheduler"


@dataclass(frozen=True)
class _InFlight:
    drafting: Drafting
    decoders: list[str]
    """The requests that decode in this step. One whose prefill ends in it is not among them."""
    looked_up: frozenset[str]


class SteeredScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        max_k, config = self.num_spec_tokens, self.vllm_config
        # vLLM prepares for the longest draft; `schedule` then asks for less.
        self.dynamic_sd_lookup = [max_k] * (self.max_num_running_reqs + 1)
        self._drafts_block, self._cuts = drafts_block(config), can_cut(config)
        self._controller = self._make_controller()
        self._reach = drafter_reach(config)
        self._tally = Tally(max_k)
        self._ledger = (
            Ledger(self.block_size, self._blocks_of) if can_sleep(config, self.kv_cache_config) else None
        )
        self._planner = Planner(
            self._controller, self._reach, self._ledger, self.max_num_scheduled_tokens, keeps_cache(config)
        )
        self._drafting_is_late = self.use_v2_model_runner and config.device_config.device_type != "cpu"
        self._looks_up = False
        self._in_flight: deque[_InFlight] = deque()
        self._step_began: float | None = None
        self._previous: Drafting | None = None

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        now = time.perf_counter()
        lookups = self._set_drafts()
        output = super().schedule(*args, **kwargs)
        if output.num_scheduled_tokens:
            self._step_began = self._step_began or now
            self._plan(
                output, [each for each in lookups if each.request in output.scheduled_spec_decode_tokens]
            )
        return output

    def update_from_output(self, scheduled: SchedulerOutput, result: ModelRunnerOutput) -> Any:
        if scheduled.num_scheduled_tokens:
            self._observe(scheduled, result)
        outputs = super().update_from_output(scheduled, result)
        if not self.running and not self._in_flight:
            self._step_began = None  # Time spent idle belongs to no step.
        return outputs

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._planner.forget(request.request_id)
        self._step_began = self._step_began if self.running or self._in_flight else None
        return super()._free_request(request, *args, **kwargs)

    def steer(self, k: K, lookup: bool) -> SpeculationState:
        """Pin K or free it, and say how things stand."""
        self._controller.pin(None if k == "adaptive" else k)
        self._looks_up = lookup and k == "adaptive" and can_look_up(self.vllm_config)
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
            lookup_tokens=self._tally.lookup_tokens,
            lookup_accepted_tokens=self._tally.lookup_accepted_tokens,
            steps_by_k=list(self._tally.steps_by_k),
            accepted_length=self._tally.accepted_length,
        )

    def alone_per_token_s(self) -> float:
        """For the replica policy. 0 while nothing runs."""
        contexts = [request.num_tokens for request in self.running]
        return alone_per_token_s(self._controller, sum(contexts) // len(contexts)) if contexts else 0.0

    def knowledge(self) -> Knowledge:
        return self._controller.knowledge()

    def adopt(self, knowledge: object) -> None:
        self._controller.adopt(msgspec.convert(knowledge, Knowledge))

    def _set_drafts(self) -> list[Lookup]:
        """Cut the drafter's tokens to the planned lengths, and give a repeat to those that have none."""
        lengths = self._planner.lengths
        for request in self.running:
            # A new list: under asynchronous scheduling, requests share one list of placeholders.
            request.spec_token_ids = request.spec_token_ids[: lengths.get(request.request_id, 0)]
        if isinstance(self._controller, SearchController):
            found = [bool(each.spec_token_ids) for each in self.running if lengths.get(each.request_id)]
            self._controller.observe_searches(len(found), sum(found))
        self._follow_repeats()
        return self._set_lookups()

    def _follow_repeats(self) -> None:
        # A grammar has checked the drafter's tokens, and would not see a lookup's.
        self._planner.follow(
            [
                (request.request_id, request.all_token_ids)
                for request in (self.running if self._looks_up else ())
                if not request.is_prefill_chunk
                and not request.use_structured_output
                and _may_speculate(request)
            ]
        )

    def _set_lookups(self) -> list[Lookup]:
        lookups = []
        for request_id, (repeat, longest) in self._planner.lookups().items():
            request = self.requests[request_id]
            if (length := min(longest, request.max_tokens - request.num_output_tokens - 1)) <= 0:
                continue
            if self.use_v2_model_runner:
                request.spec_token_ids = [-1] * length
            else:
                request.spec_token_ids = repeat.continuation(request.all_token_ids, length)
            lookups.append(Lookup(request_id, repeat.distance))
        return lookups

    def _plan(self, output: SchedulerOutput, lookups: list[Lookup]) -> None:
        admitted = {
            new.req_id for new in output.scheduled_new_reqs
        } | output.scheduled_cached_reqs.resumed_req_ids
        batch, decoders, prefill_tokens = [], [], 0
        for request_id, new_tokens in output.num_scheduled_tokens.items():
            request = self.requests[request_id]
            if new_tokens - len(output.scheduled_spec_decode_tokens.get(request_id, ())) == 1:
                decoders.append(request_id)
            else:
                prefill_tokens += new_tokens
            start = request.num_computed_tokens - new_tokens
            write = Write(request_id, min(start, request.num_tokens - 1), request.num_computed_tokens)
            if self._ledger and request_id in admitted:
                self._ledger.admit(write)
            sizes = request.num_prompt_tokens, request.num_output_tokens, request.max_tokens
            batch.append(
                Scheduled(write, start, not request.is_prefill_chunk, _may_speculate(request), *sizes)
            )

        drafting, instructions = self._plan_step(output, batch, prefill_tokens, lookups)
        self._in_flight.append(_InFlight(drafting, decoders, frozenset(each.request for each in lookups)))
        output.num_spec_tokens_to_schedule = drafting.k
        instruct(output, instructions)

    def _plan_step(
        self, output: SchedulerOutput, batch: list[Scheduled], prefill_tokens: int, lookups: list[Lookup]
    ) -> tuple[Drafting, Instructions]:
        bar = self._bar(output, lookups)  # It goes with the last plan, whose drafts this step verifies.
        drafting = self._planner.plan(batch, *self._queue(), prefill_tokens, self._looks_up)
        self._tally.steps_by_k[drafting.k] += drafting.load.decoding > 0
        return drafting, Instructions(drafting.runs, drafting.catch_up, lookups, bar=bar)

    def _queue(self) -> tuple[int, int]:
        """How many requests wait, and for how many more there is room."""
        running, waiting = self.get_request_counts()
        return waiting, self.max_num_running_reqs - running

    def _make_controller(self) -> Controller:
        if self.vllm_config.speculative_config.method == "ngram":
            return SearchController(range(self.num_spec_tokens + 1))
        return (BlockController if self._drafts_block else Controller)(range(self.num_spec_tokens + 1))

    def _bar(self, output: SchedulerOutput, lookups: list[Lookup]) -> Bar | None:
        """A lookup has no confidence, and a grammar's masks are made for the draft as it was scheduled."""
        controller = self._controller
        if not (self._cuts and isinstance(controller, BlockController) and controller.least_chance()):
            return None
        requests = frozenset(
            request
            for request, drafts in output.scheduled_spec_decode_tokens.items()
            if len(drafts) > 1 and not self.requests[request].use_structured_output
        ).difference(each.request for each in lookups)
        return Bar(controller.least_chance(), requests) if requests else None

    def _observe(self, scheduled: SchedulerOutput, result: ModelRunnerOutput) -> None:
        flight, now = self._in_flight.popleft(), time.perf_counter()
        seconds, self._step_began = now - (self._step_began or now), now
        # Drafting that follows a step's output is timed with the next step.
        timed, self._previous = (
            (self._drafting_is_late and self._previous) or flight.drafting,
            flight.drafting,
        )

        requests, verified, accepted = [], [], []
        if cuts := cuts_in(result):  # vLLM's own metrics then leave them out too.
            scheduled.num_invalid_spec_tokens = (scheduled.num_invalid_spec_tokens or {}) | cuts
        # vLLM also counts as invalid the drafts that it never saw because the worker looked them up.
        invalid = scheduled.num_invalid_spec_tokens or {}
        unverified = {request: n for request, n in invalid.items() if request not in flight.looked_up}
        for request_id in flight.decoders:
            row = result.req_id_to_index.get(request_id)
            if row is not None and result.sampled_token_ids[row] and request_id in self.requests:
                drafts = scheduled.scheduled_spec_decode_tokens.get(request_id, ())
                requests.append(request_id)
                verified.append(len(drafts) - unverified.get(request_id, 0))
                accepted.append(len(result.sampled_token_ids[row]) - 1)
        step = Step(
            flight.drafting.load,
            min(timed.k, 1) if self._drafts_block else timed.k,
            tuple(verified),
            tuple(accepted),
            seconds,
            tuple(requests),
            looked_up=flight.looked_up,
            caught_up_tokens=timed.read_tokens,
        )
        self._tally.record(step)
        self._controller.observe(self._scored(step, result))

    def _scored(self, step: Step, result: ModelRunnerOutput) -> Step:
        return step

    def _blocks_of(self, request_id: str) -> list[int]:
        return list(self.kv_cache_manager.get_block_ids(request_id)[0])


class AsyncSteeredScheduler(SteeredScheduler, AsyncScheduler):
    """Keeps a request with drafts in flight off the prefill path, where `attention_limits` says that it must.

    V2 puts the rows with drafts first. So each row gets the step's one length of draft or none, and a request
    that would be an odd row waits a step, after which the host knows its context. V1 does not order its rows
    by length, so its worker corrects the host instead.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._draft_length = 0
        self.set_attention_limits(AttentionLimits())

    def set_attention_limits(self, limits: AttentionLimits) -> None:
        self._equal_drafts = self._planner.equal_drafts = limits.equal_drafts and self.use_v2_model_runner
        self._longest_decode = limits.longest_decode
        self._cuts = can_cut(self.vllm_config) and not self._equal_drafts

    def _set_drafts(self) -> list[Lookup]:
        lookups = super()._set_drafts()
        if self._equal_drafts:
            step = self.current_step + 1  # vLLM has yet to count this one.
            due = (each for each in self.running if each.next_decode_eligible_step <= step)
            drafted = (each for each in due if not each.is_prefill_chunk and _may_speculate(each))
            self._draft_length = min((len(request.spec_token_ids) for request in drafted), default=0)
        return lookups

    def _reserve_prefill_lookahead(self, request: Request, computed: int, tokens: int) -> int:
        """vLLM's last word on a row's length, after its budgets and the context's end. 0 leaves it out."""
        tokens = int(super()._reserve_prefill_lookahead(request, computed, tokens))
        if not self._equal_drafts:
            return tokens
        if request.is_prefill_chunk or request.status != RequestStatus.RUNNING:
            # In a step without drafts, V2 puts a prefill as long as the longest decode before all decodes.
            leads = tokens == self.num_spec_tokens + 1 and not self._draft_length
            return 0 if leads and any(map(_has_drafts_in_flight, self.running)) else tokens
        whole = 1 + self._draft_length
        tokens = whole if tokens >= whole else min(tokens, 1)
        is_decode = tokens == whole <= self._longest_decode
        return tokens if is_decode or not _has_drafts_in_flight(request) else 0


def build_scheduler(*, vllm_config: VllmConfig, **arguments: Any) -> Any:
    """Stands in for a `scheduler_cls`, because vLLM decides only after parsing whether it is asynchronous."""
    from serve.engine.scheduling.schedulers import choose_scheduler  # They build on this module.

    return choose_scheduler(vllm_config=vllm_config, **arguments)


def _has_drafts_in_flight(request: Request) -> bool:
    return bool(request.num_output_placeholders > 1)


def _may_speculate(request: Request) -> bool:
    """Verifying a draft uses up random numbers, so a seeded request's text would change with K."""
    return bool(request.sampling_params.sampling_type != SamplingType.RANDOM_SEED)
