"""A fleet as Ray Serve applications: one for each model, so that changing one restarts no other."""

from collections.abc import Callable, Sequence

from ray import serve

from configs.fleet import RAY_ACCELERATOR_TYPES, Fleet, Model
from configs.pool import pool_model, pool_name, pool_replicas
from serve.gateway.deployment import Gateway
from serve.gateway.targets import TARGET_DEPLOYMENT, application_name
from serve.pool.deployment import POOL_DEPLOYMENT, Pool
from serve.target import Target

GATEWAY_APPLICATION = "gateway"
MAX_ONGOING_REQUESTS = (
    4096  # vLLM does the batching and the queueing, so Serve should not hold requests back.
)
DRAIN_S = 600

_SERVE_ENV = {
    # Each hop between threads costs more than the work done on a frame.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # A request, or an answer that is not streamed, is one message. The default is 4 MB.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(1 << 30),
}
_QUIET = {"enable_access_log": False}


def gateways_for(fleet: Fleet) -> int:
    """A gateway's core carries about as many tokens as a GPU makes: see docs/performance.md."""
    return max(1, sum(model.gpus for model in fleet.models))


def gateway_application(models: Sequence[Model], host: str, port: int, replicas: int) -> serve.RunTarget:
    deployment = serve.deployment(
        Gateway,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": _SERVE_ENV}},
        logging_config=_QUIET,
    )
    return serve.RunTarget(deployment.bind(list(models), host, port), GATEWAY_APPLICATION, route_prefix=None)


def model_application(model: Model, on_disk: Model) -> serve.RunTarget:
    drafter_name = model.speculation and model.speculation.drafter
    return target_application(model, Target, on_disk, drafter_name, pool_name(model))


def pool_applications(models: Sequence[Model], on_disk: Sequence[Model]) -> list[serve.RunTarget]:
    """One for each pool, however many of the models share it."""
    applications = {}
    for model, fetched in zip(models, on_disk, strict=True):
        if (name := pool_name(model)) and (pool := pool_model(fetched)):
            deployment = _engine_deployment(pool, Pool, POOL_DEPLOYMENT).options(
                num_replicas=pool_replicas(model), graceful_shutdown_timeout_s=5
            )
            applications[name] = serve.RunTarget(deployment.bind(pool, name), name, route_prefix=None)
    return list(applications.values())


def target_application(model: Model, target: Callable[..., object], *arguments: object) -> serve.RunTarget:
    deployment = _engine_deployment(model, target, TARGET_DEPLOYMENT)
    return serve.RunTarget(deployment.bind(*arguments), application_name(model.name), route_prefix=None)


def _engine_deployment(model: Model, replica: Callable[..., object], name: str) -> serve.Deployment:
    resources = {
        "num_cpus": 0,
        "num_gpus": model.gpus,
        "runtime_env": {"env_vars": _SERVE_ENV | model.env},
    }
    if model.accelerator in RAY_ACCELERATOR_TYPES:
        resources["accelerator_type"] = RAY_ACCELERATOR_TYPES[model.accelerator]
    return serve.deployment(
        replica,
        name=name,
        ray_actor_options=resources,
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=DRAIN_S,
        health_check_period_s=5,
        max_constructor_retry_count=1,  # A first load that failed would fail again, minutes later.
        logging_config=_QUIET,
    )
