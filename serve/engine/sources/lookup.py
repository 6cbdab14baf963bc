"""Prompt lookup: a request whose text repeats earlier text gets the earlier continuation as its draft."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from autoscale.speculation import Load, Plan, Step
from autoscale.speculation.marginal import MarginalCosts
from autoscale.speculation.repeats import Repeat, Repeats
from serve.engine.instructions import Instructions, Lookup
from serve.engine.sources.base import (
    PLACEHOLDER,
    Drafts,
    DraftSource,
    Scheduled,
    SourceContext,
    may_replace_draft,
    room_for_drafts,
)
from serve.protocol.reports import SpeculationState


class LookupSource(DraftSource):
    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._is_on = self._has_new_text = self._keeps_equal = False
        self._repeats = Repeats()
        self._repeating: dict[str, Repeat] = {}
        self._offered: Sequence[str] = ()
        self._length_by_match: Sequence[int] = ()
        self._preferred: set[str] = set()  # The requests for which the plan wanted nothing of the drafter.
        self._replaced: list[str] = []

    def replacements(self) -> Mapping[str, list[int]]:
        """Where drafts must be equal, the drafter has drafted for all, and a repeat takes over its length."""
        self._read_new_text()
        found = {}
        for name, repeat in self._repeating.items():
            request, length = self.scheduler.requests[name], self._length(name)
            drafted = len(request.spec_token_ids)
            if not length or ((drafted or self._keeps_equal) and name not in self._preferred):
                continue
            length = drafted or (length if self._keeps_equal else min(length, room_for_drafts(request)))
            if self.allowed.drafts_on_device:
                found[name] = [PLACEHOLDER] * length
            else:
                found[name] = repeat.continuation(request.all_token_ids, length)
        self._replaced = [name for name, tokens in found.items() if tokens]
        return found

    def offer(self, batch: Sequence[Scheduled], load: Load) -> Load:
        if not self._is_on:
            return load
        self._read_new_text()
        self._offered = load.requests or ()
        matches = tuple(map(self._match, self._offered))
        return replace(load, matches=matches, repeat_chances=self._repeats.chances)

    def draft(self, batch: Sequence[Scheduled], plan: Plan, drafts: Drafts) -> None:
        """A repeat also replaces a scored draft, if it promises more."""
        self._length_by_match, self._keeps_equal = plan.lookup_lengths, plan.keeps_equal
        if not self._is_on:
            return
        planned = zip(self._offered, plan.lengths, strict=True)
        self._preferred = {request for request, length in planned if not length}
        costs, chances = plan.costs or MarginalCosts.free(), self._repeats.chances
        for request in drafts.gains.keys() & self._repeating.keys():
            match, length = self._match(request), self._length(request)
            _, gain = costs.appraise(chances[min(match + place, len(chances) - 1)] for place in range(length))
            if gain > drafts.gains[request]:
                drafts.lengths[request] = 0

    def instruct(
        self, step: SchedulerOutput, batch: Sequence[Scheduled], given: Instructions
    ) -> Instructions:
        scheduled = (name for name in self._replaced if name in step.scheduled_spec_decode_tokens)
        lookups = [Lookup(name, self._repeating[name].distance) for name in scheduled]
        return replace(given, lookups=lookups) if lookups else given

    def observe(self, step: Step, result: ModelRunnerOutput) -> Step:
        self._has_new_text = True
        return step

    def forget(self, request: str) -> None:
        self._repeats.forget(request)
        self._repeating.pop(request, None)

    def steer(self, state: SpeculationState, lookup: bool) -> SpeculationState:
        self._is_on = lookup and state.mode == "adaptive"
        if not self._is_on:
            self._repeating = {}
        return state

    def _read_new_text(self) -> None:
        if not (self._is_on and self._has_new_text):
            return
        self._has_new_text = False
        eligible = (each for each in self.scheduler.running if may_replace_draft(each, self.allowed))
        self._repeating = self._repeats.follow([(each.request_id, each.all_token_ids) for each in eligible])

    def _match(self, request: str) -> int:
        return self._repeating[request].match if request in self._repeating else 0

    def _length(self, request: str) -> int:
        return self._length_by_match[self._match(request)] if self._length_by_match else 0
