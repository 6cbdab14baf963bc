"""What a host has installed, and whether it can run replicas. `facts` runs on the host itself."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from cluster.common import host
from cluster.deploy.connection import raylets
from cluster.deploy.nodes import Node
from configs.checks import masks
from configs.errors import UserError

PACKAGES = ("autoscale", "cluster", "configs", "serve")
ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Facts:
    specfleet: str
    """Its version, and a digest of its code."""
    vllm: str
    built_for: str
    free_memory: int
    problems: list[str]


def facts(node: Node) -> Facts:
    problems: list[str] = []
    try:
        host.require_pinned_vllm()
    except UserError as error:
        problems += error.problems
    for raylet in raylets():
        if raylet.node_id == node.id and node.gpus:
            problems += (f"{text}, and restart Ray there" for text in masks.on_host(raylet.env, node.is_amd))
    vllm = next(iter(host.vllm_builds().values()), "")
    return Facts(build(), vllm, host.default_accelerator(), host.available_memory(), problems)


def differences(found: Mapping[Node, Facts]) -> list[str]:
    """A warning for each host whose specfleet differs from this command's."""
    own = build()
    return [
        f"{node.address} has specfleet {fact.specfleet}, and this command is {own}; install the same on both"
        for node, fact in found.items()
        if fact.specfleet != own
    ]


def build() -> str:
    digest = hashlib.sha256()
    for path in sorted(path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{metadata.version('specfleet')}+{digest.hexdigest()[:8]}"
