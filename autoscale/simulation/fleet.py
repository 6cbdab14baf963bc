"""Runs a fleet through its traces, asking for a decision at every tick."""

import math
from collections.abc import Callable, Sequence
from zoneinfo import ZoneInfo

from autoscale.replicas import Claim, Memory, decide, share
from autoscale.simulation.deployment import Deployment, Service
from autoscale.simulation.outcome import Outcome
from autoscale.simulation.sizing import sized
from autoscale.simulation.traces import TICK_S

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
) -> list[Outcome]:
    """`gpus` is the cluster's size, if it has a limit. Models begin with what their load needs."""
    start, zone = services[0].trace.start, ZoneInfo(services[0].policy.timezone)
    began_s = start.replace(tzinfo=start.tzinfo or zone).timestamp()
    counts = _granted({service.name: _opening_claim(service) for service in services}, gpus)
    fleet = [
        (Deployment(service, counts[service.name], seed + index), autoscaler())
        for index, service in enumerate(services)
    ]
    for tick in range(1, min(len(service.trace.requests_per_s) for service in services) + 1):
        claims = {}
        for deployment, scaler in fleet:
            deployment.advance()
            claims[deployment.service.name] = scaler(began_s + tick * TICK_S, deployment)
        counts = _granted(claims, gpus)
        for deployment, _ in fleet:
            if counts[deployment.service.name] != claims[deployment.service.name].held:
                deployment.resize(counts[deployment.service.name])
    return [Outcome.of(deployment) for deployment, _ in fleet]


def _granted(claims: dict[str, Claim], gpus: int | None) -> dict[str, int]:
    return {name: claim.wanted for name, claim in claims.items()} if gpus is None else share(claims, gpus)


def _opening_claim(service: Service) -> Claim:
    policy, trace = service.policy, service.trace
    rate = float(trace.requests_per_s[0])
    acceptance = None if trace.acceptance is None else round(float(trace.acceptance[0]), 2)
    sizing = sized(service.engine, policy, rate, acceptance) if rate else None
    needed = sizing.replicas if sizing else math.inf if rate else 0
    wanted = int(min(max(needed, policy.min_replicas), policy.max_replicas))
    return Claim(policy.priority, service.gpus_each, 0, wanted, policy.min_replicas, missing_target=False)
