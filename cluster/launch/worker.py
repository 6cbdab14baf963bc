"""Joining a worker to the cluster. The head's autoscaler may ask again at any time, so this is idempotent."""

import os
from collections.abc import Sequence

from cluster.common.console import err
from cluster.deploy import staging
from cluster.launch import daemons, records
from cluster.launch.host_list import Host
from configs.checks import masks
from configs.errors import UserError
from serve.ray import gcs
from serve.ray.placement import DRAFTERS


def join(command: Sequence[str], head: str) -> None:
    daemons.set_environment()
    gcs.connect(head)
    own = daemons.this_host(records.HOSTS.read() or [])
    if daemons.live_raylet():
        err.print(f"{own.address} is in the cluster already.")
    elif records.drained(own.address).read():
        err.print(f"{own.address} is drained, and stays out until `specfleet cluster drain --undo`.")
    else:
        try:
            daemons.stop(force=True)
            problems = list(masks.on_host(os.environ, is_amd=True)) if masks.ROCR in os.environ else []
            if problems:
                raise UserError(*problems)
            _stage(own)
            daemons.start(command, own)
        except UserError as error:
            records.refusal(own.address).write("; ".join(error.problems))
            raise


def _stage(own: Host) -> None:
    """Download the fleet's weights before joining, since Serve may place a replica here at once."""
    wanted = [
        checkpoint
        for need, checkpoints in staging.STAGED.read() or []
        if (need.is_pool or own.role != DRAFTERS)
        and (own.accelerator in (None, "gpu", need.accelerator) or need.accelerator in _usable(own))
        for checkpoint in checkpoints
    ]
    if shortfall := staging.inspect(wanted).shortfall:
        raise UserError(shortfall)
    staging.download(wanted)


def _usable(own: Host) -> tuple[str, ...]:
    return ("cpu",) if own.accelerator == "cpu" else ("cpu", "gpu")
