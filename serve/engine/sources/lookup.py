"""Drafts that are copied, not computed: from a request's own text, its prediction, or earlier answers.

The best copy replaces the drafter's draft where the controller's prices say that it is worth more.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

import msgspec
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from autoscale.lookup.memory import Memory
from autoscale.lookup.offers import Finder, LookupPrices, Offer
from autoscale.lookup.prediction import Prediction, Predictions
from autoscale.lookup.repeats import Repeats
from autoscale.speculation import Load, Plan, Reason, Step
from autoscale.speculation.marginal import MarginalCosts
from serve.engine.hints import memory_owner, predicted_tokens
from serve.engine.instructions import Instructions, Lookup
from serve.engine.sources.base import (
    PLACEHOLDER,
    Beginning,
    Drafts,
    DraftSource,
    Scheduled,
    SourceContext,
    Steering,
    may_replace_draft,
    room_for_drafts,
)
from serve.protocol.reports import SpeculationState

MOSTLY_COPIED, SHARE_TOKENS = 0.6, 400

Best = dict[str, tuple[Offer, Finder]]


class LookupSource(DraftSource):
    def __init__(self, context: SourceContext, drafter: DraftSource) -> None:
        super().__init__(context)
        self._drafter = drafter
        self._repeats, self._predictions = Repeats(), Predictions()
        self.memory: Memory | None = None
        self._finders: list[Finder] = [self._repeats, self._predictions]
        self._is_on = self._finds_repeats = self._has_new_text = self._keeps_equal = False
        self._prices = LookupPrices()
        self._best: Best = {}
        self._preferred: set[str] = set()  # The requests of which nothing was asked of the drafter.
        self._lookups: list[Lookup] = []
        self._step_tokens = 1  # What a request gained in the last step, on average.
        self._copied_share = 0.0  # Of recent tokens.
        self._foregone: defaultdict[str, float] = defaultdict(float)

    def admit(self, request: Request) -> None:
        if tokens := predicted_tokens(request):
            self._predictions.by_request[request.request_id] = Prediction(tokens)
        if self.memory and not request.use_structured_output:
            self.memory.begin(request.request_id, memory_owner(request), request.all_token_ids)

    def offer(self, batch: Sequence[Scheduled], load: Load) -> Load:
        if not self._is_on:
            return load
        self._read_new_text()
        found = max(len(self._repeats.repeating), len(self._predictions.by_request))
        found = min(max(found, self.memory.guessing if self.memory else 0), load.decoding)
        return replace(load, longest_lookup=self.allowed.longest_lookup, lookups=found)

    def claim(self, batch: Sequence[Scheduled], plan: Plan, drafts: Drafts) -> None:
        self._prices, self._keeps_equal = plan.lookup_prices, plan.keeps_equal
        # A drafter that runs within the step is asked before that step's tokens are known.
        self._best = self._best_offers(0 if self._drafter.drafts_after_step else 1)
        for name, (offer, finder) in self._best.items():
            if drafts.lengths.get(name):
                self._foregone.pop(name, None)
                if plan.costs and finder is self.memory and self._hand_over(name, plan.costs, drafts):
                    continue
                if offer.worth * offer.reach > self._prices.threshold:
                    drafts.lengths[name] = 0
        if self._is_on and plan.reason is Reason.BEST and not plan.keeps_equal:
            self._let_drafter_sleep(batch, drafts)
        self._preferred = {name for name, length in drafts.lengths.items() if not length}

    def draft(self, batch: Sequence[Scheduled], plan: Plan, drafts: Drafts) -> None:
        """A copy also replaces a scored draft, if it promises more."""
        for name in drafts.gains.keys() & self._best.keys():
            if self._best[name][0].worth > drafts.gains[name] and not plan.keeps_equal:
                drafts.lengths[name] = 0

    def replacements(self) -> Mapping[str, list[int]]:
        """Where drafts must be equal, the drafter has drafted for all, and a copy takes over its length."""
        found, self._lookups = {}, []
        if not self._drafter.drafts_after_step or self._has_new_text:
            self._best = self._best_offers(0)
        for name, (offer, finder) in self._best.items():
            request = self.scheduler.requests[name]
            drafted = len(request.spec_token_ids)
            is_better = (
                drafted and not self._drafter.drafts_after_step and offer.worth > self._prices.threshold
            )
            if (drafted or self._keeps_equal) and not (name in self._preferred or is_better):
                continue
            length = drafted or (
                offer.length if self._keeps_equal else min(offer.length, room_for_drafts(request))
            )
            if length <= 0 or not may_replace_draft(request, self.allowed):
                continue
            if self.allowed.drafts_on_device:
                found[name] = [PLACEHOLDER] * length
                expected = finder.continuation(name, request.num_output_placeholders + length)
                self._lookups.append(Lookup(name, request.num_tokens, expected, bool(drafted)))
            else:
                found[name] = finder.continuation(name, length)
        return found

    def instruct(
        self, step: SchedulerOutput, batch: Sequence[Scheduled], given: Instructions
    ) -> Instructions:
        lookups = [each for each in self._lookups if each.request in step.scheduled_spec_decode_tokens]
        return replace(given, lookups=lookups) if lookups else given

    def observe(self, step: Step, result: ModelRunnerOutput) -> Step:
        self._has_new_text = True
        if self.memory:
            self.memory.follow(result.req_ids, result.sampled_token_ids)
        if step.accepted:
            tokens = len(step.accepted) + sum(step.accepted)
            by_request = zip(step.requests or (), step.accepted, strict=True) if step.looked_up else ()
            copied = sum(1 + accepted for name, accepted in by_request if accepted and name in step.looked_up)
            self._copied_share += (copied - tokens * self._copied_share) / max(tokens, SHARE_TOKENS)
            self._step_tokens = round(tokens / len(step.accepted))
        return step

    def forget(self, request: str) -> None:
        self._best.pop(request, None)
        self._foregone.pop(request, None)
        for finder in self._finders:
            finder.forget(request)
        if self.memory and (ended := self.scheduler.requests[request]).num_output_tokens > 1:
            self.memory.remember(memory_owner(ended), ended.prompt_token_ids or (), ended.output_token_ids[:])

    def steer(self, state: SpeculationState, steering: Steering) -> SpeculationState:
        self._is_on, self._finds_repeats = state.mode == "adaptive", steering.lookup
        if not (self._is_on and steering.lookup):
            self._repeats.repeating = {}
        if not self._is_on:
            self._best = {}
        if steering.memory and not self.memory:
            self.memory = Memory()
            self._finders.append(self.memory)
        return msgspec.structs.replace(state, remembered_tokens=self.memory.tokens if self.memory else None)

    def _read_new_text(self) -> None:
        if not self._has_new_text:
            return
        self._has_new_text = False
        if self._finds_repeats:
            eligible = (each for each in self.scheduler.running if may_replace_draft(each, self.allowed))
            self._repeats.follow([(each.request_id, each.all_token_ids) for each in eligible])
        for name in self._predictions.by_request:
            self._predictions.follow(name, self.scheduler.requests[name].output_token_ids)

    def _best_offers(self, steps_ahead: int) -> Best:
        if not self._is_on:
            return {}
        self._read_new_text()
        lag = (steps_ahead + self.allowed.graphs.host_runs_ahead) * self._step_tokens
        best: Best = {}
        for finder in self._finders:
            for name, offer in finder.offers(self._prices, lag).items():
                if name not in best or offer.worth > best[name][0].worth:
                    best[name] = offer, finder
        return {
            name: each
            for name, each in best.items()
            if not self.scheduler.requests[name].use_structured_output
        }

    def _hand_over(self, name: str, costs: MarginalCosts, drafts: Drafts) -> bool:
        """Take the tokens that the memory is surer of than the drafter would be, and let that go on."""
        assert self.memory
        chances = list(takewhile(lambda chance: chance > costs.next_chance, self.memory.chances(name)))
        if not (chances and self._drafter.continues_drafts):
            return False
        has_room = len(chances) < min(drafts.lengths[name], room_for_drafts(self.scheduler.requests[name]))
        if has_room and costs.prospect(math.prod(chances)) > costs.per_pass / len(drafts.lengths):
            drafts.beginnings[name] = Beginning(self.memory.continuation(name, len(chances)), chances)
        else:
            drafts.lengths[name] = 0
        return True

    def _let_drafter_sleep(self, batch: Sequence[Scheduled], drafts: Drafts) -> None:
        """Where text is mostly copied, it reads a prompt only once a gap has cost as much as that would."""
        predictions, is_copied = self._predictions.by_request, self._copied_share > MOSTLY_COPIED
        for each in batch if is_copied or predictions else ():
            is_predicted = each.id in predictions and predictions[each.id].is_trusted
            if drafts.lengths.get(each.id) and (is_copied or is_predicted):
                self._foregone[each.id] += self._prices.drafters_worth
                if self._foregone[each.id] < self._prices.reading * self._drafter.backlog(each):
                    drafts.lengths[each.id] = 0
                    drafts.beginnings.pop(each.id, None)
