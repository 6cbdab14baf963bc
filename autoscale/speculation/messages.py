"""The controller's inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from operator import mul

from autoscale.lookup.offers import LookupPrices
from autoscale.speculation.marginal import MarginalCosts

NO_LOOKUP = LookupPrices()


@dataclass(frozen=True)
class DrafterTraits:
    """How a source of drafts differs from a drafter that makes one pass for each token, within the step."""

    max_passes: int | None = None
    """Passes beyond this cost nothing: 1 for a block or a pool, 0 for a search that runs at every K."""
    scores_tokens: bool = False
    """It reports its confidence in each token, in `Step.trials`, and ends each draft by `Plan.costs`."""
    is_remote: bool = False
    """The engine waits for its drafts, for `Plan.wait_s` at most."""
    blocks: tuple[int, ...] = ()
    """The lengths that a block drafter can draft, ascending. K gets the shortest that holds it."""


@dataclass(frozen=True)
class Load:
    """The work in an engine when it plans a step."""

    decoding: int
    """Requests that will decode in the next step, with those whose prefill ends in this one."""
    waiting: int
    context_tokens: int
    prefill_tokens: int
    """Prompt tokens computed in this step."""
    requests: tuple[str, ...] | None = None
    """The decoding requests that may get drafts. None means all of them, unnamed."""
    backlog_tokens: int = 0
    """Tokens that a sleeping drafter must catch up on before it can draft for them."""
    longest_lookup: int = 0
    """The longest draft that may be copied from other text. 0 if none may."""
    lookups: int = 0
    """About how many requests have text to copy."""
    reads_per_token: float = 0.0
    """Prompt tokens that the drafter must read for each generated token, and can skip at K=0."""
    joining: int = 0
    """Requests that have room in the batch, and will decode once they have been prefilled."""
    delivered: float = 1.0
    """The share of requested drafts that arrive in time."""
    found: float = 1.0
    """The share of requests for which a search finds a draft. It changes the throughput, not the best K."""
    equal_drafts: bool = False
    """The engine verifies one length in a step, so no request's draft can be trimmed."""

    @property
    def expected(self) -> int:
        """The batch size to plan for. A batch that is still filling counts at the size it will reach."""
        return max(self.decoding, self.draftable) + self.joining

    @property
    def draftable(self) -> int:
        return self.decoding if self.requests is None else len(self.requests)


@dataclass(frozen=True)
class Step:
    """A finished step. The tuples have one entry for each request that decoded in it."""

    load: Load
    drafted: int
    """Draft passes whose time is in `seconds`. For a drafter with `blocks`, the K that it drafted for."""
    verified: tuple[int, ...]
    accepted: tuple[int, ...]
    seconds: float
    requests: tuple[str, ...] | None = None
    looked_up: frozenset[str] = frozenset()
    """The requests whose drafts were copied, wholly or in part."""
    caught_up_tokens: int = 0
    """Prompt tokens and missed tokens that a drafter which can sleep read within `seconds`."""
    trials: Mapping[str, Sequence[tuple[float, bool]]] = field(default_factory=dict)
    """By request: the drafter's confidence in each token that could be judged, and whether it was right."""
    drafting_seconds: float = 0.0
    """The part of `seconds` that went on drafting, where that is known."""

    def drafters_part(self) -> "Step":
        """This step, as if the requests that looked their drafts up had had none."""
        if not self.looked_up or self.requests is None:
            return self
        drafted = [request not in self.looked_up for request in self.requests]
        verified, accepted = (tuple(map(mul, counts, drafted)) for counts in (self.verified, self.accepted))
        return replace(self, verified=verified, accepted=accepted, looked_up=frozenset())


class Reason(StrEnum):
    BEST = "best"
    PROBE = "probe"
    PINNED = "pinned"
    IDLE = "idle"


@dataclass(frozen=True)
class Plan:
    """Draft `k` passes now, and verify `lengths` (aligned with `Load.requests`) in the next step."""

    k: int
    lengths: tuple[int, ...]
    reason: Reason
    lookup_prices: LookupPrices = NO_LOOKUP
    """How much of a copied draft to verify, and when it should take the drafter's place."""
    costs: MarginalCosts | None = None
    """If set, `lengths` are upper limits, and each draft ends where a token costs more than it gains."""
    wait_s: float = 0.0
    """How long to wait for a remote drafter: the time that its drafts should save."""
    keeps_equal: bool = False
    """Every draft should have `k` tokens, whatever its source, so that the step stays in its full graph."""


@dataclass(frozen=True)
class Explanation:
    k: int
    """The last plan's K."""
    best_k: int
    """The K that is expected to be fastest, even while another is probed or pinned."""
    pinned: int | None
    reason: str
    tokens_per_s: dict[int, float]
    """Predicted decoding throughput at the last load. Empty until steps have been timed."""
    acceptance: tuple[float, ...]
    """The unconditional chance that each position is accepted. Empty until a draft has been verified."""
    gain: float | None
    """The throughput of recent steps over that of K=0. None until K=0 has been timed well enough to tell."""
    drafter_useless: bool
    acceptance_by_adapter: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """Like `acceptance`, which is the base model's, for each LoRA adapter that has had drafts."""


@dataclass(frozen=True)
class Knowledge:
    """What one replica has learned, for another to start from."""

    choices: tuple[int, ...]
    acceptance: tuple[float, ...]
    """Empty until a draft has been verified."""
    cost: tuple[float, ...]
    """Empty until steps have been timed."""
