"""Starting the head, with its state on disk, and ending the cluster from it."""

import json
import os
import shlex
import shutil
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from cluster.common.console import err
from cluster.deploy.connection import Raylet, answers, raylets
from cluster.launch import autoscaler, daemons, records, sent_files, ssh_key
from cluster.launch.ray_file import (
    BOOTSTRAP,
    BOOTSTRAP_KEY,
    HOME,
    container_files,
    listed_hosts,
    public_address_warning,
)
from configs.errors import UserError
from serve.ray import environment, gcs, launcher

STATE = f"{HOME}/state"
GENERATED_KEY = f"{STATE}/{sent_files.API_KEY}"


def config() -> dict[str, Any]:
    try:
        return dict(json.loads(Path(BOOTSTRAP).expanduser().read_text()))
    except (OSError, ValueError):
        raise UserError(
            f"the head has no {BOOTSTRAP}; if the cluster was stopped here, run `ray down`, and then `ray up`"
        ) from None


def start(command: Sequence[str]) -> None:
    """Start the head, unless it runs. After a crash it loads its state, and its workers reconnect."""
    file = config()
    hosts = listed_hosts(file)
    _require_private_network(file)
    own = daemons.this_host(hosts[:1])
    daemons.set_environment()
    raylet = _running(own.address)
    if not raylet:
        daemons.stop(force=True)
        Path(STATE).expanduser().mkdir(parents=True, exist_ok=True)
        _ray_state(file).mkdir(mode=0o700, exist_ok=True)
        os.environ.update(environment.head_state_in(str(_ray_state(file))))
        daemons.start([*command, "--no-monitor"], own)
        raylet = _running(own.address)
    if not raylet:
        raise UserError("Ray started on the head, and stopped at once; see /tmp/ray/session_latest/logs")
    records.HOSTS.write(hosts)
    records.drained(own.address).write(False)
    for host in hosts:
        records.refusal(host.address).write("")
    autoscaler.restart(raylet, file["cluster_name"])
    err.print(f"The head runs at {raylet.head}.")


def _require_private_network(file: dict[str, Any]) -> None:
    """A file that does not mention the choice goes on working, with a warning."""
    allowed = (file.get("metadata") or {}).get("allow_public_addresses")
    if allowed is True:
        return
    exposure = public_address_warning(listed_hosts(file))
    if not exposure:
        return
    problem = f"{exposure}, or set `allow_public_addresses: true` under `metadata`"
    if allowed is not None:
        raise UserError(problem)
    err.print(f"warning: {problem}", style="bold red")


def _running(address: str) -> Raylet | None:
    """The head's raylet, if it is alive and not draining. This process is then connected to its store."""
    for raylet in raylets():
        if raylet.head.startswith(f"{address}:") and answers(raylet.head):
            gcs.connect(raylet.head)
            if raylet.node_id not in gcs.draining_node_ids():
                return daemons.live_raylet()
    return None


def stop() -> None:
    """On the head, end the whole cluster, and remove its state and secrets. On a worker, only stop Ray."""
    file = config() if Path(BOOTSTRAP).expanduser().exists() else None
    if not (file and daemons.has_address(file["provider"]["head_ip"])):
        daemons.stop()
        return
    for raylet in raylets():
        autoscaler.stop(raylet)
    if file.get("docker"):  # `ray down` goes on to stop every container, which ends all that is inside.
        daemons.stop()
        removal = f"rm -rf {shlex.quote(container_files(file['cluster_name']))}"
        _run_on([host.address for host in listed_hosts(file)], removal, file)
    else:
        _run_on(file["provider"]["worker_ips"], f"{HOME}/bin/specfleet cluster leave", file)
        daemons.stop()
        sent_files.remove_secrets()
    for state in Path(STATE).expanduser().glob(f"ray-*-{file['provider']['head_ip']}"):  # Older Rays' too.
        shutil.rmtree(state)
    for path in (GENERATED_KEY, BOOTSTRAP_KEY, BOOTSTRAP):
        Path(path).expanduser().unlink(missing_ok=True)


def _run_on(addresses: Sequence[str], command: str, file: dict[str, Any]) -> None:
    key = file["auth"].get("ssh_private_key")
    options = launcher.ssh_options(key and str(Path(key).expanduser()))
    for address, cause in ssh_key.run_on(file["auth"]["ssh_user"], addresses, command, options).items():
        problem = f"{address} still has the cluster's secrets ({cause}); run `{command}` there"
        err.print(f"warning: {problem}", style="yellow")


def _ray_state(file: dict[str, Any]) -> Path:
    """The folder for Ray's state, which is valid only at one address and for one version of Ray."""
    name = f"ray-{metadata.version('ray')}-{file['cluster_name']}-{file['provider']['head_ip']}"
    return Path(STATE, name).expanduser()
