"""What a target's engine knows of its pool: what it has sent, and whether asking is worth the wait."""

import time
from collections.abc import Sequence
from dataclasses import replace

from autoscale.speculation.marginal import MarginalCosts
from serve.link import wire
from serve.link.connection import Address, Link
from serve.protocol.drafts import Draft, Job
from serve.protocol.reports import LinkState

LONGEST_REST_STEPS = 256
MEMORY_ASKS = 8


class PoolClient:
    def __init__(self, vocabulary: int) -> None:
        self.sent: dict[str, int] = {}
        """How many tokens of each request the pool has."""
        self.delivered = 1.0
        """The share of drafts that have lately come in time."""
        self._vocabulary = vocabulary
        self._link: Link | None = None
        self._ended: list[str] = []
        self._rest_steps = self._next_rest_steps = 0
        self._counts = LinkState()

    @property
    def welcome(self) -> wire.Welcome | None:
        """None unless the link is open."""
        return self._link.welcome if self._link and self._link.is_open else None

    @property
    def is_ready(self) -> bool:
        return self._link is not None and self._link.is_ready and not self._rest_steps

    def connect(self, address: Address) -> None:
        if self._link:
            self._link.close("it was replaced")
        self._link, self.sent, self._ended = Link(address), {}, []
        self.delivered = 1.0
        self._rest_steps = self._next_rest_steps = 0

    def state(self) -> LinkState:
        if self._link:
            self._link.notice_a_hang_up()
        problem = self._link.problem if self._link else "none has been found yet"
        return replace(self._counts, connected=self.welcome is not None, problem=problem)

    def forget(self, request: str) -> None:
        if self.sent.pop(request, None) is not None:
            self._ended.append(request)

    def tick(self) -> None:
        """Call it every step."""
        self._rest_steps = max(self._rest_steps - 1, 0)
        if self._ended and self._link and self._link.is_ready:
            self.tell([], MarginalCosts.free())

    def tell(self, jobs: list[Job], costs: MarginalCosts) -> None:
        """Have the pool read and prepare, and wait for nothing."""
        assert self._link
        self._link.send(self._ask_for(jobs, costs, 0.0))

    def ask(self, jobs: list[Job], costs: MarginalCosts, wait_s: float) -> list[Draft]:
        """A draft for each job, which is empty if it is late. It waits no longer than `wait_s`."""
        assert self._link
        counts, began, drafts = self._counts, time.perf_counter(), {}
        answer = self._link.send(self._ask_for(jobs, costs, wait_s))
        round_trip_s = time.perf_counter() - began
        if answer and (fault := self._fault_in(answer, jobs)):
            self._link.close(f"it sent {fault}")
        elif answer:
            drafts = {draft.request: draft for draft in answer.drafts if draft.tokens}
            counts.answers += 1
            counts.round_trip_s += round_trip_s
            counts.link_s += max(round_trip_s - answer.working_s, 0.0)
            counts.drafts += len(drafts)
            counts.prepared_drafts += answer.prepared
        late = not drafts and round_trip_s > wait_s / 2
        counts.deadline_misses += late
        # A pool that is always late would otherwise cost a whole wait in every step.
        rest = self._next_rest_steps
        self._next_rest_steps = min(2 * rest + 2, LONGEST_REST_STEPS) if late else rest // 2
        self._rest_steps = rest if late else 0
        wanted = [job.request for job in jobs if job.length]
        self.delivered += (len(drafts) / max(len(wanted), 1) - self.delivered) / MEMORY_ASKS
        return [drafts.get(request) or Draft(request, [], []) for request in wanted]

    def _ask_for(self, jobs: list[Job], costs: MarginalCosts, wait_s: float) -> wire.Ask:
        ended, self._ended = self._ended, []
        self.sent |= {job.request: job.start + len(job.tokens) for job in jobs}
        return wire.Ask(jobs, ended, costs, wait_s)

    def _fault_in(self, answer: wire.Answer, jobs: Sequence[Job]) -> str | None:
        """Any of the first three would kill the engine's step."""
        lengths = {job.request: job.length for job in jobs}
        for draft in answer.drafts:
            if draft.request not in lengths:
                return "a draft that was not asked for"
            if len(draft.tokens) > lengths[draft.request]:
                return "a draft that is too long"
            if draft.tokens and not (min(draft.tokens) >= 0 and max(draft.tokens) < self._vocabulary):
                return "a token outside the vocabulary"
            if len(draft.confidences) != len(draft.tokens):
                return "confidences that do not match its tokens"
        if not (0 <= answer.prepared <= len(answer.drafts) and answer.working_s >= 0):
            return "impossible counts"
        return None
