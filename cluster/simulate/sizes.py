"""What the estimate needs to know of a checkpoint: from `known.yaml`, or else from its `config.json`."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from autoscale.simulation.estimated import Size
from configs.checks.parallelism import tensor_parallel_sizes
from configs.checks.setup import Setup
from configs.errors import UserError
from configs.models.checkpoints import Checkpoint
from configs.models.footprint import is_estimable, kv_values, weight_bytes
from configs.models.model_config import ModelConfig
from configs.schema.fleet import Model

RANKS = (1, 2, 4, 8)
_LONG_TOKENS = 1 << 30
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")


@dataclass(frozen=True)
class CheckpointSizes:
    size: Size
    ranks: tuple[int, ...]
    """The tensor-parallel sizes that it allows."""
    acceptance: Mapping[str, float]
    """As published, by drafting method."""
    long_kv_bytes: float
    """A lower bound on the KV cache bytes per token of a long request."""


@functools.cache
def checkpoint_sizes(checkpoint: Checkpoint, context_tokens: int) -> CheckpointSizes:
    if known := _known().get(checkpoint.name):
        weights, active, cache = (
            known["weight_gb"] * 1e9,
            known["active_billions"] * 1e9,
            known["kv_kb"] * 1e3,
        )
        size = Size(weights, active, known["layers"], cache, known.get("kv_shards", RANKS[-1]))
        long_cache = known.get("long_kv_kb", known["kv_kb"]) * 1e3
        return CheckpointSizes(
            size, tuple(known.get("ranks", RANKS)), known.get("acceptance", {}), long_cache
        )
    config = checkpoint.model_config()
    if not is_estimable(config):
        raise UserError(
            f"{checkpoint.name}: config.json does not tell its sizes; `simulate --calibrate` needs none"
        )
    allowed = tensor_parallel_sizes(Setup(Model(name="any", model=checkpoint.name), config))
    return CheckpointSizes(
        _size(config, context_tokens), tuple(allowed), {}, _size(config, _LONG_TOKENS).kv_bytes
    )


def known_context(checkpoint: Checkpoint) -> int:
    """0 unless it is in `known.yaml`."""
    return int(_known().get(checkpoint.name, {}).get("context", 0))


def _size(config: ModelConfig, context_tokens: int) -> Size:
    values = {key: value for key, value in config.values.items() if key != "quantization_config"}
    if config.experts:
        used = config.count("num_experts_per_tok", "top_k_experts") or min(config.experts, 8)
        values |= dict.fromkeys(_EXPERT_COUNTS, used)
    return Size(
        weight_bytes=weight_bytes(config),
        active_parameters=weight_bytes(replace(config, values=values, name=""), value_bytes=1),
        layers=config.layers,
        kv_bytes=2 * kv_values(config, context_tokens) / context_tokens,
        kv_shards=1 if config.latent_kv else config.kv_heads,
    )


@functools.cache
def _known() -> Any:
    return yaml.safe_load(Path(__file__).with_name("known.yaml").read_bytes())
