"""Ray's autoscaler, which on a list of hosts has one job: to start Ray on each worker over SSH."""

import os
import subprocess
import time
from pathlib import Path

import psutil

from cluster.common.processes import end
from cluster.common.waiting import polling
from cluster.deploy.connection import Raylet
from cluster.deploy.nodes import live_nodes
from cluster.launch import records
from cluster.launch.daemons import rays_folder
from cluster.launch.ray_file import BOOTSTRAP
from serve.ray import launcher

POLL_S = 1
START_S = 60
"""The extra time that the autoscaler has to begin on a worker."""

_SET_UP_FAILED = "its setup failed; `ray monitor` shows how"
_STALLED = {
    "waiting-for-ssh": "it does not answer SSH from the head; check its address, the user and the key",
    "update-failed": _SET_UP_FAILED,
    "uninitialized": _SET_UP_FAILED,  # Where Ray leaves a worker after a failure.
    "up-to-date": "Ray started there, but it does not reach the head; open all ports between the hosts",
    "": "Ray's autoscaler has not started it; `ray monitor` shows why",
}


def restart(head: Raylet, cluster_name: str) -> None:
    """Start it without its state, which holds old addresses, and workers that it would never try again."""
    stop(head)
    launcher.state_file(rays_folder(), cluster_name).unlink(missing_ok=True)
    with (head.logs / "monitor.out").open("ab") as log:
        subprocess.Popen(
            launcher.autoscaler_command(head.head, Path(BOOTSTRAP).expanduser(), head.logs),
            env=os.environ | {"RAY_TMPDIR": str(rays_folder().parent)},  # For its state.
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def stop(head: Raylet) -> None:
    for process in psutil.process_iter(["cmdline"]):
        if launcher.is_autoscaler(process.info["cmdline"] or [], head.head):
            end([process, *process.children(recursive=True)])


def wait_for_workers(cluster_name: str, patience_s: float, limit_s: float) -> dict[str, str]:
    """Returns the cause for each listed worker that has not joined. `ray up` succeeds either way.

    A worker that is being set up has `limit_s` to join, and one that is stalled has `patience_s`.
    """
    _, *workers = (host.address for host in records.HOSTS.read() or [])
    began = time.monotonic()
    last_seen = dict.fromkeys(workers, ("", began))
    with polling(POLL_S, activity=f"Waiting for {len(workers)} worker(s)") as pause:
        while True:
            now, joined = time.monotonic(), {node.address for node in live_nodes()}
            for address, stage in launcher.host_stages(rays_folder(), cluster_name).items():
                if address in last_seen and last_seen[address][0] != stage:
                    last_seen[address] = stage, now
            absent = [each for each in workers if each not in joined and not records.drained(each).read()]
            causes = {}
            for address in absent:
                stage, since = last_seen[address]
                if refusal := records.refusal(address).read():
                    causes[address] = refusal
                elif stage in _STALLED and now - since > patience_s + (0 if stage else START_S):
                    causes[address] = _STALLED[stage]
                elif now - began > limit_s:
                    causes[address] = (
                        f"it is still being set up after {limit_s:.0f} s; `ray monitor` shows it"
                    )
            if len(causes) == len(absent):
                return causes
            pause(", ".join(f"{address} {last_seen[address][0]}".strip() for address in absent[:4]))
