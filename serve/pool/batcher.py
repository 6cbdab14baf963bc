"""Decides what each pass of the pool's drafter works on, across all targets.

Targets that are waiting for drafts come first. Spare time goes to prefilling prompts and drafting ahead.
"""

import heapq
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace

from autoscale.speculation.marginal import MarginalCosts
from serve.link.wire import DraftQuery, DraftReply, LinkError
from serve.pool.request import BlockAllocator, Continuation, PoolRequest
from serve.protocol.drafts import DrafterCapacity, Guess, Pass

MAX_REQUESTS_PER_TARGET = 4096
MAX_BRANCHES = 7
IDLE_S = 5.0  # A request with no query for this long can be evicted when the KV cache is full.
PREFILL_EVERY_PASSES = 8  # Long prompts get a chunk this often, even while targets are always waiting.
DRAFTING_SHARE = 0.8  # Of a target's wait. The rest is left for the reply to reach it.


@dataclass(frozen=True)
class _PendingQuery:
    query: DraftQuery
    requests: dict[str, PoolRequest]
    """Those that want a draft."""
    arrived_at: float
    prepared: int
    """How many of them had their draft ready on arrival."""


_Candidate = tuple[PoolRequest, Continuation]  # For a row in the next pass.


class Batcher:
    def __init__(
        self,
        capacity: DrafterCapacity,
        run: Callable[[Pass], list[Guess]],
        send_reply: Callable[[Hashable, DraftReply], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._capacity, self._run, self._send_reply, self._clock = capacity, run, send_reply, clock
        self._is_head = capacity.state_bytes > 0
        self._allocator = BlockAllocator(capacity.blocks, capacity.block_size)
        self._by_target: dict[Hashable, dict[str, PoolRequest]] = {}
        self._pending: dict[Hashable, _PendingQuery] = {}
        self._decode_pass_s = 0.0  # A moving average.
        self._urgent_passes = 0  # How many passes in a row a target has been waiting for.
        self.passes = 0
        self.answering_s = self.preparing_s = 0.0

    @property
    def requests(self) -> int:
        return sum(map(len, self._by_target.values()))

    @property
    def kv_use(self) -> float:
        return 1 - len(self._allocator.free) / self._allocator.count

    def add_query(self, target: Hashable, query: DraftQuery) -> None:
        """Raises `LinkError` if the query does not follow on from the target's earlier ones."""
        if target in self._pending:
            raise LinkError("the last query has not been answered yet")
        now = self._clock()
        updated = self._update_requests(self._by_target.setdefault(target, {}), query, now)
        wanted = {request_id: request for request_id, request in updated.items() if request.draft_length}
        if query.wait_s > 0:
            begun = [request for request in wanted.values() if request.main.drafted]
            prepared = len(begun) - len(self._unfinished(begun, query.costs))
            self._pending[target] = _PendingQuery(query, wanted, now, prepared)
        else:
            for request in wanted.values():
                self._start_drafting_ahead(request, verified=0)

    def remove_target(self, target: Hashable) -> None:
        self._pending.pop(target, None)
        requests = self._by_target.pop(target, {})
        self._free(requests, list(requests))

    def step(self) -> bool:
        """Sends one reply, or else runs one pass. Returns False if there was nothing to do."""
        began, urgent = self._clock(), []
        for target, pending in list(self._pending.items()):
            needed = self._needed_by(pending)
            if not needed:
                self._reply(target)
                return True  # The caller polls first, since another query may have come meanwhile.
            urgent += needed
        if not urgent:
            self._urgent_passes = 0
            ran = self._run_pass(self._background())
            if ran:
                self.preparing_s += self._clock() - began
            return ran
        self._urgent_passes += 1
        if self._urgent_passes % PREFILL_EVERY_PASSES == 0:
            urgent += [
                (each, each.main) for each in self._active() if each.uncomputed > self._capacity.tokens
            ]
        if self._run_pass(urgent):
            self.answering_s += self._clock() - began
        else:  # None of them has room to go on, so waiting longer would gain nothing.
            for target in list(self._pending):
                self._reply(target)
        return True

    def _update_requests(
        self, requests: dict[str, PoolRequest], query: DraftQuery, now: float
    ) -> dict[str, PoolRequest]:
        """Applies a query to its target's requests, and returns those that it has a job for."""
        updated, last_token = {}, self._capacity.vocabulary - 1
        self._free(requests, query.ended)
        for job in query.jobs:
            if job.start == 0:
                self._free(requests, [job.request])
                requests[job.request] = PoolRequest(self._allocator, query.costs)
            request = requests.get(job.request)
            if request is None or job.start != request.received:
                raise LinkError("a text does not go on from where it stopped")
            if max(job.tokens, default=0) > last_token:  # The target's vocabulary may be larger.
                job.tokens[:] = [min(token, last_token) for token in job.tokens]
            request.extend(job, query.costs)
            request.updated_at = now
            updated[job.request] = request
        if len(requests) > MAX_REQUESTS_PER_TARGET:
            raise LinkError(f"a target may have {MAX_REQUESTS_PER_TARGET} requests here at most")
        return updated

    def _needed_by(self, pending: _PendingQuery) -> list[_Candidate]:
        """The rows that a query still needs. There are none if another pass would miss its deadline."""
        if self._clock() + self._decode_pass_s > pending.arrived_at + DRAFTING_SHARE * pending.query.wait_s:
            return []
        needed = self._unfinished(pending.requests.values(), pending.query.costs)
        return [(each, each.main) for each in sorted(needed, key=lambda each: each.uncomputed)]

    def _unfinished(self, requests: Iterable[PoolRequest], costs: MarginalCosts) -> list[PoolRequest]:
        """The requests whose next draft token is worth keeping the target waiting for."""
        short = [
            request
            for request in requests
            if len(request.main.drafted) < request.draft_length
            and request.uncomputed <= self._capacity.tokens
        ]
        costs = replace(costs, per_row=0.0, per_pass=costs.tokens_per_s * self._decode_pass_s)
        chosen = set(costs.worth_a_pass([request.main.survival for request in short]))
        return [each for row, each in enumerate(short) if row in chosen or not each.main.drafted]

    def _reply(self, target: Hashable) -> None:
        pending = self._pending.pop(target)
        results = {request: request.draft(request_id) for request_id, request in pending.requests.items()}
        drafts = [draft for draft, _ in results.values()]
        self._send_reply(target, DraftReply(drafts, pending.prepared, self._clock() - pending.arrived_at))
        for request, (_, verified) in results.items():
            self._start_drafting_ahead(request, verified)

    def _start_drafting_ahead(self, request: PoolRequest, verified: int) -> None:
        if self._is_head:  # A head cannot: it needs hidden states that the target has yet to compute.
            request.draft_length = 0
        else:
            request.start_draft_at(verified + 1)  # The target adds a bonus token to those that it accepts.
            request.may_branch = True

    def _all(self) -> list[PoolRequest]:
        return [request for requests in self._by_target.values() for request in requests.values()]

    def _active(self) -> list[PoolRequest]:
        cutoff = self._clock() - IDLE_S
        return [request for request in self._all() if request.updated_at > cutoff]

    def _background(self) -> list[_Candidate]:
        """The work for when no target is waiting: the likeliest continuations, and then prefills."""
        active, max_rows, ahead = self._active(), self._capacity.rows_ahead, []
        for request in active:
            if request.draft_length and not request.uncomputed:
                request.branch(min(max_rows // len(active), MAX_BRANCHES))
                continuations = (request.main, *request.branches)
                ahead += [(request, each) for each in continuations if request.is_worth_extending(each)]
        likeliest = heapq.nlargest(max_rows, ahead, key=lambda pair: pair[1].probability * pair[1].survival)
        return likeliest + [(each, each.main) for each in active if each.uncomputed]

    def _run_pass(self, candidates: list[_Candidate]) -> bool:
        """Runs as many of the candidates as fit, in their order. Returns False if none does."""
        token_budget, work = self._capacity.tokens, Pass([], [], [])
        chosen: list[_Candidate] = []
        for request, continuation in self._allocate(candidates):
            if token_budget <= 0 or len(chosen) >= self._capacity.rows:
                break
            row = request.row(continuation, token_budget)
            work.rows.append(row)
            work.tables.append(continuation.blocks)
            if continuation.copy_from is not None:
                work.copies.append((continuation.copy_from, continuation.blocks[continuation.shared_blocks]))
                continuation.copy_from = None
            chosen.append((request, continuation))
            token_budget -= len(row.tokens)
        if not chosen:
            return False
        began = self._clock()
        for (request, continuation), row, guess in zip(chosen, work.rows, self._run(work), strict=True):
            request.advance(continuation, row, guess)
        self.passes += 1
        is_decode = self._capacity.tokens - token_budget <= 2 * len(chosen)
        if is_decode:
            self._decode_pass_s += (self._clock() - began - self._decode_pass_s) / 4
        return True

    def _allocate(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """Returns the candidates that get KV blocks. A full cache frees all branches and idle requests."""
        needing = [request for request, continuation in candidates if continuation is request.main]
        without_room = [request for request in needing if not request.allocate_whole_draft()]
        if without_room:
            in_use = {*self._active(), *needing}
            for request in self._all():
                request.free_branches()
                if request not in in_use:
                    request.evict(keep_tokens=not self._is_head)
            for request in without_room:
                if not request.allocate_whole_draft():  # If each kept its blocks, all could stall together.
                    request.evict(keep_tokens=not self._is_head)
        max_context = self._capacity.reach
        return [
            (request, each) for request, each in candidates if request.allocate_next_pass(each, max_context)
        ]

    @staticmethod
    def _free(requests: dict[str, PoolRequest], request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if request := requests.pop(request_id, None):
                request.evict(keep_tokens=False)
