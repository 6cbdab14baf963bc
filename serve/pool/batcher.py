"""Decides what each pass of the pool's drafter works on, across all targets.

Targets that are waiting come first. The time that is left goes on reading prompts, and on drafting ahead.
"""

import heapq
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from autoscale.speculation.marginal import MarginalCosts
from serve.link import wire
from serve.link.wire import LinkError
from serve.pool.sequence import Blocks, Line, Sequence
from serve.protocol.drafts import Guess, Row

MOST_REQUESTS = 4096  # Of one target.
MOST_BRANCHES = 7
IDLE_S = 5.0  # A request that has not been heard of for this long gives its KV cache to one that needs it.
READ_EVERY_PASSES = 8  # However many targets wait, long prompts are read this often.
PATIENCE_SHARE = 0.8  # The rest of a target's wait is left for the way back.


class Capacity(NamedTuple):
    """What the drafter's engine has room for."""

    blocks: int
    block_size: int
    reach: int
    vocabulary: int
    state_bytes: int
    tokens: int
    """In one pass, as are the next two."""
    rows: int
    rows_ahead: int


class Pass(NamedTuple):
    rows: list[Row]
    tables: list[list[int]]
    copies: list[tuple[int, int]]
    """Blocks to copy first, each from and to."""


@dataclass(frozen=True)
class _Waiting:
    sequences: dict[str, Sequence]
    ask: wire.Ask
    since: float
    prepared: int


class Batcher:
    def __init__(
        self,
        capacity: Capacity,
        run: Callable[[Pass], list[Guess]],
        answer: Callable[[Hashable, wire.Answer], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._capacity, self._run, self._answer, self._clock = capacity, run, answer, clock
        self._is_head = capacity.state_bytes > 0
        self._blocks = Blocks(capacity.blocks, capacity.block_size)
        self._by_target: dict[Hashable, dict[str, Sequence]] = {}
        self._waiting: dict[Hashable, _Waiting] = {}
        self._pass_s = 0.0
        self._urgent_passes = 0
        self.passes = 0
        self.answering_s = self.preparing_s = 0.0

    @property
    def requests(self) -> int:
        return sum(map(len, self._by_target.values()))

    @property
    def kv_use(self) -> float:
        return 1 - len(self._blocks.free) / self._blocks.count

    def take(self, target: Hashable, ask: wire.Ask) -> None:
        """Raises LinkError if the target has lost count of what it sent."""
        if target in self._waiting:
            raise LinkError("the last ask has not been answered yet")
        sequences, now, wanted = self._by_target.setdefault(target, {}), self._clock(), {}
        self._end(sequences, ask.ended)
        for job in ask.jobs:
            if not job.start:
                self._end(sequences, [job.request])
                sequences[job.request] = Sequence(self._blocks, ask.costs)
            if job.request not in sequences or job.start != sequences[job.request].received:
                raise LinkError("a text does not go on from where it stopped")
            if max(job.tokens, default=0) >= (
                size := self._capacity.vocabulary
            ):  # A tokenizer may have more.
                job.tokens[:] = [min(token, size - 1) for token in job.tokens]
            sequence = sequences[job.request]
            sequence.extend(job, ask.costs)
            sequence.touched = now
            wanted[job.request] = sequence
        if len(sequences) > MOST_REQUESTS:
            raise LinkError(f"a target may have {MOST_REQUESTS} requests here at most")
        wanted = {request: sequence for request, sequence in wanted.items() if sequence.length}
        if ask.wait_s > 0:
            begun = [sequence for sequence in wanted.values() if sequence.trunk.ahead]
            prepared = len(begun) - len(self._unfinished(begun, ask.costs))
            self._waiting[target] = _Waiting(wanted, ask, now, prepared)
        else:
            for sequence in wanted.values():
                self._look_ahead(sequence, verified=0)

    def leave(self, target: Hashable) -> None:
        self._waiting.pop(target, None)
        sequences = self._by_target.pop(target, {})
        self._end(sequences, list(sequences))

    def work(self) -> bool:
        """Answer, or else make one pass. False if there is nothing to do."""
        began, lines = self._clock(), []
        for target, waiting in list(self._waiting.items()):
            if needed := self._needed_by(waiting):
                lines += needed
            else:
                self._reply(target)
                return True  # Another target may have asked meanwhile.
        urgent = bool(lines)
        self._urgent_passes = (self._urgent_passes + 1) * urgent
        if urgent and self._urgent_passes % READ_EVERY_PASSES == 0:
            lines += [(each, each.trunk) for each in self._active() if each.unread > self._capacity.tokens]
        if not self._make_pass(lines or self._background()):
            for target in list(self._waiting):
                self._reply(target)
            return urgent
        self.answering_s += (self._clock() - began) * urgent
        self.preparing_s += (self._clock() - began) * (not urgent)
        return True

    def _needed_by(self, waiting: _Waiting) -> list[tuple[Sequence, Line]]:
        if self._clock() + self._pass_s > waiting.since + PATIENCE_SHARE * waiting.ask.wait_s:
            return []
        needed = self._unfinished(waiting.sequences.values(), waiting.ask.costs)
        return [(each, each.trunk) for each in sorted(needed, key=lambda each: each.unread)]

    def _unfinished(self, sequences: Iterable[Sequence], costs: MarginalCosts) -> list[Sequence]:
        """Those whose next token is worth keeping the target waiting for."""
        short = [
            sequence
            for sequence in sequences
            if len(sequence.trunk.ahead) < sequence.length and sequence.unread <= self._capacity.tokens
        ]
        costs = replace(costs, per_row=0.0, per_pass=costs.tokens_per_s * self._pass_s)
        chosen = set(costs.worth_a_pass([sequence.trunk.survival for sequence in short]))
        return [each for row, each in enumerate(short) if row in chosen or not each.trunk.ahead]

    def _reply(self, target: Hashable) -> None:
        waiting = self._waiting.pop(target)
        drafted = {sequence: sequence.draft(request) for request, sequence in waiting.sequences.items()}
        drafts = [draft for draft, _ in drafted.values()]
        self._answer(target, wire.Answer(drafts, waiting.prepared, self._clock() - waiting.since))
        for sequence, (_, verified) in drafted.items():
            self._look_ahead(sequence, verified)

    def _look_ahead(self, sequence: Sequence, verified: int) -> None:
        """The target will add one token of its own to those that it accepts."""
        if self._is_head:  # It drafts from hidden states that do not exist yet.
            sequence.length = 0
        else:
            sequence.aim(verified + 1)
            sequence.may_branch = True

    def _all(self) -> list[Sequence]:
        return [sequence for group in self._by_target.values() for sequence in group.values()]

    def _active(self) -> list[Sequence]:
        recent = self._clock() - IDLE_S
        return [sequence for sequence in self._all() if sequence.touched > recent]

    def _background(self) -> list[tuple[Sequence, Line]]:
        active = self._active()
        width, ahead = self._capacity.rows_ahead, []
        for sequence in active:
            if sequence.length and not sequence.unread:
                sequence.branch(min(width // len(active), MOST_BRANCHES))
                lines = (sequence.trunk, *sequence.branches)
                ahead += [(sequence, line) for line in lines if sequence.is_wanted(line)]
        likeliest = heapq.nlargest(width, ahead, key=lambda pair: pair[1].weight * pair[1].survival)
        return likeliest + [(each, each.trunk) for each in active if each.unread]

    def _make_pass(self, lines: list[tuple[Sequence, Line]]) -> bool:
        room, work = self._capacity.tokens, Pass([], [], [])
        chosen: list[tuple[Sequence, Line]] = []
        for sequence, line in self._with_blocks(lines):
            if room > 0 and len(chosen) < self._capacity.rows:
                work.rows.append(row := sequence.row(line, room))
                work.tables.append(line.blocks)
                if line.copy_of is not None:
                    work.copies.append((line.copy_of, line.blocks[line.shared]))
                    line.copy_of = None
                chosen.append((sequence, line))
                room -= len(row.tokens)
        if not chosen:
            return False
        began = self._clock()
        for (sequence, line), row, guess in zip(chosen, work.rows, self._run(work), strict=True):
            sequence.advance(line, row, guess)
        self.passes += 1
        if self._capacity.tokens - room <= 2 * len(chosen):
            self._pass_s += (self._clock() - began - self._pass_s) / 4
        return True

    def _with_blocks(self, lines: list[tuple[Sequence, Line]]) -> list[tuple[Sequence, Line]]:
        """Those that the KV cache has room for. Branches give way to trunks, and so do idle requests."""
        trunks = [sequence for sequence, line in lines if line is sequence.trunk]
        if crowded := [sequence for sequence in trunks if not sequence.settle()]:
            in_use = {*self._active(), *trunks}
            for sequence in self._all():
                sequence.prune()
                if sequence not in in_use:
                    sequence.evict(keep_text=not self._is_head)
            for sequence in crowded:
                if not sequence.settle():  # Holding on, they would all stall together.
                    sequence.evict(keep_text=not self._is_head)
        return [(sequence, line) for sequence, line in lines if sequence.reserve(line, self._capacity.reach)]

    @staticmethod
    def _end(sequences: dict[str, Sequence], requests: Iterable[str]) -> None:
        for request in requests:
            if sequence := sequences.pop(request, None):
                sequence.evict(keep_text=False)
