"""Each step's drafts: asks the K controller for a plan, has the sources carry it out, and reports back.

The scheduler calls the first four methods in order. A drafter that vLLM runs within the step is planned for
in `after_scheduling`, and one that runs after it in `after_step`. The next step verifies the drafts.
"""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from autoscale.lookup.memory import Memory, Snapshot
from autoscale.replicas import alone_per_token_s
from autoscale.speculation import Controller, Knowledge, Load, Step
from autoscale.speculation.profile import Profile
from configs.schema.fleet import K
from serve.engine.instructions import Instructions, Span, instruct, seconds_in
from serve.engine.scheduling.stats import DraftStats
from serve.engine.sources.base import (
    PLACEHOLDER,
    Drafts,
    Scheduled,
    SourceContext,
    Steering,
    may_replace_draft,
    may_speculate,
)
from serve.engine.sources.choice import sources_for
from serve.engine.sources.lookup import LookupSource
from serve.engine.tenants import is_batch
from serve.protocol.reports import SpeculationState


@dataclass(frozen=True)
class _InFlight:
    batch: list[Scheduled]
    load: Load
    drafts: Drafts
    """Those made within the step."""
    replaced: frozenset[str]
    """The requests whose drafts in this step are not the drafter's."""


class Planner:
    def __init__(self, context: SourceContext) -> None:
        self._scheduler, self._allowed = context.scheduler, context.allowed
        self._sources = sources_for(context)
        self.drafter = self._sources[0]
        choices = range(self._scheduler.num_spec_tokens + 1)
        self.controller = Controller(choices, traits=self.drafter.traits, graphs=self._allowed.graphs)
        self.profile: Profile | None = None
        """At start-up, it plans the steps in the controller's place."""
        self._stats = DraftStats(self._scheduler.num_spec_tokens)
        self._lengths: dict[str, int] = {}  # How many of the drafter's tokens each request verifies next.
        self._replaced: dict[str, list[int]] = {}  # The drafts that are not the drafter's.
        self._in_flight: deque[_InFlight] = deque()
        self._last: _InFlight | None = None
        self._untimed: Drafts | None = None  # Drafting that followed a step's output counts with the next.
        self._scheduling_began = 0.0
        self._step_began: float | None = None
        self._follows_a_step = False  # Otherwise the device's clock includes the time that it was idle.

    def before_scheduling(self) -> None:
        """Give each running request the draft that it is to verify."""
        self._scheduling_began = time.perf_counter()
        for request in self._scheduler.running:
            # A new list: under asynchronous scheduling, requests share one list of placeholders.
            request.spec_token_ids = request.spec_token_ids[: self._lengths.get(request.request_id, 0)]
        for source in self._sources:
            source.before_scheduling()
        self._replaced = {}
        for source in self._sources:
            for name, tokens in source.replacements().items():
                if tokens and may_replace_draft(request := self._scheduler.requests[name], self._allowed):
                    request.spec_token_ids = self._replaced[name] = tokens[: self._allowed.longest_lookup]

    def after_scheduling(self, scheduled: SchedulerOutput) -> None:
        """vLLM has chosen the batch. Tell the workers what to do in its step."""
        self._step_began = self._step_began or self._scheduling_began
        batch = self._batch(scheduled)
        load = self._load(batch, sum(each.prefill_tokens for each in batch))
        for source in self._sources:
            source.after_scheduling(batch)
        drafts = Drafts() if self.drafter.drafts_after_step else self._draft(batch, load)

        replaced = frozenset(self._replaced.keys() & scheduled.scheduled_spec_decode_tokens.keys())
        instruct(scheduled, self._instructions(scheduled, batch, replaced))
        scheduled.num_spec_tokens_to_schedule = max(drafts.lengths.values(), default=0)
        self._in_flight.append(_InFlight(batch, load, drafts, replaced))

    def observe(self, scheduled: SchedulerOutput, result: ModelRunnerOutput) -> None:
        """Tell the controller what the step accepted, and how long it took."""
        flight, now = self._in_flight.popleft(), time.perf_counter()
        seconds, self._step_began = now - (self._step_began or now), now
        if self._follows_a_step:
            seconds = seconds_in(result) or seconds
        self._follows_a_step = True
        timed, self._last = self._untimed or flight.drafts, flight
        self._untimed = flight.drafts if self._allowed.drafts_after_output else None

        # vLLM also counts as invalid the drafts that replaced the drafter's, since it never saw them.
        invalid = scheduled.num_invalid_spec_tokens or {}
        unverified = {request: n for request, n in invalid.items() if request not in flight.replaced}
        requests, verified, accepted = [], [], []
        for request in (each.id for each in flight.batch if not each.prefill_tokens):
            row = result.req_id_to_index.get(request)
            if row is not None and result.sampled_token_ids[row] and request in self._scheduler.requests:
                draft = scheduled.scheduled_spec_decode_tokens.get(request, ())
                requests.append(request)
                verified.append(len(draft) - unverified.get(request, 0))
                accepted.append(len(result.sampled_token_ids[row]) - 1)
        if launched := result.cudagraph_stats:
            self._stats.record_launch(launched.runtime_mode, bool(flight.load.prefill_tokens))
            cut = scheduled.total_num_scheduled_tokens - launched.num_unpadded_tokens
            verified = _after_cuts(verified, accepted, cut)
        step = Step(
            flight.load,
            timed.passes,
            tuple(verified),
            tuple(accepted),
            seconds,
            tuple(requests),
            looked_up=flight.replaced,
            caught_up_tokens=timed.read_tokens,
        )
        for source in self._sources:
            step = source.observe(step, result)
        self._stats.record(step)
        (self.profile or self.controller).observe(step)

    def after_step(self) -> None:
        """By now it is known what was accepted, what has ended and what is repeating."""
        assert self._last
        running = {request.request_id: request for request in self._scheduler.running}
        batch = [
            # `generated` leaves out the step's own first token, as it did when the step was scheduled.
            each._replace(generated=max(running[each.id].num_output_tokens - 1, 0))
            for each in self._last.batch
            if each.id in running
        ]
        self._untimed = self._draft(batch, self._load(batch, self._last.load.prefill_tokens))

    def stop_clock_if_idle(self) -> None:
        """Time spent idle belongs to no step."""
        if not self._scheduler.running and not self._in_flight:
            self._step_began, self._follows_a_step = None, False

    def admit(self, request: Request) -> None:
        if request.lora_request:
            self.controller.assign(request.request_id, request.lora_request.lora_name)
        for source in self._sources:
            source.admit(request)

    def forget(self, request: str) -> None:
        self._lengths.pop(request, None)
        self.controller.forget(request)
        for source in self._sources:
            source.forget(request)
        self.stop_clock_if_idle()

    def steer(self, k: K, lookup: bool, memory: bool = False) -> SpeculationState:
        """Pin K or free it, and say how things stand."""
        self.controller.pin(None if k == "adaptive" else k)
        state = self._stats.state(k, self.controller.explain())
        for source in self._sources:
            state = source.steer(state, Steering(k, lookup, memory))
        return state

    def alone_per_token_s(self) -> float:
        """For the replica policy. 0 while nothing runs."""
        contexts = [request.num_tokens for request in self._scheduler.running]
        return alone_per_token_s(self.controller, sum(contexts) // len(contexts)) if contexts else 0.0

    def adopt(self, knowledge: object) -> None:
        self.controller.adopt(msgspec.convert(knowledge, Knowledge))

    def remembered(self) -> object:
        """The memory's contents, for a new replica."""
        return next((memory.snapshot() for memory in self._memories()), None)

    def remember(self, snapshot: object) -> None:
        for memory in self._memories():
            memory.adopt(msgspec.convert(snapshot, Snapshot))

    def reload_drafter(self, folder: str) -> str | None:
        """Returns what went wrong, if anything. No request stops, and the target is not touched."""
        problems = self.drafter.executor.collective_rpc("reload_drafter", args=(folder,))
        self.drafter.reread()
        self._step_began, self._follows_a_step = None, False
        return next(filter(None, problems), None)

    def calibrate(self, steps: object) -> None:
        self.controller.calibrate(msgspec.convert(steps, list[Step]))

    def _memories(self) -> list[Memory]:
        return [each.memory for each in self._sources if isinstance(each, LookupSource) and each.memory]

    def _draft(self, batch: Sequence[Scheduled], load: Load) -> Drafts:
        """The K decision."""
        for source in self._sources:
            load = source.offer(batch, load)
        plan = (self.profile or self.controller).plan(load)
        drafts = Drafts(dict(zip(load.requests or (), plan.lengths, strict=True)))
        for source in self._sources:
            source.claim(batch, plan, drafts)
        for source in self._sources:
            source.draft(batch, plan, drafts)
        self._lengths |= {each.id: drafts.lengths.get(each.id, 0) for each in batch}
        if load.decoding and drafts.k is not None:
            self._stats.steps_by_k[drafts.k] += 1
        return drafts

    def _instructions(
        self, scheduled: SchedulerOutput, batch: Sequence[Scheduled], replaced: frozenset[str]
    ) -> Instructions:
        given = Instructions(
            host_drafts=[name for name in replaced if self._replaced[name][0] != PLACEHOLDER]
        )
        for source in self._sources:
            given = source.instruct(scheduled, batch, given)
        return given

    def _batch(self, scheduled: SchedulerOutput) -> list[Scheduled]:
        new = {each.req_id for each in scheduled.scheduled_new_reqs}
        new |= scheduled.scheduled_cached_reqs.resumed_req_ids
        batch = []
        for name, tokens in scheduled.num_scheduled_tokens.items():
            request = self._scheduler.requests[name]
            decodes = tokens - len(scheduled.scheduled_spec_decode_tokens.get(name, ())) == 1
            start = request.num_computed_tokens - tokens
            span = Span(name, min(start, request.num_tokens - 1), request.num_computed_tokens)
            prefill_tokens, generated = 0 if decodes else tokens, request.num_output_tokens
            batch.append(Scheduled(name, request, span, start, prefill_tokens, name in new, generated))
        return batch

    def _load(self, batch: Sequence[Scheduled], prefill_tokens: int) -> Load:
        running, waiting = self._scheduler.get_request_counts()
        decoding = [each for each in batch if not each.request.is_prefill_chunk]
        prefilling, room = len(batch) - len(decoding), self._scheduler.max_num_running_reqs - running
        return Load(
            decoding=len(decoding),
            waiting=waiting,
            context_tokens=sum(each.span.end for each in batch),
            prefill_tokens=prefill_tokens,
            requests=self._to_draft_for(decoding),
            # A prefill is cut short when the step is full, so that is why the others wait.
            joining=prefilling + min(waiting, room) if prefilling else 0,
            equal_drafts=self._allowed.equal_drafts,
        )

    def _to_draft_for(self, decoding: Sequence[Scheduled]) -> tuple[str, ...]:
        """Batch keys get drafts only while no other decodes, unless unequal drafts would miss a graph."""
        allowed = self._allowed
        if not (allowed.graphs or allowed.equal_drafts):
            decoding = [each for each in decoding if not is_batch(each.request)] or decoding
        return tuple(each.id for each in decoding if may_speculate(each.request, allowed))


def _after_cuts(scheduled: list[int], accepted: list[int], cut: int) -> list[int]:
    """vLLM's adaptive verification reports only how many tokens it cut. Take them from the longest."""
    verified, limit = scheduled, max(scheduled, default=0)
    while limit and sum(scheduled) - sum(verified) < cut:
        limit -= 1
        verified = [min(length, max(hits, limit)) for length, hits in zip(scheduled, accepted, strict=True)]
    return verified
