"""Starting, joining and inspecting Ray's nodes, where the public API falls short."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

HEAD_RESOURCE = "node:__internal_head__"
"""Only the head has this resource."""


def start_single(home: Path, temp_dir: Path, object_store_bytes: int, env: Mapping[str, str]) -> None:
    """Start a cluster of one node, and connect to it. `home` is a folder that Ray is given as its home."""
    import ray

    # Ray probes cloud metadata addresses unless its home holds this file. Workers get the real home.
    real_home = str(Path.home())
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(home)
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            object_store_memory=object_store_bytes,
            runtime_env={"env_vars": {"HOME": real_home, **env}},
            _temp_dir=str(temp_dir),
        )
    finally:
        os.environ["HOME"] = real_home
    # Nothing uses these processes on a single node, but they would go on polling.
    node = ray._private.worker._global_node
    for kill in (node.kill_log_monitor, node.kill_monitor, node.kill_dashboard):
        kill(check_alive=False)


def join(head: str, own_address: str, env: Mapping[str, str]) -> None:
    """Connect through this host's node. Given no address, Ray would guess one that the node may not have."""
    import ray

    ray.init(
        head,
        log_to_driver=False,
        logging_level=logging.ERROR,
        runtime_env={"env_vars": dict(env)} if env else None,
        _node_ip_address=own_address,
    )


def parse_raylet(command: Sequence[str]) -> tuple[str, str, str, Path]:
    """A raylet's head, address, node id and log folder. Raises KeyError for any other command line."""
    flags = dict(word.partition("=")[::2] for word in command)
    return flags["--gcs-address"], flags["--node_ip_address"], flags["--node_id"], Path(flags["--log_dir"])


def free_resources() -> dict[str, dict[str, float]]:
    """By node id. The public call gives only the cluster's sum."""
    from ray._private.state import available_resources_per_node

    return dict(available_resources_per_node())


def total_memory() -> int:
    """In bytes, as Ray counts when it decides to kill a worker: within a container's limit."""
    from ray._common.utils import get_system_memory

    return int(get_system_memory())


def used_memory() -> int:
    """Of `total_memory`."""
    from ray._private.utils import get_used_memory

    return int(get_used_memory())
