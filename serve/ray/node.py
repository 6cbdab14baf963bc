"""Starting, joining and inspecting Ray's nodes, where the public API falls short."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from configs.schema.fleet import RAY_ACCELERATOR_TYPES

HEAD_RESOURCE = "node:__internal_head__"
"""Only the head has this resource."""
_AMD = "0x1002"
GPU_TYPES = {
    **dict.fromkeys(("74a1", "74b5", "74a9", "74a5", "74b9"), "MI300X"),
    **dict.fromkeys(("75a3", "75b3", "75a0", "75b0"), "MI355X"),
}
"""By PCI device id: the GPU itself and its virtual function, and then those that are served in its place."""
_DETECTED_BY_RAY = ("74a1", "75a3")


def undetected_gpus(devices: Path = Path("/sys/bus/pci/devices")) -> dict[str, int]:
    """The resource that gives this host's GPUs their type, if Ray would give them none or another."""
    for device in devices.glob("*/device"):
        number = device.read_text().strip().removeprefix("0x")
        kind = None if number in _DETECTED_BY_RAY else GPU_TYPES.get(number)
        if kind and device.with_name("vendor").read_text().strip() == _AMD:
            return {f"accelerator_type:{RAY_ACCELERATOR_TYPES[kind]}": 1}
    return {}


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
            resources=undetected_gpus(),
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
