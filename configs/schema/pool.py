"""A model's pool, described as a model of its own, so that it is checked, sized and placed like one."""

import hashlib
import json
from collections.abc import Iterable

from configs.schema.fleet import Model, PoolSettings, Speculation
from configs.schema.methods import METHODS
from configs.schema.policy import Policy

_SHARED_WITH_TARGET = ("dtype", "trust_remote_code")
_OF_THE_CHECKPOINT = ("revision", "code_revision")


class PoolModel(Model):
    """Its `model` is never run, and only gives the shapes: a head's target, or else the drafter."""


def pool_model(model: Model) -> PoolModel | None:
    """The model's pool, or None if it has no separate drafter."""
    speculation = model.speculation
    if not (speculation and speculation.is_separate and speculation.drafter):
        return None
    pool, is_head = _pool(model), METHODS[speculation.method].reads_hidden_states
    engine = {key: value for key, value in model.engine.items() if key in _SHARED_WITH_TARGET}
    source = model.engine if is_head else speculation.engine
    engine |= {key: value for key, value in source.items() if key in _OF_THE_CHECKPOINT}
    drafting = {"method": speculation.method, "drafter": speculation.drafter, "engine": speculation.engine}
    return PoolModel.model_construct(
        name="pool",
        model=model.model if is_head else speculation.drafter,
        accelerator=pool.accelerator or model.accelerator,
        tensor_parallel=pool.tensor_parallel,
        engine=engine | pool.engine,
        env=pool.env,
        speculation=Speculation.model_construct(None, **drafting, max_k=1),
    )


def pool_replicas(model: Model) -> int:
    """How many replicas the pool starts with: `replicas`, or its policy's minimum but at least one."""
    pool = _pool(model)
    return max(pool.autoscale.min_replicas, 1) if pool.autoscale else pool.replicas


def pool_policy(model: Model) -> Policy | None:
    return _pool(model).autoscale


def _pool(model: Model) -> PoolSettings:
    return (model.speculation and model.speculation.pool) or PoolSettings()


def pool_cores(model: Model) -> int:
    """The cores that a target on a CPU leaves to its pool: one for each rank."""
    pool = pool_model(model)
    return pool.tensor_parallel * pool_replicas(model) if pool and pool.on_cpu and model.on_cpu else 0


def pool_name(model: Model) -> str | None:
    """Models whose drafters and `pool` sections agree get the same name, and so share one pool."""
    if (pool := pool_model(model)) is None:
        return None
    described = json.dumps([pool.model_dump(), _pool(model).replicas], sort_keys=True)
    return f"pool-{hashlib.sha256(described.encode()).hexdigest()[:12]}"


def every_replica(models: Iterable[Model]) -> list[Model]:
    """One entry for each engine that these models start with: theirs, and their pools'."""
    models = list(models)
    pools = {
        pool_name(model): [pool] * pool_replicas(model) for model in models if (pool := pool_model(model))
    }
    targets = [model for model in models for _ in range(max(model.min_replicas, 1))]
    return [*targets, *(replica for replicas in pools.values() for replica in replicas)]
