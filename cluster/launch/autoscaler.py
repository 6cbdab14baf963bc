"""Ray's autoscaler, which on a list of hosts has one job: to start Ray on each worker over SSH."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from cluster.common.processes import end
from cluster.deploy.connection import Raylet
from cluster.launch.daemons import rays_folder
from cluster.launch.ray_file import BOOTSTRAP


def restart(head: Raylet, cluster_name: str) -> None:
    """Afresh, as it remembers old addresses, and never returns to a worker that once failed."""
    stop(head)
    _state(cluster_name).unlink(missing_ok=True)
    flags = {
        "gcs-address": head.head,
        "autoscaling-config": Path(BOOTSTRAP).expanduser(),
        "logs-dir": head.logs,
        "logging-rotate-bytes": 64 << 20,
        "logging-rotate-backup-count": 2,
    }
    with (head.logs / "monitor.out").open("ab") as log:
        subprocess.Popen(
            [sys.executable, "-u", _script(), *(f"--{name}={value}" for name, value in flags.items())],
            env=os.environ | {"RAY_TMPDIR": str(rays_folder().parent)},  # For its state.
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def stop(head: Raylet) -> None:
    for process in psutil.process_iter(["cmdline"]):
        if {_script(), f"--gcs-address={head.head}"} <= set(process.info["cmdline"] or ()):
            end([process, *process.children(recursive=True)])


def progress(cluster_name: str) -> dict[str, str]:
    """How far it is with each address, such as `waiting-for-ssh` or `setting-up`."""
    try:
        nodes = json.loads(_state(cluster_name).read_text())
    except (OSError, ValueError):  # It is being written.
        return {}
    return {address: node["tags"].get("ray-node-status", "") for address, node in nodes.items()}


def _script() -> str:
    import ray

    return str(Path(ray.__file__).parent / "autoscaler" / "_private" / "monitor.py")


def _state(cluster_name: str) -> Path:
    from ray.autoscaler._private.local.config import get_state_path

    return rays_folder() / Path(get_state_path(cluster_name)).name
