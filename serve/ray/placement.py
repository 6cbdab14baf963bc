"""Where replicas may go, and how Serve's scheduler asks `autoscale.placement`.

Serve can pack or spread. Packing puts all of a model on one host, and spreading leaves no host for TP 8.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from autoscale.placement import Spot, choose
from configs.schema.fleet import RAY_ACCELERATOR_TYPES, Model
from configs.schema.pool import PoolModel

ROLE_LABEL = "specfleet-role"
DRAFTERS = "drafters"
"""The role of a host that runs pools and no targets."""


def pod_resource(application: str) -> str:
    """On Kubernetes, each replica takes one of these, and only the application's own pods have any."""
    return f"{application}:pod"


def is_pod(resources: Iterable[str]) -> bool:
    return any(name.endswith(pod_resource("")) for name in resources)


def actor_options(engine: Model) -> dict[str, Any]:
    """One actor holds all of a replica's GPUs, so they are on one host and are not shared."""
    options: dict[str, Any] = {"num_cpus": 0, "num_gpus": engine.gpus}
    if engine.accelerator in RAY_ACCELERATOR_TYPES:
        options["accelerator_type"] = RAY_ACCELERATOR_TYPES[engine.accelerator]
    if isinstance(engine, PoolModel):
        anywhere: dict[str, object] = {"label_selector": {}}
        return options | {"label_selector": {ROLE_LABEL: DRAFTERS}, "fallback_strategy": [anywhere]}
    return options | {"label_selector": {ROLE_LABEL: f"!{DRAFTERS}"}}


def host_for(scheduler: Any, request: Any, labels: Any, free: dict[str, Any]) -> str | None:
    """The node for a replica, or None if none has room. The arguments are those of Serve's scheduler."""
    totals = scheduler._cluster_node_info_cache.get_total_resources_per_node()
    siblings = _replicas_by_host(scheduler, [request.replica_id.deployment_id])
    everyone = _replicas_by_host(scheduler, list(scheduler._deployments))
    for wanted, selectors in scheduler._build_pack_placement_candidates(request):
        allowed = free
        for selector in selectors:
            allowed = scheduler._filter_nodes_by_label_selector(allowed, selector, labels)
        spots = {
            host: Spot(int(totals[host].get("GPU", 0)), int(room.get("GPU")), siblings[host], everyone[host])
            for host, room in allowed.items()
            if room.can_fit(wanted)
        }
        if spots:
            return choose(spots, int(wanted.get("GPU")), len(siblings.keys() & free.keys()))
    return None


def _replicas_by_host(scheduler: Any, deployments: list[Any]) -> Counter[str]:
    hosts: Counter[str] = Counter()
    for deployment in deployments:
        hosts.update(scheduler._running_replicas[deployment].values())
        hosts.update(each.target_node_id for each in scheduler._launching_replicas[deployment].values())
    return hosts
