"""Handing applications to Serve, which replaces one replica at a time, and seeing how that ends."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cluster.common import failures
from cluster.common.waiting import polling
from cluster.deploy import running
from cluster.deploy.connection import raylets
from cluster.deploy.nodes import Node, live_nodes, outcomes, visiting
from cluster.deploy.plan import Action
from cluster.deploy.running import Deployed
from configs.errors import UserError
from serve.protocol.endpoint import GATEWAY_APPLICATION
from serve.ray import deployments
from serve.state import live_state

POLL_S = 1
CALL_TIMEOUT_S = 10
HEALTH_CHECKS_S = 30


def action_for(target: Any, current: Any | None) -> Action:
    """Both are `RunTarget`s."""
    if current is None:
        return "add"
    if deployments.replaces_replicas(target, current):
        return "replace"
    return "keep" if deployments.live_settings(target) == deployments.live_settings(current) else "adjust"


def submit(targets: Sequence[Any], surging: Collection[str] = ()) -> None:
    """The applications named in `surging` start a new replica before they stop the old one."""
    from ray import serve

    if targets:
        serve.run_many(
            [deployments.one_replica_at_a_time(target, target.name in surging) for target in targets],
            wait_for_ingress_deployment_creation=False,
            wait_for_applications_running=False,
        )


def wait(activity: str, least: Mapping[str, int], timeout_s: float) -> None:
    """Wait until each application has `least` replicas, and none of an older version.

    `timeout_s` starts again whenever a replica changes its state.
    """
    last_seen, since, detail = None, time.monotonic(), ""
    with polling(POLL_S, activity=activity) as pause:
        while pause(detail):  # Pause first: Serve needs a turn of its loop to notice a change.
            deployed = running.deployed()
            states = [deployed[name] for name in least if name in deployed]
            if failed := next((each for each in states if each.has_failed), None):
                raise UserError(_failure(failed))
            unready = [each for each in states if not _is_ready(each, least[each.name])]
            if len(states) == len(least) and not unready:
                return
            for each in unready:
                if least[each.name] and not each.wanted:
                    asyncio.run(live_state.wake(each.name))
            seen = [each.replicas for each in unready]
            if seen != last_seen:
                last_seen, since = seen, time.monotonic()
            if time.monotonic() - since > timeout_s:
                raise UserError(*(_stall(each, timeout_s) for each in unready))
            detail = ", ".join(f"{each.name} {_up_to_date(each)}/{each.wanted}" for each in unready)


def remove(names: Collection[str], timeout_s: float) -> None:
    """Delete applications. Their streams finish first."""
    from ray import serve

    if not names:
        return
    for name in names:
        deployments.start_deleting(name)
    with polling(POLL_S, timeout_s, f"Removing {', '.join(names)}") as pause:
        while left := sorted(serve.status().applications.keys() & set(names)):
            if not pause():
                raise UserError(
                    f"{', '.join(left)} has not gone in {timeout_s:.0f} s: a replica is still draining; "
                    "see `specfleet cluster verify`"
                )


def sync_k(names: Collection[str]) -> None:
    """Have these models' replicas read their K now. One that does not answer reads it within seconds."""
    for each in running.deployed().values():
        if each.name in names:
            _all_answer(each, "sync")


def await_health_checks(names: Collection[str]) -> None:
    """Serve lists a dead replica as running until its next health check. Wait until it lists none."""
    with polling(POLL_S, HEALTH_CHECKS_S) as pause:
        while not all(
            _all_answer(each, "check_health") for each in running.deployed().values() if each.name in names
        ):
            if not pause():
                return


def _all_answer(each: Deployed, method: str) -> bool:
    from ray import serve

    if not each.running:
        return True
    with contextlib.suppress(Exception):
        handle = serve.get_deployment_handle(each.deployment, each.name)
        return len(handle.broadcast(method).results(timeout_s=CALL_TIMEOUT_S)) >= each.running
    return False


def _up_to_date(each: Deployed) -> int:
    return len([replica for replica in each.replicas if replica.state == "RUNNING" and replica.is_current])


def _is_ready(each: Deployed, least: int) -> bool:
    """Its policy may by now have asked for fewer replicas, or for more than there is room for."""
    if each.name != GATEWAY_APPLICATION:
        least = min(least, max(each.wanted, 1))
    is_settled = each.status == "RUNNING" or (each.is_updating and each.wanted > least)
    return is_settled and _up_to_date(each) >= least and all(replica.is_current for replica in each.replicas)


def _stall(each: Deployed, timeout_s: float) -> str:
    is_unplaced = any(not replica.node_id for replica in each.replicas)
    state = (
        "a replica has found no host with room" if is_unplaced else "a replica is still starting or draining"
    )
    return f"{each.name} has made no progress in {timeout_s:.0f} s: {state}; see `specfleet cluster verify`"


def _failure(each: Deployed) -> str:
    nodes = {node.id: node for node in live_nodes()}
    ended = [r for r in (*each.dead, *each.replicas) if r.is_current and r.state in ("STOPPING", "STOPPED")]
    node = nodes.get(ended[-1].node_id) if ended else None

    def logged() -> str | None:
        if node is None or node.is_draining:
            return None
        with visiting([node]) as visit:
            return outcomes(visit.start(engine_error, {node: (node, ended[-1].worker_id)}))[0].get(node)

    where = f" on {node.address}" if node else ""
    return f"{each.name} could not start{where}: {failures.cause(each.message, logged)}"


def engine_error(node: Node, worker_id: str) -> str | None:
    """Runs on the host, and reads the error from the worker's log."""
    own = [raylet for raylet in raylets() if raylet.node_id == node.id]
    return failures.engine_error(log for raylet in own for log in raylet.logs.glob(f"worker-{worker_id}-*"))
