"""What all policies in Serve's controller share: the cluster's nodes, and each other's claims on them."""

import contextlib
import functools
from collections.abc import Mapping

import ray
from ray.exceptions import RayError

from autoscale.replicas import Claim, share
from configs.models.memory import GIB
from configs.schema.fleet import RAY_ACCELERATOR_TYPES
from serve.ray import gcs

NODES_PERIOD_S = 3
CLAIM_LIFE_S = 10  # Claims expire, so that a deleted deployment frees its share.

_claims: dict[str, tuple[float, str, Claim]] = {}


def nodes(now_s: float) -> list[dict[str, float]]:
    """The resources of each node that may take replicas. Empty if Ray does not say."""
    return _nodes(int(now_s // NODES_PERIOD_S))


@functools.lru_cache(1)
def _nodes(_period: int) -> list[dict[str, float]]:
    with contextlib.suppress(RayError):
        draining = gcs.draining_node_ids()
        return [node["Resources"] for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining]
    return []


def grant(application: str, accelerator: str, claim: Claim, fixed: Mapping[str, int], now_s: float) -> int:
    """How many replicas an application may have, given the others' claims.

    `fixed` is what deployments without a policy hold. Claims count GPUs, or on CPUs GiB of memory.
    """
    is_new = application not in _claims
    _claims[application] = now_s, accelerator, claim
    for name in [name for name, (at_s, *_) in _claims.items() if now_s - at_s > CLAIM_LIFE_S]:
        del _claims[name]
    if is_new or not nodes(now_s):  # After a restart of the controller, the others have yet to claim.
        return claim.held
    kinds = {kind for _, kind, _ in _claims.values()} | fixed.keys()
    if accelerator != "cpu" and "gpu" in kinds:  # It may take any kind of GPU, so all kinds count as one.
        accelerator, kinds = "gpu", kinds - {"cpu"}
    else:
        kinds = {accelerator}
    total = sum(_capacity(node, accelerator) for node in nodes(now_s))
    available = total - sum(fixed.get(kind, 0) for kind in kinds)
    rivals = {name: each for name, (_, kind, each) in _claims.items() if kind in kinds}
    granted = share(rivals, available)[application]
    _claims[application] = now_s, _claims[application][1], claim._replace(held=granted)
    return granted


def _capacity(node: Mapping[str, float], accelerator: str) -> int:
    if accelerator == "cpu":
        return int(node.get("memory", 0) // GIB)
    kind = RAY_ACCELERATOR_TYPES.get(accelerator)
    return int(node.get("GPU", 0)) if not kind or f"accelerator_type:{kind}" in node else 0
