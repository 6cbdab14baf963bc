"""The client of the GCS, the service on Ray's head that holds the cluster's state. It has no public API."""

from typing import Any

TIMEOUT_S = 30


def connect(head: str) -> None:
    """For a process that has not called `ray.init`, such as one on a host that has yet to join."""
    import ray
    from ray.experimental import internal_kv

    internal_kv._initialize_internal_kv(ray._raylet.GcsClient(address=head))


def client() -> Any:
    from ray.experimental import internal_kv

    return internal_kv.internal_kv_get_gcs_client()


def alive_node_ids() -> set[str]:
    nodes = client().get_all_node_info(timeout=TIMEOUT_S)
    return {node_id.hex() for node_id, node in nodes.items() if node.state == node.ALIVE}


def draining_node_ids() -> set[str]:
    return set(client().get_draining_nodes(timeout=TIMEOUT_S))


def drain_node(node_id: str, deadline_ms: int) -> str | None:
    """Returns Ray's reason if it refuses. The deadline is a Unix time, or 0 for none."""
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

    accepted, reason = client().drain_node(
        node_id, DRAIN_NODE_REASON_PREEMPTION, "specfleet cluster drain", deadline_ms
    )
    return None if accepted else str(reason)
