"""Takes the target's hidden states out of a step, for a head that runs in a pool or is being trained."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

from serve.engine.workers.draft_loop import to_bytes


def layers_read_by(head: Mapping[str, object], config: VllmConfig, target: Any) -> Sequence[int]:
    """The target's inner layers that a head reads, if any. `head` is its speculative config."""
    speculative = SpeculativeConfig(
        **head, target_model_config=config.model_config, target_parallel_config=config.parallel_config
    )
    own = getattr(speculative.draft_model_config.hf_config, "eagle_config", None) or {}
    if not own.get("use_aux_hidden_state", True):
        return ()
    layers = own.get("eagle_aux_hidden_state_layer_ids") or get_eagle3_aux_layers_from_config(speculative)
    return tuple(layers or target.get_eagle3_default_aux_hidden_state_layers())


def last_rows(
    layers: Sequence[torch.Tensor],
    requests: Sequence[str],
    scheduled: Mapping[str, int],
    wanted: Mapping[str, int],
) -> dict[str, bytes]:
    """The states of each request's last `wanted` tokens. `requests` is in the order of the batch."""
    rows = torch.cat([layer[: sum(scheduled.values())] for layer in layers], dim=-1)
    parts, end = {}, 0
    for request in requests:
        end += scheduled[request]
        if request in wanted:
            parts[request] = rows[end - wanted[request] : end]
    on_host = torch.cat(list(parts.values())).cpu().split([len(part) for part in parts.values()])
    return {request: to_bytes(part) for request, part in zip(parts, on_host, strict=True)}
