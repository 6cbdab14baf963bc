"""A target's view of its pool: which tokens the pool has, and whether to ask it for drafts in this step."""

import time
from collections.abc import Sequence
from dataclasses import replace

from autoscale.speculation.marginal import MarginalCosts
from serve.link import wire
from serve.link.connection import Address, Link
from serve.protocol.drafts import Draft, Job
from serve.protocol.reports import LinkState

MAX_BACKOFF_STEPS = 256
AVERAGED_QUERIES = 8


class PoolClient:
    def __init__(self, vocabulary: int) -> None:
        self.sent: dict[str, int] = {}
        """How many tokens of each request the pool has."""
        self.delivered = 1.0
        """The share of drafts that came in time, as a moving average."""
        self._vocabulary = vocabulary
        self._link: Link | None = None
        self._ended: list[str] = []
        self._backoff_steps = self._next_backoff_steps = 0
        self._counts = LinkState()

    @property
    def drafter(self) -> wire.DrafterInfo | None:
        """What the pool said of its drafter. None unless the link is open."""
        return self._link.drafter if self._link and self._link.is_open else None

    @property
    def is_ready(self) -> bool:
        return self._link is not None and self._link.is_ready and not self._backoff_steps

    def connect(self, address: Address) -> None:
        if self._link:
            self._link.close("it was replaced")
        self._link, self.sent, self._ended = Link(address), {}, []
        self.delivered = 1.0
        self._backoff_steps = self._next_backoff_steps = 0

    def state(self) -> LinkState:
        if self._link is None:
            return replace(self._counts, problem="none has been found yet")
        self._link.check_for_disconnect()
        return replace(self._counts, connected=self._link.is_open, problem=self._link.problem)

    def forget(self, request: str) -> None:
        if self.sent.pop(request, None) is not None:
            self._ended.append(request)

    def tick(self) -> None:
        """Call it once a step. It counts down the backoff, and tells the pool which requests have ended."""
        self._backoff_steps = max(self._backoff_steps - 1, 0)
        if self._ended and self._link and self._link.is_ready:
            self.tell([], MarginalCosts.free())

    def tell(self, jobs: list[Job], costs: MarginalCosts) -> None:
        """Has the pool prefill and draft ahead, without waiting for it."""
        assert self._link
        self._link.send(self._query(jobs, costs, 0.0))

    def ask(self, jobs: list[Job], costs: MarginalCosts, wait_s: float) -> list[Draft]:
        """Returns a draft for each job that wants one, within `wait_s`. A draft that is late is empty."""
        assert self._link
        counts, began, drafts = self._counts, time.perf_counter(), {}
        reply = self._link.send(self._query(jobs, costs, wait_s))
        round_trip_s = time.perf_counter() - began
        if reply and (fault := self._fault_in(reply, jobs)):
            self._link.close(f"it sent {fault}")
        elif reply:
            drafts = {draft.request: draft for draft in reply.drafts if draft.tokens}
            counts.answers += 1
            counts.round_trip_s += round_trip_s
            counts.link_s += max(round_trip_s - reply.working_s, 0.0)
            counts.drafts += len(drafts)
            counts.prepared_drafts += reply.prepared
        if not drafts and round_trip_s > wait_s / 2:
            counts.deadline_misses += 1
            self._back_off()
        else:
            self._backoff_steps = 0
            self._next_backoff_steps //= 2
        wanted = [job.request for job in jobs if job.length]
        self.delivered += (len(drafts) / max(len(wanted), 1) - self.delivered) / AVERAGED_QUERIES
        return [drafts.get(request) or Draft(request, [], []) for request in wanted]

    def _back_off(self) -> None:
        """Without this, a pool that is always late would cost a whole wait in every step."""
        self._backoff_steps = self._next_backoff_steps
        self._next_backoff_steps = min(2 * self._backoff_steps + 2, MAX_BACKOFF_STEPS)

    def _query(self, jobs: list[Job], costs: MarginalCosts, wait_s: float) -> wire.DraftQuery:
        ended, self._ended = self._ended, []
        self.sent |= {job.request: job.start + len(job.tokens) for job in jobs}
        return wire.DraftQuery(jobs, ended, costs, wait_s)

    def _fault_in(self, reply: wire.DraftReply, jobs: Sequence[Job]) -> str | None:
        """Says what is wrong with a reply, if anything. The first three faults would crash the engine."""
        lengths = {job.request: job.length for job in jobs}
        for draft in reply.drafts:
            if draft.request not in lengths:
                return "a draft that was not asked for"
            if len(draft.tokens) > lengths[draft.request]:
                return "a draft that is too long"
            if draft.tokens and not (min(draft.tokens) >= 0 and max(draft.tokens) < self._vocabulary):
                return "a token outside the vocabulary"
            if len(draft.confidences) != len(draft.tokens):
                return "confidences that do not match its tokens"
        if not (0 <= reply.prepared <= len(reply.drafts) and reply.working_s >= 0):
            return "impossible counts"
        return None
