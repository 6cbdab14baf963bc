"""One deployment's replica count: the load expected when a new replica would be ready, over live capacity.

The functions are pure, and may be called at any interval. Pass each the `Memory` that it last returned.
"""

import math
from typing import NamedTuple

from autoscale.replicas.capacity import capacity_per_s, misses_target
from autoscale.replicas.reports import WINDOW_S, LoadReport, PoolUse
from autoscale.replicas.schedule import minimum_at
from autoscale.replicas.trend import Trend, blend, follow
from configs.schema.policy import Policy

CAPACITY_MEMORY_S = 20.0
QUEUE_CLEARING_S = 300.0  # Replicas that would clear a queue sooner are spare by the time they have started.
REACH = 3  # Capacity is extrapolated, so it is trusted only to shrink a fleet by this factor at a time.
POOL_BUSY = 0.7  # Targets wait for their drafts, so a pool must have slack.


class ReplicaCounts(NamedTuple):
    asked: int
    """The current target count, including replicas that are still starting."""
    ready: int
    queued: float = 0.0
    """Requests that have reached no replica yet."""


class Memory(NamedTuple):
    load: Trend | None = None
    capacity: float | None = None
    short_since_s: float | None = None
    peaks: tuple[tuple[float, int], ...] = ()
    """Each count needed within the scale-down delay, with when it last was. The highest is first."""


class Decision(NamedTuple):
    replicas: int
    minimum: int
    missing_target: bool
    reason: str
    memory: Memory


def decide(
    policy: Policy, memory: Memory, now_s: float, replicas: ReplicaCounts, report: LoadReport | None
) -> Decision:
    """Decides for a model. `report` is its replicas' mean, or None if the reports are missing or stale."""
    if report is None or not replicas.ready:
        return _hold(policy, memory, now_s, replicas)
    arrivals = report.arrivals_per_s * replicas.ready
    load = follow(memory.load, now_s, arrivals, noise=math.sqrt(arrivals / WINDOW_S))
    capacity = capacity_per_s(policy, report) or memory.capacity
    if capacity and memory.capacity and memory.load:
        capacity = blend(memory.capacity, capacity, now_s - memory.load.at_s, CAPACITY_MEMORY_S)
    missing_target = misses_target(policy, report)
    queued = report.waiting * replicas.ready + replicas.queued
    if not arrivals and report.running * replicas.ready + queued < 0.5:
        needed = 0
    elif capacity is None:
        needed = replicas.asked
    else:
        expected = load.highest_within(policy.replica_start_s) + queued / QUEUE_CLEARING_S
        expected = max(expected, policy.burst_factor * load.usual)
        needed = math.ceil(max(expected / capacity / (1 - policy.load_headroom), replicas.ready / REACH))
        if not (report.alone_per_token_s or missing_target):  # Then capacity is a guess, and a low one.
            needed = min(needed, replicas.asked)
    memory = Memory(load, capacity, memory.short_since_s, memory.peaks)
    return _approach(policy, memory, now_s, replicas.asked, needed, missing_target)


def decide_pool(
    policy: Policy, memory: Memory, now_s: float, replicas: ReplicaCounts, report: PoolUse | None
) -> Decision:
    """Decides for a drafter pool. A saturated pool under-reports its load, so it grows in several steps."""
    if report is None or not replicas.ready:
        return _hold(policy, memory, now_s, replicas)
    busy = report.busy * replicas.ready
    load = follow(memory.load, now_s, busy, noise=0.1 * math.sqrt(busy))
    needed = pool_for(load.highest_within(policy.replica_start_s)) if busy else 0
    # A late drafter costs speed, and its targets' own policy answers for that.
    return _approach(policy, memory._replace(load=load), now_s, replicas.asked, needed, missing_target=False)


def pool_for(busy_replicas: float) -> int:
    return math.ceil(busy_replicas / POOL_BUSY)


def _hold(policy: Policy, memory: Memory, now_s: float, replicas: ReplicaCounts) -> Decision:
    """Without metrics, only the bounds or a request with no replica change the count. Delays restart."""
    stranded = not replicas.ready and replicas.queued > 0
    minimum = minimum_at(policy, now_s)
    count = min(max(replicas.asked, minimum, int(stranded)), policy.max_replicas)
    reason = "metrics are missing or stale" if replicas.ready else "no replica is ready"
    return Decision(count, minimum, stranded, reason, Memory(capacity=memory.capacity))


def _approach(
    policy: Policy, memory: Memory, now_s: float, asked: int, needed: int, missing_target: bool
) -> Decision:
    """Scales up after the scale-up delay, and down to the peak need within the scale-down delay."""
    needed = min(needed, policy.max_replicas)
    earlier = memory.peaks or ((now_s, asked),)
    since_s = now_s - policy.scale_down_delay_s
    peaks = (*[peak for peak in earlier if peak[1] > needed and peak[0] > since_s], (now_s, needed))
    short_since_s = None
    if needed > asked:
        short_since_s = now_s if memory.short_since_s is None else min(memory.short_since_s, now_s)
        due = now_s - short_since_s >= policy.scale_up_delay_s
        count, reason = (needed, "the load needs more") if due else (asked, "waiting to scale up")
    else:
        count = min(asked, peaks[0][1])
        reason = "waiting to scale down" if count > needed else "enough for the load"
    minimum = minimum_at(policy, now_s)
    if count < minimum:
        count, reason = minimum, "at the minimum"
    elif count >= policy.max_replicas:
        count, reason = policy.max_replicas, "at the maximum"
    memory = Memory(memory.load, memory.capacity, short_since_s, peaks)
    return Decision(count, minimum, missing_target, reason, memory)
