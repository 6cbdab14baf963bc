"""A simulated drafter pool: replicas of one GPU, scaled on their own load."""

from autoscale.replicas import Claim, Memory, PoolUse, ReplicaCounts, decide_pool
from autoscale.simulation.replica_set import ReplicaSet
from configs.schema.policy import Policy


class SimulatedPool:
    def __init__(self, policy: Policy, replicas: int) -> None:
        self.replica_set = ReplicaSet(replicas, policy.replica_start_s)
        self._policy = policy
        self._memory = Memory()
        self._demand = 0.0

    def advance(self, demand: float) -> float:
        """Takes how many replicas the targets would keep busy, and gives the share of drafts that come."""
        self.replica_set.advance()
        self._demand = demand if demand > 1e-9 else 0.0
        return min(self.replica_set.ready / self._demand, 1.0) if self._demand else 1.0

    def claim(self, now_s: float) -> Claim:
        asked, ready = self.replica_set.asked, self.replica_set.ready
        use = PoolUse(min(self._demand / ready, 1.0)) if ready else None
        replicas = ReplicaCounts(asked, ready, queued=0 if ready else self._demand)
        wanted, minimum, missing_target, _, self._memory = decide_pool(
            self._policy, self._memory, now_s, replicas, use
        )
        return Claim(self._policy.priority, 1, asked, wanted, minimum, missing_target)
