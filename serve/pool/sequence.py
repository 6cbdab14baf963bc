"""One request in the pool: its text, and the continuations that the drafter has worked on.

The trunk is the drafter's own best continuation. While the target verifies part of it, each branch guesses
where the target will disagree and with which token, and drafts on from there.
"""

import heapq
import math
from dataclasses import dataclass, field

from autoscale.speculation.marginal import MarginalCosts
from serve.protocol.drafts import Draft, Guess, Job, Row

LEAST_BRANCH_CHANCE = 0.02


class Blocks:
    """The free blocks of the drafter's KV cache. Block 0 is vLLM's, for padding."""

    def __init__(self, count: int, size: int) -> None:
        self.size = size
        self.count = count - 1
        self.free = list(range(1, count))

    def grow(self, table: list[int], positions: int) -> bool:
        """Lengthen a block table to hold this many positions, or leave it as it is."""
        wanted = -(-positions // self.size) - len(table)
        if wanted > len(self.free):
            return False
        table += [self.free.pop() for _ in range(wanted)]
        return True


@dataclass(eq=False)
class Line:
    blocks: list[int] = field(default_factory=list)
    shared: int = 0
    """How many of the blocks are the trunk's."""
    read: int = 0
    """The positions, of the text and then of `ahead`, that are in the KV cache."""
    ahead: list[int] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    """The drafter's view at each token of `ahead`."""
    base: int = 0
    """Where in `ahead` the next draft begins."""
    weight: float = 1.0
    """The chance that the text reaches `base` along this line."""
    survival: float = 1.0
    """And then, that the draft so far is accepted."""
    copy_of: int | None = None
    """The trunk's block that this line's first own block has to start as."""


class Sequence:
    def __init__(self, blocks: Blocks, costs: MarginalCosts) -> None:
        self.received = 0
        self.text: list[int] = []
        self.trunk = Line()
        self.branches: list[Line] = []
        self.costs = costs
        self.length = 0
        self.touched = 0.0
        self.may_branch = False
        self._blocks = blocks
        self._states = bytearray()  # The target's, for the tokens of a head's text that are not yet read.

    @property
    def unread(self) -> int:
        return max(len(self.text) - self.trunk.read, 0)

    def extend(self, job: Job, costs: MarginalCosts) -> None:
        """Take the tokens that the target has committed, and keep whatever foresaw them."""
        self.received += len(job.tokens)
        self.costs, self.length, self.may_branch = costs, job.length, False
        trunk = self.trunk
        best = max((trunk, *self.branches), key=lambda line: _common(line.ahead, job.tokens))
        if best is not trunk and best.copy_of is None:
            self._blocks.free += trunk.blocks[best.shared :]
            self.branches.remove(best)
            self.trunk, best.shared = (trunk := best), 0
        self.prune()
        # What a head drafted came from its own hidden states. It reads those tokens again, with the target's.
        foreseen = 0 if job.states else _common(trunk.ahead, job.tokens)
        if foreseen < len(job.tokens):
            trunk.read = min(trunk.read, len(self.text) + foreseen)
            foreseen = len(trunk.ahead)
        del trunk.ahead[:foreseen], trunk.guesses[:foreseen]
        self.text += job.tokens
        self._states += job.states
        self.aim(0)

    def aim(self, base: int) -> None:
        trunk = self.trunk
        chances = self._chances(trunk)
        trunk.base, trunk.weight, trunk.survival = base, math.prod(chances[:base]), math.prod(chances[base:])

    def is_wanted(self, line: Line) -> bool:
        """Whether a further token could pay for its verification."""
        return len(line.ahead) - line.base < self.length and self.costs.prospect(line.survival) > 0

    def draft(self, request: str) -> tuple[Draft, int]:
        """And how much of it the target will verify. One token more goes along, for the target to score."""
        trunk = self.trunk
        verified, _ = self.costs.appraise(self._chances(trunk)[: self.length])
        end = min(verified + 1, self.length)
        return Draft(
            request, trunk.ahead[:end], [guess.confidences[0] for guess in trunk.guesses[:end]]
        ), verified

    def branch(self, most: int) -> None:
        """Fork at the likeliest disagreements, once the trunk has a guess wherever one may be."""
        trunk, size = self.trunk, self._blocks.size
        if not self.may_branch or len(trunk.ahead) < trunk.base:
            return
        self.may_branch, outcomes, reached = False, [], 1.0
        for place, (guess, chance) in enumerate(
            zip(trunk.guesses[: trunk.base], self._chances(trunk), strict=False)
        ):
            others = max(1 - guess.confidences[0], 1e-6)
            for token, confidence in zip(guess.tokens[1:], guess.confidences[1:], strict=True):
                outcomes.append((reached * (1 - chance) * min(confidence / others, 1), place, token))
            reached *= chance
        for weight, place, token in heapq.nlargest(most, outcomes):
            read = len(self.text) + place
            table = trunk.blocks[: read // size]
            if weight >= LEAST_BRANCH_CHANCE and self._blocks.grow(table, read + 1):
                ahead, guesses = [*trunk.ahead[:place], token], trunk.guesses[: place + 1]
                partial = trunk.blocks[read // size] if read % size else None
                self.branches.append(
                    Line(table, read // size, read, ahead, guesses, place + 1, weight, 1.0, partial)
                )

    def settle(self) -> bool:
        """Take room for the text and a whole draft, so that nothing is half done on blocks held in vain."""
        return self._blocks.grow(self.trunk.blocks, len(self.text) + self.length)

    def reserve(self, line: Line, reach: int) -> bool:
        """Whether the line is still ours, and has room to go on."""
        end = len(self.text) + len(line.ahead)
        return (
            (line is self.trunk or line in self.branches)
            and 0 < end < reach
            and self._blocks.grow(line.blocks, end)
        )

    def row(self, line: Line, most: int) -> Row:
        if line.read >= len(self.text):
            states = line.guesses[-1].states
            return Row(line.read, line.ahead[line.read - len(self.text) :], states, own_states=True)
        tokens = self.text[line.read : line.read + most]
        return Row(line.read, tokens, bytes(self._states[: len(self._states) // self.unread * len(tokens)]))

    def advance(self, line: Line, row: Row, guess: Guess) -> None:
        line.read += len(row.tokens)
        if not row.own_states:
            del self._states[: len(row.states)]
        if line.read == len(self.text) + len(line.ahead):
            chance = self.costs.chance(guess.confidences[0])
            if len(line.ahead) < line.base:
                line.weight *= chance
            else:
                line.survival *= chance
            line.ahead.append(guess.tokens[0])
            line.guesses.append(guess)

    def prune(self) -> None:
        for branch in self.branches:
            self._blocks.free += branch.blocks[branch.shared :]
        self.branches = []

    def evict(self, keep_text: bool) -> None:
        """Give up the KV cache. A head could not read its text again, so it goes on from the next token."""
        self.prune()
        self._blocks.free += self.trunk.blocks
        self.trunk, self.may_branch = Line(), False
        if not keep_text:
            self.text, self._states = [], bytearray()

    def _chances(self, line: Line) -> list[float]:
        return [self.costs.chance(guess.confidences[0]) for guess in line.guesses]


def _common(one: list[int], other: list[int]) -> int:
    return next(
        (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )
