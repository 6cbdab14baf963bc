"""Joining a worker to the cluster. The head asks for this whenever it is in doubt, so it may be repeated."""

import os
from collections.abc import Sequence
from typing import Any

from cluster.common.console import err
from cluster.deploy import staging
from cluster.launch import daemons, records
from cluster.launch.host_list import Host
from configs.checks import masks
from configs.errors import UserError
from serve.ray.placement import DRAFTERS


def join(command: Sequence[str], head: str) -> None:
    daemons.set_environment()
    gcs = records.store(head)
    own = daemons.this_host(records.HOSTS.get(gcs) or [])
    if daemons.member(gcs):
        err.print(f"{own.address} is in the cluster already.")
    elif records.drained(own.address).get(gcs):
        err.print(f"{own.address} is drained, and stays out until `specfleet cluster drain --undo`.")
    else:
        try:
            daemons.stop(force=True)
            if masks.ROCR in os.environ and (problems := list(masks.on_host(os.environ, is_amd=True))):
                raise UserError(*problems)
            _stage(gcs, own)
            daemons.start(command, own)
        except UserError as error:
            records.refusal(own.address).put(gcs, "; ".join(error.problems))
            raise


def _stage(gcs: Any, own: Host) -> None:
    """Before it joins, since Serve may give it a replica at once."""
    wanted = [
        checkpoint
        for need, checkpoints in records.STAGED.get(gcs) or []
        if (need.is_pool or own.role != DRAFTERS)
        and (own.accelerator in (None, "gpu", need.accelerator) or need.accelerator in _usable(own))
        for checkpoint in checkpoints
    ]
    if shortfall := staging.inspect(wanted).shortfall:
        raise UserError(shortfall)
    staging.download(wanted)


def _usable(own: Host) -> tuple[str, ...]:
    return ("cpu",) if own.accelerator == "cpu" else ("cpu", "gpu")
