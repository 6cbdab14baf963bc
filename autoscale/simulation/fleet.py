"""Runs a fleet through its traces, asking for a decision at every tick."""

from collections.abc import Callable, Iterator, Sequence
from zoneinfo import ZoneInfo

from autoscale.replicas import Claim, Memory, decide, pool_for, share
from autoscale.simulation.deployment import Deployment, Service
from autoscale.simulation.outcome import SimulationResult
from autoscale.simulation.sizing import sized
from autoscale.simulation.traces import TICK_S

_POOL = " (pool)"  # No model's name has brackets.

Autoscaler = Callable[[float, Deployment], Claim]
"""Takes the time, and says what the deployment should have."""


class ByPolicy:
    """The product's autoscaler."""

    def __init__(self) -> None:
        self._memory = Memory()

    def __call__(self, now_s: float, deployment: Deployment) -> Claim:
        service, replicas = deployment.service, deployment.replicas
        wanted, minimum, missing_target, _, self._memory = decide(
            service.policy, self._memory, now_s, replicas, deployment.report()
        )
        return Claim(
            service.policy.priority, service.gpus_each, replicas.asked, wanted, minimum, missing_target
        )


def simulate(
    services: Sequence[Service],
    gpus: int | None = None,
    seed: int = 0,
    autoscaler: Callable[[], Autoscaler] = ByPolicy,
) -> list[SimulationResult]:
    """`gpus` is the cluster's size, if it has a limit. Models begin with what their load needs."""
    start, zone = services[0].trace.start, ZoneInfo(services[0].policy.timezone)
    began_s = start.replace(tzinfo=start.tzinfo or zone).timestamp()
    counts = _granted({name: claim for each in services for name, claim in _opening_claims(each)}, gpus)
    fleet = [
        (Deployment(each, counts[each.name], counts.get(each.name + _POOL, 0), seed + index), autoscaler())
        for index, each in enumerate(services)
    ]
    for tick in range(1, min(len(service.trace.requests_per_s) for service in services) + 1):
        now_s, claims = began_s + tick * TICK_S, {}
        for deployment, scaler in fleet:
            deployment.advance()
            claims[deployment.service.name] = scaler(now_s, deployment)
            if deployment.pool:
                claims[deployment.service.name + _POOL] = deployment.pool.claim(now_s)
        counts = _granted(claims, gpus)
        for deployment, _ in fleet:
            if (count := counts[deployment.service.name]) != deployment.replica_set.asked:
                deployment.resize(count)
            if deployment.pool:
                deployment.pool.replica_set.resize(counts[deployment.service.name + _POOL])
    return [SimulationResult.of(deployment) for deployment, _ in fleet]


def _granted(claims: dict[str, Claim], gpus: int | None) -> dict[str, int]:
    return {name: claim.wanted for name, claim in claims.items()} if gpus is None else share(claims, gpus)


def _opening_claims(service: Service) -> Iterator[tuple[str, Claim]]:
    policy, trace = service.policy, service.trace
    rate = float(trace.requests_per_s[0])
    acceptance = None if trace.acceptance is None else round(float(trace.acceptance[0]), 2)
    sizing = sized(service.engine, policy, rate, acceptance) if rate else None
    needed = sizing.replicas if sizing else policy.max_replicas if rate else 0
    wanted = min(max(needed, policy.min_replicas), policy.max_replicas)
    yield service.name, Claim(policy.priority, service.gpus_each, 0, wanted, policy.min_replicas, False)
    if service.pool_busy:
        busy = wanted * service.pool_busy(sizing.batch, sizing.pace.k) if sizing else 0
        pool = service.pool_rules
        wanted = min(max(pool_for(busy), pool.min_replicas), pool.max_replicas)
        yield service.name + _POOL, Claim(pool.priority, 1, 0, wanted, pool.min_replicas, False)
