"""Starting and stopping Ray's processes on a host of a launched cluster."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cluster.common.failures import last_error
from cluster.common.private import private_temporary_folder
from cluster.deploy.connection import Raylet, raylets
from cluster.launch.host_list import Host
from cluster.launch.ray_file import SHARED_RAY_FOLDER
from configs.errors import UserError
from serve.ray.placement import ROLE_LABEL

HEAD_ABSENCE_S = 7 * 86_400

_NODE_ENV = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",  # Ray reports even that reporting is off.
    "RAY_enable_autoscaler_v2": "0",  # With a list of hosts, the default one starts no worker.
}
_DEFAULT_ENV = {
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(HEAD_ABSENCE_S),
    "RAY_worker_niceness": "0",
    "AUTOSCALER_NODE_START_WAIT_S": str(365 * 86_400),  # A worker that it gives up on is never tried again.
    # A replica's ranks share a host, and their ports have no token.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_SET_BY_LAUNCHER = ("OMP_NUM_THREADS", "PYTHONWARNINGS", "RAY_CLOUD_INSTANCE_ID", "RAY_NODE_TYPE_NAME")


def set_environment() -> None:
    """Call it before Ray is imported."""
    for name in _SET_BY_LAUNCHER:
        os.environ.pop(name, None)
    os.environ.update(_DEFAULT_ENV | dict(os.environ) | _NODE_ENV)


def rays_folder() -> Path:
    """For its logs and sockets. Ray opens it to every user, so it lies inside one of ours."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    return private_temporary_folder(Path(parent, f"specfleet-{os.getuid()}")) / "ray"


def has_address(address: str) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.bind((address, 0))
        return True
    return False


def this_host(hosts: Sequence[Host]) -> Host:
    """Ray must go by the listed address, whichever of a host's networks leads to the head."""
    for host in hosts:
        if has_address(host.address):
            return host
    listed = ", ".join(host.address for host in hosts[:8])
    raise UserError(
        f"{socket.gethostname()} has none of the listed addresses ({listed}); list the hosts' own"
    )


def member(gcs: Any) -> Raylet | None:
    """This host's Ray, if the cluster counts it as alive."""
    nodes = gcs.get_all_node_info(timeout=30)
    alive = {node_id.hex() for node_id, node in nodes.items() if node.state == node.ALIVE}
    return next((raylet for raylet in raylets() if raylet.node_id in alive), None)


def start(command: Sequence[str], host: Host) -> None:
    """`command` is the file's `ray start …`."""
    flags = [f"--node-ip-address={host.address}"]
    if not any(word.startswith("--temp-dir") for word in command):
        flags.append(f"--temp-dir={rays_folder()}")
        _link_logs()
    if host.role:
        flags.append(f"--labels={ROLE_LABEL}={host.role}")
    done = _ray([*command[1:], *flags])
    if done.returncode and "timed out during startup" in done.stdout:  # Ray allows its own parts only 15 s.
        stop(force=True)
        done = _ray([*command[1:], *flags])
    if done.returncode:
        cause = last_error(done.stdout) or " ".join(done.stdout.split())[-300:]
        raise UserError(f"Ray did not start on {host.address}: {cause}")


def _link_logs() -> None:
    """From where `ray monitor` and people look for them. Other users cannot follow the link."""
    link = Path(SHARED_RAY_FOLDER, "session_latest")
    with contextlib.suppress(OSError):
        link.parent.mkdir()
        link.parent.chmod(0o777)  # As Ray makes it, or other users could not start theirs.
    with contextlib.suppress(OSError):
        link.unlink(missing_ok=True)
        link.symlink_to(rays_folder() / link.name)


def stop(force: bool = False) -> None:
    _ray(["stop", *(["--force"] if force else [])])


def _ray(words: Sequence[str]) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        [sys.executable, "-m", "ray.scripts.scripts", *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # So that they outlive the SSH session.
    )
