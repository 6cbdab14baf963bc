"""Starting and stopping Ray's processes on a host of a launched cluster."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cluster.common.failures import last_error
from cluster.common.private import private_temporary_folder
from cluster.deploy.connection import Raylet, raylets
from cluster.launch.host_list import Host
from cluster.launch.ray_file import SHARED_RAY_FOLDER
from configs.errors import UserError
from serve.ray import environment, gcs
from serve.ray.node import undetected_gpus
from serve.ray.placement import ROLE_LABEL

_FORCED_ENV = {"RAY_AUTH_MODE": "token", **environment.NO_USAGE_STATS, **environment.AUTOSCALER_V1}
_DEFAULT_ENV = environment.SURVIVE_OUTAGES | environment.NORMAL_PRIORITY | environment.LOCAL_COLLECTIVES


def set_environment() -> None:
    """Call it before Ray is imported."""
    for name in environment.SET_BY_LAUNCHER:
        os.environ.pop(name, None)
    os.environ.update(_DEFAULT_ENV | dict(os.environ) | _FORCED_ENV)


def rays_folder() -> Path:
    """For Ray's logs and sockets. Ray opens it to every user, so it lies inside one of ours."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    return private_temporary_folder(Path(parent, f"specfleet-{os.getuid()}")) / "ray"


def has_address(address: str) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.bind((address, 0))
        return True
    return False


def this_host(hosts: Sequence[Host]) -> Host:
    """The listed host that this one is. Ray must use that address, whichever network leads to the head."""
    for host in hosts:
        if has_address(host.address):
            return host
    listed = ", ".join(host.address for host in hosts[:8])
    raise UserError(
        f"{socket.gethostname()} has none of the listed addresses ({listed}); list the hosts' own, "
        "and if the head is behind NAT, give its outside address to `cluster write --external-head`"
    )


def live_raylet() -> Raylet | None:
    """This host's raylet, if the cluster counts it as alive."""
    alive = gcs.alive_node_ids()
    return next((raylet for raylet in raylets() if raylet.node_id in alive), None)


def start(command: Sequence[str], host: Host) -> None:
    """`command` is the file's `ray start …`."""
    flags = [f"--node-ip-address={host.address}"]
    if not any(word.startswith("--temp-dir") for word in command):
        flags.append(f"--temp-dir={rays_folder()}")
        _link_logs()
    if (gpus := undetected_gpus()) and not any(word.startswith("--resources") for word in command):
        flags.append(f"--resources={json.dumps(gpus)}")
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
    """Link to the logs from where `ray monitor` and people look. Other users cannot follow the link."""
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
