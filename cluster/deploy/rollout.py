"""Handing applications to Serve, which replaces one replica at a time, and seeing how that ends."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cluster.common import failures
from cluster.common.console import progress
from cluster.deploy import running
from cluster.deploy.connection import raylets
from cluster.deploy.nodes import Node, live_nodes, outcomes, visiting
from cluster.deploy.plan import Action
from cluster.deploy.running import Deployed
from configs.errors import UserError

POLL_S = 1
SYNC_TIMEOUT_S = 10

_PACE = ("max_surge_percent", "rolling_update_percentage")


def action_for(target: Any, current: Any | None) -> Action:
    """Both are `RunTarget`s."""
    if current is None:
        return "add"
    new, old = target.target._bound_deployment, current.target._bound_deployment
    if _process(new) != _process(old):
        return "replace"
    return "keep" if _settings(new) == _settings(old) else "adjust"


def _process(deployment: Any) -> tuple[object, ...]:
    return deployment._version, deployment.ray_actor_options, deployment._replica_config.max_replicas_per_node


def _settings(deployment: Any) -> dict[str, Any]:
    config = deployment._deployment_config
    as_stored = type(config).from_proto_bytes(config.to_proto_bytes())
    ignored = {"version", "user_configured_option_names", "num_replicas", *_PACE}
    return dict(as_stored.model_dump(exclude=ignored))


def submit(targets: Sequence[Any], surging: Collection[str] = ()) -> None:
    from ray import serve

    def paced(target: Any) -> Any:
        deployment = target.target._bound_deployment.options(max_surge_percent=int(target.name in surging))
        # This rounds up to one replica. It is new each time, or Serve would not try a failed start again.
        deployment._deployment_config.rolling_update_percentage = 1 / time.time()
        return serve.RunTarget(serve.Application(deployment), target.name, route_prefix=None)

    if targets:
        serve.run_many(
            list(map(paced, targets)),
            wait_for_ingress_deployment_creation=False,
            wait_for_applications_running=False,
        )


def wait(activity: str, least: Mapping[str, int], timeout_s: float) -> None:
    """Until each has so many replicas, and none of an older version. `timeout_s` is for each step."""
    last_seen, since = None, time.monotonic()
    with progress(activity) as tick:
        while True:
            time.sleep(POLL_S)  # Serve takes a turn of its loop to notice.
            deployed = running.deployed()
            states = [deployed[name] for name in least if name in deployed]
            if failed := next((each for each in states if each.has_failed), None):
                raise UserError(_failure(failed))
            unready = [each for each in states if not _is_ready(each, least[each.name])]
            if len(states) == len(least) and not unready:
                return
            for each in unready:
                if least[each.name] and not each.wanted:
                    _wake(each.name)
            if (seen := [each.replicas for each in unready]) != last_seen:
                last_seen, since = seen, time.monotonic()
            if time.monotonic() - since > timeout_s:
                raise UserError(*(_stall(each, timeout_s) for each in unready))
            tick(", ".join(f"{each.name} {_fresh(each)}/{each.wanted}" for each in unready))


def remove(names: Collection[str], timeout_s: float) -> None:
    """Their streams finish first."""
    from ray import serve

    if not names:
        return
    for name in names:
        serve.delete(name, _blocking=False)
    deadline = time.monotonic() + timeout_s
    with progress(f"Removing {', '.join(names)}") as tick:
        while left := sorted(serve.status().applications.keys() & set(names)):
            if time.monotonic() > deadline:
                raise UserError(
                    f"{', '.join(left)} has not gone in {timeout_s:.0f} s: a replica is still draining; "
                    "see `specfleet cluster verify`"
                )
            tick()
            time.sleep(POLL_S)


def sync_k(names: Collection[str]) -> None:
    """Have these models' replicas read their K now. One that does not answer will in a few seconds."""
    from ray import serve

    for each in running.deployed().values():
        if each.name in names and each.running:
            with contextlib.suppress(Exception):
                handle = serve.get_deployment_handle(each.deployment, each.name)
                handle.broadcast("sync").results(timeout_s=SYNC_TIMEOUT_S)


def _wake(application: str) -> None:
    from serve.state import live_state

    asyncio.run(live_state.knock(application))


def _fresh(each: Deployed) -> int:
    return sum(replica.state == "RUNNING" and replica.is_current for replica in each.replicas)


def _is_ready(each: Deployed, least: int) -> bool:
    """Meanwhile its policy may have asked for fewer replicas, or for more than there is room for."""
    if each.name != running.GATEWAY:
        least = min(least, max(each.wanted, 1))
    is_settled = each.status == "RUNNING" or (each.is_updating and each.wanted > least)
    return is_settled and _fresh(each) >= least and all(replica.is_current for replica in each.replicas)


def _stall(each: Deployed, timeout_s: float) -> str:
    homeless = any(not replica.node_id for replica in each.replicas)
    state = "a replica has found no host with room" if homeless else "a replica is still starting or draining"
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
    """It runs on the host."""
    own = [raylet for raylet in raylets() if raylet.node_id == node.id]
    return failures.engine_error(log for raylet in own for log in raylet.logs.glob(f"worker-{worker_id}-*"))
