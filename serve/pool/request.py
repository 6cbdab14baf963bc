"""One request in the pool: its tokens, its KV blocks, and the continuations drafted for it.

The main continuation is the drafter's best one. While the target verifies part of it, each branch guesses
where the target will reject it and which token the target will choose there, and drafts on from that token.
"""

import heapq
import math
from dataclasses import dataclass, field

from autoscale.speculation.marginal import MarginalCosts
from serve.protocol.drafts import Draft, Guess, Job, Noise, Row

MIN_BRANCH_PROBABILITY = 0.02


class BlockAllocator:
    """The free blocks of the drafter's KV cache. vLLM reserves block 0 for padding."""

    def __init__(self, count: int, size: int) -> None:
        self.size = size
        self.count = count - 1
        self.free = list(range(1, count))

    def grow(self, table: list[int], positions: int) -> bool:
        """Extends a block table to hold this many positions. Without room, it leaves the table as it is."""
        missing = math.ceil(positions / self.size) - len(table)
        if missing > len(self.free):
            return False
        table += [self.free.pop() for _ in range(missing)]
        return True


@dataclass(eq=False)
class Continuation:
    """Tokens drafted after a request's committed ones, and the block table that covers both."""

    blocks: list[int] = field(default_factory=list)
    shared_blocks: int = 0
    """How many of a branch's first blocks belong to the main continuation."""
    computed: int = 0
    """How many positions, committed and then drafted, are in the KV cache."""
    drafted: list[int] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    """The drafter's top candidates at each position of `drafted`."""
    draft_start: int = 0
    """Where in `drafted` the next draft begins. The target is expected to commit the tokens before it."""
    probability: float = 1.0
    """The chance that the target commits exactly those tokens."""
    survival: float = 1.0
    """The chance that it then accepts all that has been drafted after them."""
    copy_from: int | None = None
    """A partly filled block of the main continuation, yet to be copied into a branch's first own block."""


class PoolRequest:
    def __init__(self, allocator: BlockAllocator, costs: MarginalCosts) -> None:
        self.received = 0
        """How many tokens the target has sent. It exceeds `len(tokens)` once a head's were evicted."""
        self.tokens: list[int] = []
        """Those that the target has committed."""
        self.main = Continuation()
        self.branches: list[Continuation] = []
        self.costs = costs
        self.draft_length = 0
        self.updated_at = 0.0
        self.may_branch = False
        self._allocator = allocator
        self._noise: Noise | None = None
        self._states = bytearray()  # For a head: the target's hidden states of the uncomputed tokens.

    @property
    def uncomputed(self) -> int:
        """How many committed tokens are not in the KV cache yet."""
        return max(len(self.tokens) - self.main.computed, 0)

    def extend(self, job: Job, costs: MarginalCosts) -> None:
        """Appends the tokens that the target has committed, and keeps the drafting that predicted them."""
        self.received += len(job.tokens)
        self.costs, self.draft_length, self.may_branch = costs, job.length, False
        self._noise = job.noise
        self._keep_best_continuation(job.tokens)
        main = self.main
        # A head drafted from its own hidden states, so it computes even correct tokens again.
        predicted = 0 if job.states else _common_prefix_length(main.drafted, job.tokens)
        if predicted < len(job.tokens):
            main.computed = min(main.computed, len(self.tokens) + predicted)
            main.drafted, main.guesses = [], []
        else:
            del main.drafted[:predicted], main.guesses[:predicted]
        self.tokens += job.tokens
        self._states += job.states
        self.start_draft_at(0)

    def start_draft_at(self, start: int) -> None:
        main, chances = self.main, self._acceptance_chances()
        main.draft_start = start
        main.probability, main.survival = math.prod(chances[:start]), math.prod(chances[start:])

    def is_worth_extending(self, continuation: Continuation) -> bool:
        """Whether one more token could pay for its verification."""
        length = len(continuation.drafted) - continuation.draft_start
        return length < self.draft_length and self.costs.prospect(continuation.survival) > 0

    def draft(self, request_id: str) -> tuple[Draft, int]:
        """Returns the draft, and how many of its tokens the target will verify.

        The draft has one token more than that, which the target scores to calibrate the confidences.
        """
        verified, _ = self.costs.appraise(self._acceptance_chances()[: self.draft_length])
        end = min(verified + 1, self.draft_length)
        return Draft.of(request_id, self.main.guesses[:end]), verified

    def branch(self, max_branches: int) -> None:
        """Forks at the likeliest rejections, once the main continuation has reached the next draft."""
        main, block_size = self.main, self._allocator.size
        if not self.may_branch or len(main.drafted) < main.draft_start:
            return
        self.may_branch = False
        for probability, index, token in heapq.nlargest(max_branches, self._rejections()):
            computed = len(self.tokens) + index
            full_blocks, remainder = divmod(computed, block_size)
            table = main.blocks[:full_blocks]
            if probability >= MIN_BRANCH_PROBABILITY and self._allocator.grow(table, computed + 1):
                branch = Continuation(
                    blocks=table,
                    shared_blocks=full_blocks,
                    computed=computed,
                    drafted=[*main.drafted[:index], token],
                    guesses=main.guesses[: index + 1],
                    draft_start=index + 1,
                    probability=probability,
                    copy_from=main.blocks[full_blocks] if remainder else None,
                )
                self.branches.append(branch)

    def allocate_whole_draft(self) -> bool:
        """Allocates for all tokens and a full draft at once, so no request holds blocks it cannot use."""
        return self._allocator.grow(self.main.blocks, len(self.tokens) + self.draft_length)

    def allocate_next_pass(self, continuation: Continuation, max_context: int) -> bool:
        """Returns False if the continuation has been dropped, or has no room for another token."""
        end = len(self.tokens) + len(continuation.drafted)
        return (
            (continuation is self.main or continuation in self.branches)
            and 0 < end < max_context
            and self._allocator.grow(continuation.blocks, end)
        )

    def row(self, continuation: Continuation, max_tokens: int) -> Row:
        """The continuation's input to the next pass: its last drafted token, or a chunk of committed ones."""
        start = continuation.computed
        if start >= len(self.tokens):
            drafted = continuation.drafted[start - len(self.tokens) :]
            states, count = continuation.guesses[-1].states, len(continuation.drafted)
            return Row(start, drafted, states, own_states=True, noise=self._noise, drafted=count)
        tokens = self.tokens[start : start + max_tokens]
        bytes_per_token = len(self._states) // self.uncomputed
        return Row(start, tokens, bytes(self._states[: bytes_per_token * len(tokens)]), noise=self._noise)

    def advance(self, continuation: Continuation, row: Row, guess: Guess) -> None:
        """Records a pass's result. The guess counts only if the row reached the continuation's end."""
        continuation.computed += len(row.tokens)
        if not row.own_states:
            del self._states[: len(row.states)]
        if continuation.computed == len(self.tokens) + len(continuation.drafted):
            chance = self.costs.chance(guess.confidences[0])
            if len(continuation.drafted) < continuation.draft_start:
                continuation.probability *= chance
            else:
                continuation.survival *= chance
            continuation.drafted.append(guess.tokens[0])
            continuation.guesses.append(guess)

    def free_branches(self) -> None:
        for branch in self.branches:
            self._allocator.free += branch.blocks[branch.shared_blocks :]
        self.branches = []

    def evict(self, keep_tokens: bool) -> None:
        """Frees all KV blocks. A head cannot recompute tokens without their hidden states, so drops them."""
        self.free_branches()
        self._allocator.free += self.main.blocks
        self.main, self.may_branch = Continuation(), False
        if not keep_tokens:
            self.tokens, self._states = [], bytearray()

    def _keep_best_continuation(self, committed: list[int]) -> None:
        """The one that predicted most of these tokens becomes the main one, and the others are freed."""
        candidates = (self.main, *self.branches)
        best = max(candidates, key=lambda each: _common_prefix_length(each.drafted, committed))
        if best is not self.main and best.copy_from is None:
            self._allocator.free += self.main.blocks[best.shared_blocks :]
            self.branches.remove(best)
            self.main, best.shared_blocks = best, 0
        self.free_branches()

    def _rejections(self) -> list[tuple[float, int, int]]:
        """Each way for the target to leave the main continuation: its probability, index and token."""
        rejections, all_accepted, chances = [], 1.0, self._acceptance_chances()
        for index, guess in enumerate(self.main.guesses[: self.main.draft_start]):
            rejected_here = all_accepted * (1 - chances[index])
            other_tokens = max(1 - guess.confidences[0], 1e-6)
            for token, confidence in zip(guess.tokens[1:], guess.confidences[1:], strict=True):
                rejections.append((rejected_here * min(confidence / other_tokens, 1), index, token))
            all_accepted *= chances[index]
        return rejections

    def _acceptance_chances(self) -> list[float]:
        return [self.costs.chance(guess.confidences[0]) for guess in self.main.guesses]


def _common_prefix_length(one: list[int], other: list[int]) -> int:
    for index, (a, b) in enumerate(zip(one, other, strict=False)):
        if a != b:
            return index
    return min(len(one), len(other))
