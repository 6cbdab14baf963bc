"""Waiting for the listed workers. `ray up` itself succeeds whether or not any joins."""

import time
from typing import Any

from cluster.common.console import progress
from cluster.deploy.nodes import live_nodes
from cluster.launch import autoscaler, records

POLL_S = 1

_SET_UP_FAILED = "its setup failed; `ray monitor` shows how"
_STALLED = {
    "waiting-for-ssh": "it does not answer SSH from the head; check its address, the user and the key",
    "update-failed": _SET_UP_FAILED,
    "uninitialized": _SET_UP_FAILED,  # Where Ray leaves a worker after a failure.
    "up-to-date": "Ray started there, but it does not reach the head; open all ports between the hosts",
    "": "Ray's autoscaler has not started it; `ray monitor` shows why",
}


def missing_workers(gcs: Any, cluster_name: str, patience_s: float, limit_s: float) -> dict[str, str]:
    """Each with its cause. One that is being set up has `limit_s`, and others have `patience_s`."""
    _, *workers = (host.address for host in records.HOSTS.get(gcs) or [])
    began = time.monotonic()
    last_seen = dict.fromkeys(workers, ("", began))
    with progress(f"Waiting for {len(workers)} worker(s)") as tick:
        while True:
            now, joined = time.monotonic(), {node.address for node in live_nodes()}
            for address, stage in autoscaler.progress(cluster_name).items():
                if address in last_seen and last_seen[address][0] != stage:
                    last_seen[address] = stage, now
            absent = [each for each in workers if each not in joined and not records.drained(each).get(gcs)]
            causes = {}
            for address in absent:
                stage, since = last_seen[address]
                if refusal := records.refusal(address).get(gcs):
                    causes[address] = refusal
                elif stage in _STALLED and now - since > patience_s + (0 if stage else 60):
                    causes[address] = _STALLED[stage]
                elif now - began > limit_s:
                    causes[address] = (
                        f"it is still being set up after {limit_s:.0f} s; `ray monitor` shows it"
                    )
            if len(causes) == len(absent):
                return causes
            tick(", ".join(f"{address} {last_seen[address][0]}".strip() for address in absent[:4]))
            time.sleep(POLL_S)
