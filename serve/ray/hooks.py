"""What specfleet changes in Serve's controller. All of it uses private names, so Ray's version is pinned."""

from typing import Any

from serve.ray.placement import host_for

CONTROLLER_ENV = {
    "RAY_SERVE_USE_PACK_SCHEDULING_STRATEGY": "1",
    "RAY_SERVE_NODE_COMPACTION_DELAY_S": "1e12",  # Emptying a host that stays on would only reload weights.
    "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": f"{__name__}.install",
}


def serve_settings() -> dict[str, Any]:
    """For `serve.start`, or a Serve config. The gateways listen themselves, so Serve needs no proxy."""
    return {"proxy_location": "Disabled", "controller_options": {"runtime_env": {"env_vars": CONTROLLER_ENV}}}


def install() -> None:
    """Ray calls this when the controller's process starts."""
    from ray.serve._private.deployment_scheduler import DeploymentScheduler
    from ray.serve._private.deployment_state import DeploymentReplica, DeploymentState

    pack, to_stop = DeploymentScheduler._pack_schedule_replica, DeploymentScheduler._get_replicas_to_stop
    stop, recover = DeploymentReplica.stop, DeploymentState.recover_target_state_from_checkpoint

    def place(scheduler: Any, request: Any, labels: Any, free: dict[str, Any], assigned: Any) -> Any:
        host = host_for(scheduler, request, labels, free)
        return pack(scheduler, request, labels, {host: free[host]} if host else free, assigned)

    def lost_first(scheduler: Any, deployment: Any, count: int, *gangs: Any, **more: Any) -> Any:
        """A lost host lowers the number of gateways before Serve has noticed which ones it took."""
        alive = scheduler._cluster_node_info_cache.get_alive_node_ids()
        lost = [each for each, host in scheduler._running_replicas[deployment].items() if host not in alive]
        return set(lost[:count]) or to_stop(scheduler, deployment, count, *gangs, **more)

    def stop_or_cancel(replica: Any, graceful: bool = True) -> None:
        """Serve would give one that never found a host the whole time to drain, and updates would wait."""
        is_homeless = replica.actor_details.state == "STARTING" and replica.actor_node_id is None
        stop(replica, graceful and not is_homeless)

    def recover_as_proven(deployment: Any, checkpoint: Any) -> None:
        """A new controller forgets that a deployment has run, and would give up at its next failure."""
        recover(deployment, checkpoint)
        deployment._replica_has_started = True

    DeploymentScheduler._pack_schedule_replica = place
    DeploymentScheduler._get_replicas_to_stop = lost_first
    DeploymentReplica.stop = stop_or_cancel
    DeploymentState.recover_target_state_from_checkpoint = recover_as_proven
