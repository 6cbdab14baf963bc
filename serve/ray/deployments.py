"""Versioning, comparing and reading back Serve's deployments, which a rolling update with rollback needs.

A `target` is a `serve.RunTarget`: an application's name, with its one deployment.
"""

import random
from typing import Any

# Bookkeeping, the count that the autoscaler owns, and the pace of an update.
_NOT_SETTINGS = {
    "version",
    "user_configured_option_names",
    "num_replicas",
    "max_surge_percent",
    "rolling_update_percentage",
}


def versioned(name: str, deployment: Any, version: str | None, *arguments: object) -> Any:
    """A target for this deployment. Without a version, Serve replaces all replicas whenever it is run."""
    from ray import serve

    application = deployment.options(version=version, _internal=True).bind(*arguments)
    return serve.RunTarget(application, name, route_prefix=None)


def needing(resource: str, target: Any) -> Any:
    """A copy of the target whose replicas each take one of a custom resource."""
    from ray import serve

    deployment = target.target._bound_deployment
    options = deployment.ray_actor_options | {"resources": {resource: 1}}
    application = serve.Application(deployment.options(ray_actor_options=options))
    return serve.RunTarget(application, target.name, route_prefix=None)


def constructor_arguments(target: Any) -> tuple[Any, ...]:
    return tuple(target.target._bound_deployment.init_args)


def replaces_replicas(target: Any, running: Any) -> bool:
    """Whether Serve would start new replicas to get from `running` to `target`."""

    def identity(deployment: Any) -> tuple[object, ...]:
        per_node = deployment._replica_config.max_replicas_per_node
        return deployment._version, deployment.ray_actor_options, per_node

    return identity(target.target._bound_deployment) != identity(running.target._bound_deployment)


def live_settings(target: Any) -> dict[str, Any]:
    """What Serve can change in running replicas, in the form in which its controller stores it."""
    config = target.target._bound_deployment._deployment_config
    stored = type(config).from_proto_bytes(config.to_proto_bytes())
    return dict(stored.model_dump(exclude=_NOT_SETTINGS))


def one_replica_at_a_time(target: Any, start_before_stopping: bool) -> Any:
    """A copy of the target that Serve rolls out replica by replica, even if it has failed before."""
    from ray import serve

    # Both shares are so small that Serve takes its minimum of one replica.
    deployment = target.target._bound_deployment.options(max_surge_percent=1 if start_before_stopping else 0)
    # Serve retries a failed deployment only if its config has changed, so this share differs each time.
    deployment._deployment_config.rolling_update_percentage = random.uniform(1e-9, 1e-6)
    return serve.RunTarget(serve.Application(deployment), target.name, route_prefix=None)


def application_details() -> dict[str, Any]:
    """By name, with each replica's node and version, which `serve.status` leaves out."""
    client = _client()
    return dict(client.get_serve_details()["applications"]) if client else {}


def running_target(application: str, deployment: str) -> Any:
    """A target that would bring back exactly what runs now."""
    from ray import serve

    info, _ = _client().get_deployment_info(deployment, application)
    copy = serve.Deployment(
        deployment, info.deployment_config, info.replica_config, info.version, _internal=True
    )
    return serve.RunTarget(serve.Application(copy), application, route_prefix=None)


def start_deleting(application: str) -> None:
    """Serve's own wait gives up after a minute, and a replica may drain for longer."""
    from ray import serve

    serve.delete(application, _blocking=False)


def unchecked_handle(application: str, deployment: str) -> Any:
    """A handle, without asking whether the deployment exists: the controller may be down."""
    from ray import serve

    return serve.get_deployment_handle(deployment, application, _check_exists=False)


def _client() -> Any:
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=False)
