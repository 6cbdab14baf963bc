"""The patches of Serve's controller."""

import os
from typing import Any

from serve.ray import environment
from serve.ray.placement import host_for

_CALLING_HOOKS = environment.calling_at_start("serve.hooks.install")


def serve_settings() -> dict[str, Any]:
    """For `serve.start`, or a Serve config. The gateways listen themselves, so Serve needs no proxy."""
    env = environment.CONTROLLER | _CALLING_HOOKS
    return {"proxy_location": "Disabled", "controller_options": {"runtime_env": {"env_vars": env}}}


def is_unpatched() -> bool:
    """Whether the connected cluster has a controller that was started without `serve_settings`."""
    import ray
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    (variable,) = _CALLING_HOOKS
    asking = client and client._controller.__ray_call__.remote(lambda _: os.environ.get(variable))
    return bool(asking and ray.get(asking) != _CALLING_HOOKS[variable])


def patch_controller() -> None:
    from ray.serve._private.deployment_scheduler import DeploymentScheduler
    from ray.serve._private.deployment_state import DeploymentReplica, DeploymentState

    pack, to_stop = DeploymentScheduler._pack_schedule_replica, DeploymentScheduler._get_replicas_to_stop
    stop, recover = DeploymentReplica.stop, DeploymentState.recover_target_state_from_checkpoint

    def place(scheduler: Any, request: Any, labels: Any, free: dict[str, Any], assigned: Any) -> Any:
        """Serve can only pack or spread, so it is offered just the host that `placement` chooses."""
        host = host_for(scheduler, request, labels, free)
        return pack(scheduler, request, labels, {host: free[host]} if host else free, assigned)

    def stop_lost_first(scheduler: Any, deployment: Any, count: int, *gangs: Any, **more: Any) -> Any:
        """When a host is lost, the gateway count falls at once, and Serve could stop healthy ones for it."""
        alive = scheduler._cluster_node_info_cache.get_alive_node_ids()
        lost = [each for each, host in scheduler._running_replicas[deployment].items() if host not in alive]
        return set(lost[:count]) or to_stop(scheduler, deployment, count, *gangs, **more)

    def stop_or_cancel(replica: Any, graceful: bool = True) -> None:
        """Serve would give a replica that never found a host the whole drain time, and updates would wait."""
        is_unplaced = replica.actor_details.state == "STARTING" and replica.actor_node_id is None
        stop(replica, graceful and not is_unplaced)

    def recover_as_started(deployment: Any, checkpoint: Any) -> None:
        """A new controller forgets that a deployment has run, and would give up at its next failure."""
        recover(deployment, checkpoint)
        deployment._replica_has_started = True

    DeploymentScheduler._pack_schedule_replica = place
    DeploymentScheduler._get_replicas_to_stop = stop_lost_first
    DeploymentReplica.stop = stop_or_cancel
    DeploymentState.recover_target_state_from_checkpoint = recover_as_started
