"""A fleet as Ray Serve applications: one for each model, so that changing one restarts no other.

A deployment's replicas are replaced only when its version changes. All else travels in `user_config`.
Neither holds a secret: see `replica_config`.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ray import serve

from configs.models.snapshots import portable
from configs.schema.fleet import QUEUE_LIMIT, Fleet, Model
from configs.schema.pool import pool_model, pool_name, pool_policy, pool_replicas
from serve.autoscaling.settings import by_policy, exactly, held_without_policy, on_every_node
from serve.gateway import deployment as gateway
from serve.gateway.model_handle import TARGET_DEPLOYMENT, application_name
from serve.pool.deployment import POOL_DEPLOYMENT, PoolReplica
from serve.protocol.endpoint import GATEWAY_APPLICATION, GATEWAY_DEPLOYMENT, Listener
from serve.ray import environment, placement
from serve.ray.deployments import needing, versioned
from serve.replica.deployment import Target, live_settings
from serve.state import replica_config

MAX_ONGOING_REQUESTS = 4 * QUEUE_LIMIT  # A replica bounds its own queue, so Serve holds nothing back.
DRAIN_S = 600

# The grammar sandbox is a fork of its replica, and uses no gRPC. gRPC's handlers would hang its own forks.
_NO_GRPC_AFTER_FORK = {"GRPC_ENABLE_FORK_SUPPORT": "0"}
_QUIET = {"enable_access_log": False}
# The settings that running replicas can change, and that are therefore left out of a version.
_LIVE: dict[str, Any] = {
    **dict.fromkeys(("autoscale", "max_queue", "frozen_after_s"), True),
    "speculation": {"k", "lookup", "pool"},
}


def gateways_for(fleet: Fleet) -> int:
    """A gateway's core carries about as many tokens as a GPU makes: see docs/performance.md."""
    return max(1, sum(model.gpus for model in fleet.models))


def fleet_applications(
    models: Sequence[Model], on_disk: Sequence[Model], listener: Listener
) -> list[serve.RunTarget]:
    """Before Serve runs them, `replica_config.store` must have been given `replica_models`."""
    fixed = None if listener.in_pods else held_without_policy(models)
    targets = [_model_application(*pair, fixed) for pair in zip(models, on_disk, strict=True)]
    versions = {
        model.name: _target_version(model, fetched) for model, fetched in zip(models, on_disk, strict=True)
    }
    applications = [
        *_pool_applications(models, on_disk, fixed),
        *targets,
        _gateway_application(models, listener, versions),
    ]
    if listener.in_pods:
        return [needing(placement.pod_resource(each.name), each) for each in applications]
    return applications


def replica_models(models: Sequence[Model], on_disk: Sequence[Model]) -> dict[str, Model]:
    """What the replicas of each target and pool load, by the version of its deployment."""
    found = {}
    for model, fetched in zip(models, on_disk, strict=True):
        found[_target_version(model, fetched)] = fetched
        name, pool = pool_name(model), pool_model(fetched)
        if name and pool:
            found[_pool_version(name, pool)] = pool
    return found


def gateway_application(models: Sequence[Model], host: str, port: int, replicas: int) -> serve.RunTarget:
    return _gateway_application(models, Listener(host, port, replicas, allow_anonymous=True), {})


def _model_application(model: Model, on_disk: Model, fixed: dict[str, int] | None) -> serve.RunTarget:
    """`fixed` is from `held_without_policy`."""
    version, policy = _target_version(model, on_disk), model.autoscale
    count = by_policy(policy, model, False, version, fixed) if policy else exactly(1)
    deployment = _engine_deployment(
        model,
        Target,
        TARGET_DEPLOYMENT,
        version,
        user_config=live_settings(model),
        **count,
    )
    arguments = version, model.speculation and model.speculation.drafter, pool_name(model)
    return versioned(application_name(model.name), deployment, version, *arguments)


def _pool_applications(
    models: Sequence[Model], on_disk: Sequence[Model], fixed: dict[str, int] | None
) -> list[serve.RunTarget]:
    """One for each pool, however many of the models share it. The first of them gives its policy."""
    applications = {}
    for model, fetched in zip(models, on_disk, strict=True):
        name, pool = pool_name(model), pool_model(fetched)
        if name and pool and name not in applications:
            version, policy = _pool_version(name, pool), pool_policy(model)
            count = by_policy(policy, pool, True, version, fixed) if policy else exactly(pool_replicas(model))
            deployment = _engine_deployment(
                pool, PoolReplica, POOL_DEPLOYMENT, version, graceful_shutdown_timeout_s=5, **count
            )
            applications[name] = versioned(name, deployment, version, version, name)
    return list(applications.values())


def target_application(model: Model, target: Callable[..., object], *arguments: object) -> serve.RunTarget:
    """A model's application with another class as its replica, for measuring the gateway alone."""
    deployment = _engine_deployment(model, target, TARGET_DEPLOYMENT, None)
    return versioned(application_name(model.name), deployment, None, *arguments)


def _gateway_application(
    models: Sequence[Model], listener: Listener, versions: Mapping[str, str]
) -> serve.RunTarget:
    deployment = serve.deployment(
        gateway.Gateway,
        name=GATEWAY_DEPLOYMENT,
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": environment.REPLICA}},
        user_config=gateway.live_settings(models, versions),
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=DRAIN_S,
        logging_config=_QUIET,
        **(exactly if listener.in_pods else on_every_node)(listener.gateways),
    )
    version = _version(dataclasses.asdict(listener))
    return versioned(GATEWAY_APPLICATION, deployment, version, listener)


def _target_version(model: Model, on_disk: Model) -> str:
    settled = model.speculation and (model.speculation.method, model.speculation.max_k)
    described = portable(on_disk).model_dump(mode="json", exclude=_LIVE)
    return _version(application_name(model.name), described, settled, pool_name(model))


def _pool_version(name: str, pool: Model) -> str:
    return _version(name, portable(pool).model_dump(mode="json"))


def _version(*described: object) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:12]


def _engine_deployment(
    model: Model, replica: Callable[..., object], name: str, version: str | None, **options: Any
) -> serve.Deployment:
    startup = replica_config.startup_variables(version) if version else {}
    masking = environment.GPU_MASKING if model.gpus else {}
    env = environment.REPLICA | _NO_GRPC_AFTER_FORK | startup | masking
    resources = placement.actor_options(model) | {"runtime_env": {"env_vars": env}}
    defaults = {
        "max_ongoing_requests": MAX_ONGOING_REQUESTS,
        "graceful_shutdown_timeout_s": DRAIN_S,
        "health_check_period_s": 5,
        "max_constructor_retry_count": 1,  # A first load that failed would fail again, minutes later.
        "logging_config": _QUIET,
    }
    return serve.deployment(replica, name=name, ray_actor_options=resources, **defaults | options)
