"""Ranks ways to serve a load by the GPUs that they need."""

from collections.abc import Iterable
from dataclasses import dataclass

from autoscale.replicas import pool_for
from autoscale.simulation.estimated import EstimatedEngine
from autoscale.simulation.sizing import sized
from configs.schema.policy import Policy


@dataclass(frozen=True)
class Candidate:
    method: str | None
    drafter: str | None
    engine: EstimatedEngine


@dataclass(frozen=True)
class Layout:
    gpus: int
    tensor_parallel: int
    method: str | None
    drafter: str | None
    placement: str | None
    replicas: int
    pool_replicas: int
    k: float
    batch: float
    first_token_ms: float
    per_token_ms: float
    """Like `first_token_ms`, the mean."""
    attainment: float


def ranked(
    candidates: Iterable[Candidate], policy: Policy, requests_per_s: float, acceptance: float | None
) -> list[Layout]:
    """The layouts that meet the targets, fewest GPUs first. Ties go to no pool, then to the faster."""
    layouts = filter(None, (_layout(each, policy, requests_per_s, acceptance) for each in candidates))
    return sorted(layouts, key=lambda each: (each.gpus, each.pool_replicas > 0, each.per_token_ms))


def _layout(
    candidate: Candidate, policy: Policy, requests_per_s: float, acceptance: float | None
) -> Layout | None:
    engine = candidate.engine
    sizing = sized(engine, policy, requests_per_s, acceptance)
    if sizing is None or (engine.drafter and not sizing.pace.k):  # An unused drafter is no plan of its own.
        return None
    pool = pool_for(sizing.replicas * engine.pool_busy(sizing.batch, sizing.pace.k))
    return Layout(
        gpus=sizing.replicas * engine.ranks + pool,
        tensor_parallel=engine.ranks,
        method=candidate.method,
        drafter=candidate.drafter,
        placement=("separate" if engine.drafter.separate else "colocated") if engine.drafter else None,
        replicas=sizing.replicas,
        pool_replicas=pool,
        k=sizing.pace.k,
        batch=sizing.batch,
        first_token_ms=1000 * sizing.pace.first_token_s(sizing.batch),
        per_token_ms=1000 * sizing.pace.per_token_s(sizing.batch),
        attainment=sizing.attainment,
    )
