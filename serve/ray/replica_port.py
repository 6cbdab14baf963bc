"""Keeps a Serve replica's internal port on the cluster's own address."""

from typing import Any

import ray
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica


def bind_to_node_address() -> None:
    """Serve opens this port on every interface, even in a loopback cluster. Call from the constructor."""
    host = ray.util.get_node_ip_address()

    def add_port(server: Any, _everywhere: str) -> Any:
        return add_port_to_grpc_server(server, f"[{host}]:0" if ":" in host else f"{host}:0")

    replica.add_port_to_grpc_server = add_port
