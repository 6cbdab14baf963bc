"""The internals of `ray up` and of its autoscaler, which Ray offers no way to restart or to ask."""

import json
import sys
from pathlib import Path


def autoscaler_script() -> str:
    import ray

    return str(Path(ray.__file__).parent / "autoscaler" / "_private" / "monitor.py")


def autoscaler_command(head: str, config: Path, logs: Path) -> list[str]:
    """What `ray start --head` runs, unless it is given `--no-monitor`."""
    flags = {
        "--gcs-address": head,
        "--autoscaling-config": config,
        "--logs-dir": logs,
        "--logging-rotate-bytes": 64 << 20,
        "--logging-rotate-backup-count": 2,
    }
    return [sys.executable, "-u", autoscaler_script(), *(f"{flag}={value}" for flag, value in flags.items())]


def is_autoscaler(command: list[str], head: str) -> bool:
    return autoscaler_script() in command and f"--gcs-address={head}" in command


def state_file(ray_folder: Path, cluster_name: str) -> Path:
    """Where the autoscaler records what it has done on each host."""
    from ray.autoscaler._private.local.config import get_state_path

    return ray_folder / Path(get_state_path(cluster_name)).name


def host_stages(ray_folder: Path, cluster_name: str) -> dict[str, str]:
    """How far the autoscaler is with each address, such as `waiting-for-ssh` or `setting-up`."""
    try:
        hosts = json.loads(state_file(ray_folder, cluster_name).read_text())
    except (OSError, ValueError):  # It is being written.
        return {}
    return {address: host["tags"].get("ray-node-status", "") for address, host in hosts.items()}


def ssh_options(key: str | None) -> list[str]:
    """Those with which the autoscaler logs in, so that ours succeed wherever its logins did."""
    from ray.autoscaler._private.command_runner import SSHOptions

    return list(SSHOptions(key, BatchMode="yes").to_ssh_options_list(timeout=10))
