"""One deployment's replica count, from the load that its replicas report to Serve."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel
from ray.exceptions import RayError
from ray.serve.config import AutoscalingContext

from autoscale.replicas import (
    Claim,
    Decision,
    LoadReport,
    Memory,
    PoolUse,
    ReplicaCounts,
    decide,
    decide_pool,
    mean_report,
)
from configs.schema.policy import Policy
from serve.autoscaling import board
from serve.protocol.reports import Scaling
from serve.state import live_state

PERIOD_S = 1.0
WAKE_LASTS_S = 10.0
R = TypeVar("R", LoadReport, PoolUse)


class Terms(BaseModel):
    """What a deployment's policy is told when it is deployed."""

    policy: Policy
    is_pool: bool
    version: str
    accelerator: str
    units: int
    """What a replica takes: GPUs, or on a CPU GiB of memory."""
    fixed: dict[str, int] | None
    """What the fleet's deployments without a policy take, by accelerator. None if the cluster can grow."""


class Scaler:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._memory = Memory()
        self._decided_s = self._woken_s = 0.0
        self._wake_signal: str | None = None
        self._published: Scaling | None = None

    def replicas(self, context: AutoscalingContext) -> int:
        asked: int = context.target_num_replicas
        if abs(context.current_time - self._decided_s) >= PERIOD_S:
            self._decided_s = context.current_time
            with contextlib.suppress(RayError):  # Without the cluster's state, the count holds.
                return self._decide(context, asked)
        return asked

    def _decide(self, context: AutoscalingContext, asked: int) -> int:
        terms, name, now_s = self._terms, context.app_name, context.current_time
        ready = context.current_num_replicas
        if self._published is None:
            self._published = live_state.scaling(name).read()
            self._wake_signal = live_state.wake_signal(name).read()
        # A new version starts once even if it may scale to zero, so that its mistakes show at once.
        proven = self._published.proven if self._published else ""
        if ready:
            proven = terms.version
        is_awaited = not ready and (proven != terms.version or self._was_woken(name, now_s))
        decision = self._decision(context, ReplicaCounts(asked, ready, queued=1 if is_awaited else 0))
        self._memory = decision.memory
        claim = Claim(
            terms.policy.priority,
            terms.units,
            asked,
            decision.replicas,
            decision.minimum,
            decision.missing_target,
        )
        granted = decision.replicas  # A replica that finds no room makes Ray's autoscaler add a pod.
        if terms.fixed is not None:
            granted = board.grant(name, terms.accelerator, claim, terms.fixed, now_s)
        granted = max(granted, terms.policy.min_replicas)
        capacity = self._memory.capacity and float(f"{self._memory.capacity:.2g}")
        reason = decision.reason if granted >= decision.replicas else "the cluster has no room for more"
        scaling = Scaling(decision.replicas, granted, reason, capacity, proven)
        if scaling != self._published:
            live_state.scaling(name).write(scaling)
            self._published = scaling
        return granted

    def _decision(self, context: AutoscalingContext, replicas: ReplicaCounts) -> Decision:
        policy, now_s, metrics = self._terms.policy, context.current_time, context.raw_metrics or {}
        if self._terms.is_pool:
            use = mean_report(_latest(PoolUse, metrics), replicas.ready, now_s)
            return decide_pool(policy, self._memory, now_s, replicas, use)
        report = mean_report(_latest(LoadReport, metrics), replicas.ready, now_s)
        return decide(policy, self._memory, now_s, replicas, report)

    def _was_woken(self, name: str, now_s: float) -> bool:
        signal = live_state.wake_signal(name).read()
        if signal != self._wake_signal:
            self._wake_signal, self._woken_s = signal, now_s
        return now_s - self._woken_s < WAKE_LASTS_S


def _latest(
    kind: type[R], metrics: Mapping[str, Mapping[object, Sequence[Any]]]
) -> Iterator[tuple[float, R]]:
    for replica in metrics.get(kind._fields[0], ()):
        series = [metrics.get(field, {}).get(replica) for field in kind._fields]
        points = [each[-1] for each in series if each]
        if len(points) == len(series):
            yield points[0].timestamp, kind(*(point.value for point in points))
