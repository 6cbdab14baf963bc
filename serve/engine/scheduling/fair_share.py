"""Shares the batch between tenants. vLLM alone takes requests in the order of their arrival.

The next free slot goes to the interactive tenant that runs the fewest requests. Batch tenants get what is
left, and are preempted as soon as an interactive request needs their slot, their KV cache or their adapter's.
"""

import time
from collections import Counter
from itertools import islice

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import FCFSRequestQueue, SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from serve.engine.grammars.pacing import skip_next_step
from serve.engine.patches.install import patch
from serve.engine.tenants import is_batch, tenant_of

PATIENCE_S = 5.0  # How long a tenant waits for a slot before an equal that has more than its share gives one.
STEPS_PER_PAUSE = 5  # Batch requests sit out at most one step in this many, so that throughput stays high.

Claimant = tuple[bool, str]
"""Whether it has batch priority, and its tenant."""


class FairShare:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        patch(scheduler, "waiting", FCFSRequestQueue())  # `_sort` applies vLLM's policy within each tenant.
        self._by_priority = scheduler.policy == SchedulingPolicy.PRIORITY
        self._requests: Counter[Claimant] = Counter()
        self._last_served: dict[Claimant, int] = {}
        self._is_sorted = True
        self._holds_batch = False
        self._preempted: set[str] = set()
        self._first: Request | None = None
        self._stuck_steps = 0  # In a row, in which the first in the queue had a slot and could not start.
        self._paused_step = -STEPS_PER_PAUSE

    def add(self, request: Request) -> None:
        self._requests[_claimant(request)] += 1
        self._is_sorted = False

    def forget(self, request: Request) -> None:
        claimant = _claimant(request)
        self._requests[claimant] -= 1
        self._last_served[claimant] = self._scheduler.current_step
        if self._requests[claimant] <= 0:
            del self._requests[claimant], self._last_served[claimant]
        self._is_sorted = False

    def before_scheduling(self) -> None:
        scheduler, is_shared = self._scheduler, len(self._requests) > 1
        self._holds_batch, self._preempted, self._first = False, set(), None
        if not self._is_sorted and (is_shared or self._by_priority):
            self._sort()
        if not is_shared:
            return
        ready = list(filter(_is_ready, islice(scheduler.waiting, scheduler.max_num_active_reqs)))
        if ready:
            self._make_room(ready)
        prefilling = [*ready[:1], *(each for each in scheduler.running if each.is_prefill_chunk)]
        if not all(map(is_batch, prefilling)):
            self._hold_batch()

    def may_start(self, request: Request) -> bool:
        return request.request_id not in self._preempted and not (self._holds_batch and is_batch(request))

    def after_scheduling(self, scheduled: SchedulerOutput) -> None:
        if scheduled.preempted_req_ids:
            self._is_sorted = False
        first = self._first
        is_stuck = (
            first is not None
            and first.status != RequestStatus.RUNNING
            and not (scheduled.scheduled_new_reqs or scheduled.scheduled_cached_reqs.resumed_req_ids)
            and not any(each.is_prefill_chunk and not is_batch(each) for each in self._scheduler.running)
        )
        self._stuck_steps = self._stuck_steps + 1 if is_stuck else 0

    def _sort(self) -> None:
        """vLLM starts the queue's first request next, and preempts the last that runs when it lacks cache."""
        scheduler, self._is_sorted = self._scheduler, True
        scheduler.running.sort(key=is_batch)
        ahead, turns = Counter(map(_claimant, scheduler.running)), {}
        for request in sorted(scheduler.waiting) if self._by_priority else scheduler.waiting:
            claimant = _claimant(request)
            turns[request] = is_batch(request), ahead[claimant], self._last_served.get(claimant, -1)
            ahead[claimant] += 1
        scheduler.waiting.clear()
        scheduler.waiting.extend(sorted(turns, key=turns.__getitem__))

    def _make_room(self, ready: list[Request]) -> None:
        scheduler = self._scheduler
        running = Counter(map(_claimant, scheduler.running))
        free = scheduler.max_num_active_reqs - len(scheduler.running)
        if free > 0 and self._stuck_steps:  # It lacks cache, or room for its adapter. How much is not known.
            for _ in range(min(self._stuck_steps, len(scheduler.running))):
                self._preempt_for(ready[0], running)
        for place, request in enumerate(ready):
            if place >= free and not self._preempt_for(request, running):
                break
            running[_claimant(request)] += 1
        self._first = ready[0] if free > 0 or self._preempted else None
        if self._preempted:
            self._sort()

    def _preempt_for(self, request: Request, running: Counter[Claimant]) -> bool:
        """Preempts the newest request of the tenant with the weakest claim, if `request` has a better one."""
        scheduler, own = self._scheduler, _claimant(request)
        weakest = max(+running, key=lambda each: (each[0], running[each]), default=own)
        if weakest[0] == own[0]:
            has_waited = time.time() - request.arrival_time > PATIENCE_S
            if not (has_waited and running[weakest] > running[own] + 1):
                return False
        elif is_batch(request):
            return False
        victim = next((each for each in reversed(scheduler.running) if _claimant(each) == weakest), None)
        if victim is None:
            return False
        scheduler.running.remove(victim)
        scheduler._preempt_request(victim, time.monotonic(), scheduler.requires_kv_delivery)
        self._preempted.add(victim.request_id)
        running[weakest] -= 1
        return True

    def _hold_batch(self) -> None:
        """An interactive request awaits its first token, which whatever shares its step would delay."""
        scheduler, self._holds_batch = self._scheduler, True
        pauses = scheduler.current_step >= self._paused_step + STEPS_PER_PAUSE
        if pauses:
            self._paused_step = scheduler.current_step
        for request in filter(is_batch, scheduler.running):
            if pauses or request.is_prefill_chunk:
                skip_next_step(scheduler, request)


def _claimant(request: Request) -> Claimant:
    return is_batch(request), tenant_of(request)


def _is_ready(request: Request) -> bool:
    if request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
        return request.structured_output_request.grammar is not None
    return request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)
