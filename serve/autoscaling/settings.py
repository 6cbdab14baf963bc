"""What Serve is told about how many replicas each deployment should have."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from autoscale.replicas import WINDOW_S
from configs.models.memory import GIB, cpu_bytes
from configs.schema.fleet import Model
from configs.schema.policy import MAX_REPLICAS, Policy
from configs.schema.pool import pool_model, pool_name, pool_policy, pool_replicas
from serve.autoscaling.scaler import Terms

Options = dict[str, Any]


def by_policy(
    policy: Policy, model: Model, is_pool: bool, version: str, fixed: dict[str, int] | None
) -> Options:
    terms = Terms(
        policy=policy,
        is_pool=is_pool,
        version=version,
        accelerator=model.accelerator or "gpu",
        units=_units(model),
        fixed=fixed,
    )
    return _following("FollowPolicy", terms.model_dump(mode="json"), policy.min_replicas, policy.max_replicas)


def exactly(replicas: int) -> Options:
    """Not `num_replicas`: a replica that starts under that never reports its load, even to a later policy."""
    return {"autoscaling_config": _between(replicas, replicas)}


def on_every_node(each: int) -> Options:
    return _following("OnEveryNode", {"each": each}, each, MAX_REPLICAS) | {"max_replicas_per_node": each}


def held_without_policy(models: Sequence[Model]) -> dict[str, int]:
    """What the deployments of a fixed size take, by accelerator. Empty if nothing autoscales."""
    if not any(model.autoscale or pool_policy(model) for model in models):
        return {}
    pools = {pool_name(model): model for model in reversed(models) if pool_name(model)}
    engines = [(model, 1) for model in models if not model.autoscale]
    engines += [
        (pool, pool_replicas(model))
        for model in pools.values()
        if (pool := pool_model(model)) and not pool_policy(model)
    ]
    held: Counter[str] = Counter()
    for engine, replicas in engines:
        held[engine.accelerator or "gpu"] += replicas * _units(engine)
    return dict(held)


def _units(model: Model) -> int:
    return math.ceil(cpu_bytes(model) / GIB) if model.on_cpu else model.gpus


def _following(policy: str, arguments: Options, least: int, most: int) -> Options:
    named = {"policy_function": f"serve.autoscaling.policies:{policy}", "policy_kwargs": arguments}
    return {"autoscaling_config": _between(least, most) | {"policy": named}}


def _between(least: int, most: int) -> Options:
    return {
        "min_replicas": least,
        "max_replicas": most,
        "upscale_delay_s": 0,  # The policy has delays of its own.
        "downscale_delay_s": 0,
        "look_back_period_s": 1.5 * WINDOW_S,
    }
