"""Starting the head, with its state on disk, and ending the cluster from it."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from cluster.console import err
from cluster.deploy.connection import Raylet, answers, raylets
from cluster.launch import autoscaler, daemons, records
from cluster.launch.ray_file import BOOTSTRAP, HOME, listed_hosts
from configs.errors import UserError

STATE = f"{HOME}/state"
STOP_TIMEOUT_S = 60


def config() -> dict[str, Any]:
    try:
        return dict(json.loads(Path(BOOTSTRAP).expanduser().read_text()))
    except (OSError, ValueError):
        raise UserError(f"`ray up` runs this on the head, and has left no {BOOTSTRAP} here") from None


def start(command: Sequence[str]) -> None:
    """A head that runs is left running. One that was lost takes up its state, and finds its workers."""
    file = config()
    hosts = listed_hosts(file)
    own = daemons.this_host(hosts[:1])
    daemons.set_environment()
    if not (raylet := _running(own.address)):
        daemons.stop(force=True)
        Path(STATE).expanduser().mkdir(parents=True, exist_ok=True)
        _ray_state(file).mkdir(mode=0o700, exist_ok=True)
        os.environ.update(RAY_gcs_storage="rocksdb", RAY_gcs_storage_path=str(_ray_state(file)))
        daemons.start([*command, "--no-monitor"], own)
        raylet = _running(own.address)
    if not raylet:
        raise UserError("Ray started on the head, and stopped at once; see /tmp/ray/session_latest/logs")
    gcs = records.store(raylet.head)
    records.HOSTS.put(gcs, hosts)
    records.drained(own.address).put(gcs, False)
    for host in hosts:
        records.refusal(host.address).put(gcs, "")
    autoscaler.restart(raylet, file["cluster_name"])
    err.print(f"The head runs at {raylet.head}.")


def _running(address: str) -> Raylet | None:
    for raylet in raylets():
        if raylet.head.startswith(f"{address}:") and answers(raylet.head):
            gcs = records.store(raylet.head)
            if raylet.node_id not in gcs.get_draining_nodes(timeout=records.TIMEOUT_S):
                return daemons.member(gcs)
    return None


def stop() -> None:
    """On the head, end the whole cluster and forget its state. On a worker, stop only that."""
    file = config() if Path(BOOTSTRAP).expanduser().exists() else None
    is_head = bool(file and _ray_state(file).exists())
    if file and is_head:
        for raylet in raylets():
            autoscaler.stop(raylet)
        if not file.get("docker"):  # `ray down` goes on to stop every container.
            with ThreadPoolExecutor(32) as threads:
                list(threads.map(lambda address: _stop_worker(address, file), file["provider"]["worker_ips"]))
    daemons.stop()
    if file and is_head:
        shutil.rmtree(_ray_state(file))


def _stop_worker(address: str, file: dict[str, Any]) -> None:
    from ray.autoscaler._private.command_runner import SSHOptions

    key = file["auth"].get("ssh_private_key")
    options = SSHOptions(key and str(Path(key).expanduser()), BatchMode="yes").to_ssh_options_list(timeout=10)
    command = ["ssh", *options, f"{file['auth']['ssh_user']}@{address}", f"{HOME}/bin/ray stop"]
    try:
        subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=STOP_TIMEOUT_S, check=True
        )
    except subprocess.SubprocessError:
        err.print(f"warning: {address} could not be stopped; run `ray stop` there", style="yellow")


def _ray_state(file: dict[str, Any]) -> Path:
    """It is of no use at another address, or to another version of Ray."""
    name = f"ray-{metadata.version('ray')}-{file['cluster_name']}-{file['provider']['head_ip']}"
    return Path(STATE, name).expanduser()
