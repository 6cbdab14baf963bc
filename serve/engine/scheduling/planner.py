"""Turns the controller's plans into each request's drafts: from the drafter, from a repeat, or none."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autoscale.speculation import Controller, Load, Plan, Reading, Repeat, Repeats
from autoscale.speculation.marginal import MarginalCosts
from serve.engine.instructions import Span
from serve.engine.sources.backlog import Ledger, Write
from serve.protocol.drafts import Draft

LAST_TOKENS = 2  # A request gets one token from this step and one from the next, without any draft.


class Scheduled(NamedTuple):
    """A request's part in a step."""

    write: Write
    latest_start: int
    """Where its positions begin if every draft in flight is accepted."""
    will_decode: bool
    may_speculate: bool
    prompt_tokens: int
    generated: int
    max_tokens: int


@dataclass(frozen=True)
class Drafting:
    """What the drafter does in a step."""

    load: Load
    k: int
    runs: bool
    catch_up: Sequence[Span]
    read_tokens: int
    """The catch-up, and the prefills that it could have slept through."""


class Planner:
    def __init__(
        self, controller: Controller, reach: float, ledger: Ledger | None, budget: int, cached: bool = True
    ) -> None:
        """A drafter with a cache sleeps only with a ledger. `budget` bounds a step's catch-up, in tokens."""
        self._sleeps = ledger is not None or not cached
        self._controller = controller
        self._reach = reach
        self._ledger = ledger
        self._budget = budget
        self._reading = Reading()
        self._repeats = Repeats()
        self._repeating: dict[str, Repeat] = {}
        self._lookup_lengths: Sequence[int] = ()
        self._left_to_lookup: set[str] = set()
        self.equal_drafts = False
        """Whether a step's drafts must have one length. A repeat then replaces only a draft's tokens."""
        self.lengths: dict[str, int] = {}
        """How many of the drafter's tokens each request has verified in its next step."""

    def follow(self, texts: Sequence[tuple[str, Sequence[int]]]) -> None:
        """Take note of which of these requests are repeating earlier text."""
        self._repeating = self._repeats.follow(texts)

    def lookups(self) -> dict[str, tuple[Repeat, int]]:
        """The requests whose draft is a repeat, with its length."""
        return {
            request: (repeat, self.lengths.get(request) or length)
            for request, repeat in self._repeating.items()
            if (not self.lengths.get(request) or request in self._left_to_lookup)
            and (length := self._lookup_length(request))
        }

    def look_up(self, texts: Sequence[tuple[str, Sequence[int]]]) -> dict[str, tuple[Repeat, int]]:
        self.follow(texts)
        return self.lookups()

    def decide(
        self, batch: Sequence[Scheduled], waiting: int, room: int, prefill_tokens: int, lookup: bool
    ) -> tuple[Load, Plan]:
        """`room` is how many more requests the engine may run at once."""
        ledger = self._ledger
        draftable = [each for each in batch if self._is_draftable(each)]
        requests = tuple(each.write.request for each in draftable)
        prefilling = sum(not each.will_decode for each in batch)
        load = Load(
            decoding=len(batch) - prefilling,
            waiting=waiting,
            context_tokens=sum(each.write.end for each in batch),
            prefill_tokens=prefill_tokens,
            requests=requests,
            backlog_tokens=sum(ledger.missed(each.write) for each in draftable) if ledger else 0,
            matches=tuple(self._match(request) for request in requests) if lookup else (),
            repeat_chances=self._repeats.chances if lookup else (),
            reads_per_token=self._reads_per_token(batch) if ledger else 0.0,
            # A prefill is cut short when the step is full, so that is why the others wait.
            joining=prefilling + min(waiting, room) if prefilling else 0,
            equal_drafts=self.equal_drafts,
        )
        plan = self._controller.plan(load)
        self._lookup_lengths = plan.lookup_lengths
        return load, plan

    def accept(self, drafts: Iterable[Draft], costs: MarginalCosts) -> dict[str, list[int]]:
        """Of drafts that came with confidences, the tokens to verify. A repeat that promises more wins."""
        kept = {}
        for draft in drafts:
            length, profit = costs.appraise(map(costs.chance, draft.confidences))
            if ahead := self._lookup_length(draft.request):
                chances, match = self._repeats.chances, self._match(draft.request)
                rival = (chances[min(match + place, len(chances) - 1)] for place in range(ahead))
                length *= profit >= costs.appraise(rival)[1]
            kept[draft.request] = draft.tokens[:length]
        self.lengths = {request: len(tokens) for request, tokens in kept.items()}
        return kept

    def plan(
        self, batch: Sequence[Scheduled], waiting: int, room: int, prefill_tokens: int, lookup: bool
    ) -> Drafting:
        """For a drafter that vLLM runs within the step."""
        ledger, writes = self._ledger, [each.write for each in batch]
        if not (within_reach := max(write.end for write in writes) < self._reach):
            batch = [each._replace(may_speculate=False) for each in batch]
        load, plan = self.decide(batch, waiting, room, prefill_tokens, lookup)
        lengths = dict(zip(load.requests or (), plan.lengths, strict=True))
        if self.equal_drafts:
            self._left_to_lookup = {request for request, length in lengths.items() if not length}
            lengths = dict.fromkeys(lengths, plan.k)
        spans: Sequence[Span] = ()
        if ledger and plan.k:
            wanted = (
                (each.write.request, each.latest_start) for each in batch if lengths.get(each.write.request)
            )
            spans = ledger.catch_up(wanted, self._budget)
            lengths = {request: length for request, length in lengths.items() if ledger.is_current(request)}
        k = max(lengths.values(), default=0)
        if ledger:
            ledger.record(writes, drafter_runs=k > 0)
        self.lengths |= {write.request: lengths.get(write.request, 0) for write in writes}
        read_tokens = sum(span.end - span.start for span in spans) + (prefill_tokens if ledger and k else 0)
        return Drafting(load, k, k > 0 if self._sleeps else within_reach, spans, read_tokens)

    def forget(self, request: str) -> None:
        self.lengths.pop(request, None)
        self._reading.forget(request)
        self._repeats.forget(request)
        self._repeating.pop(request, None)
        self._controller.forget(request)
        if self._ledger:
            self._ledger.forget(request)

    def _is_draftable(self, each: Scheduled) -> bool:
        """The drafter is not woken for a request that is about to end."""
        ending = each.max_tokens - each.generated <= LAST_TOKENS
        asleep = ending and self._ledger is not None and not self._ledger.is_current(each.write.request)
        return each.will_decode and each.may_speculate and not asleep

    def _reads_per_token(self, batch: Sequence[Scheduled]) -> float:
        return self._reading.follow(
            (each.write.request, each.prompt_tokens - each.write.start, each.generated) for each in batch
        )

    def _lookup_length(self, request: str) -> int:
        match = self._match(request)
        return self._lookup_lengths[match] if match and self._lookup_lengths else 0

    def _match(self, request: str) -> int:
        return self._repeating[request].match if request in self._repeating else 0
