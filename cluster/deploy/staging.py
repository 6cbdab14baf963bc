"""Putting weights on every host that may load them, before any replica takes a GPU."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cluster.common.console import progress
from cluster.deploy.fit import Need
from cluster.deploy.nodes import Node, Visit, results
from configs.errors import UserError
from configs.models.checkpoints import Checkpoint
from configs.models.snapshots import local
from serve.ray.store import CLUSTER, Entry

SPARE_BYTES = 1 << 30
POLL_S = 2

STAGED = Entry("staged", msgspec.json.Decoder(list[tuple[Need, list[Checkpoint]]]), CLUSTER)
"""The weights of the fleet that runs, for a host to download before it joins."""


@dataclass(frozen=True)
class Cache:
    folder: str
    free_bytes: int
    missing_bytes: dict[str, int]
    """By the name of each checkpoint that is not whole."""

    @property
    def shortfall(self) -> str | None:
        needed = sum(self.missing_bytes.values())
        if not needed or needed + SPARE_BYTES <= self.free_bytes:
            return None
        return (
            f"{', '.join(self.missing_bytes)} would need {(needed + SPARE_BYTES) / 1e9:.1f} GB in "
            f"{self.folder}, which has {self.free_bytes / 1e9:.1f} GB free; "
            "make room, or start Ray with another HF_HOME"
        )


def caches(visit: Visit, wanted: Mapping[Node, Sequence[Checkpoint]]) -> dict[Node, Cache]:
    """Fails unless each host has, or may download and can hold, all that it needs."""
    found = visit.ask(inspect, {node: (checkpoints, _token()) for node, checkpoints in wanted.items()})
    if problems := [f"{node.address}: {cache.shortfall}" for node, cache in found.items() if cache.shortfall]:
        raise UserError(*problems)
    return found


def stage(visit: Visit, wanted: Mapping[Node, Sequence[Checkpoint]], found: Mapping[Node, Cache]) -> None:
    import ray

    lacking = {node: (wanted[node],) for node, cache in found.items() if cache.missing_bytes}
    if not lacking:
        return
    total = sum(sum(found[node].missing_bytes.values()) for node in lacking)
    names = sorted({name for node in lacking for name in found[node].missing_bytes})
    before = sum(visit.ask(stored_bytes, lacking).values())
    downloads = visit.start(download, lacking)
    with progress(f"Downloading {', '.join(names)} on {len(lacking)} host(s)") as tick:
        while ray.wait(list(downloads.values()), num_returns=len(downloads), timeout=POLL_S)[1]:
            done = min(total, sum(visit.ask(stored_bytes, lacking).values()) - before)
            tick(f"{done / 1e9:.1f} of {total / 1e9:.1f} GB")
        results(downloads)


def _token() -> str | None:
    from huggingface_hub import get_token

    return get_token()


# The rest runs on each host.


def inspect(checkpoints: Sequence[Checkpoint], token: str | None = None) -> Cache:
    from huggingface_hub import constants

    if token:
        os.environ["HF_TOKEN"] = token
    missing, problems = {}, list[str]()
    for checkpoint in map(local, checkpoints):
        try:
            if size := checkpoint.missing_bytes():
                missing[checkpoint.name] = size
        except UserError as error:
            problems += error.problems
    if problems:
        raise UserError(*problems)
    folder = Path(constants.HF_HUB_CACHE)
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return Cache(str(folder), shutil.disk_usage(existing).free, missing)


def download(checkpoints: Sequence[Checkpoint]) -> None:
    for checkpoint in checkpoints:
        local(checkpoint).fetch()


def stored_bytes(checkpoints: Sequence[Checkpoint]) -> int:
    """Files that are still arriving count too."""
    total = 0
    for checkpoint in checkpoints:
        snapshot = local(checkpoint).pin()
        for blob in (snapshot.parent.parent / "blobs").glob("*"):
            try:
                total += blob.stat().st_size
            except FileNotFoundError:  # It has just been renamed.
                continue
    return total
