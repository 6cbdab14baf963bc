"""The replica policy: how many replicas each model and each drafter pool should have."""

from autoscale.replicas.capacity import alone_per_token_s, capacity_per_s
from autoscale.replicas.decision import Decision, Memory, ReplicaCounts, decide, decide_pool, pool_for
from autoscale.replicas.reports import WINDOW_S, LoadReport, PoolUse, mean_report
from autoscale.replicas.sharing import Claim, share

__all__ = [
    "WINDOW_S",
    "Claim",
    "Decision",
    "LoadReport",
    "Memory",
    "PoolUse",
    "ReplicaCounts",
    "alone_per_token_s",
    "capacity_per_s",
    "decide",
    "decide_pool",
    "mean_report",
    "pool_for",
    "share",
]
