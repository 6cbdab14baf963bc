"""Takes the target's hidden states out of a step, for a head that runs elsewhere."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

from configs.errors import UserError
from serve.engine.workers.draft_loop import to_bytes


def expose_layers(runner: Any, head: Mapping[str, object]) -> None:
    """Have the target give the layers that the head reads. `head` is its speculative config."""
    config, model = runner.vllm_config, runner.get_model()
    speculative = SpeculativeConfig(
        **head, target_model_config=config.model_config, target_parallel_config=config.parallel_config
    )
    own = getattr(speculative.draft_model_config.hf_config, "eagle_config", None) or {}
    if own.get("use_aux_hidden_state", True):
        layers = own.get("eagle_aux_hidden_state_layer_ids") or get_eagle3_aux_layers_from_config(speculative)
        tap_layers(runner, layers or model.get_eagle3_default_aux_hidden_state_layers())


def tap_layers(runner: Any, layers: Sequence[int]) -> None:
    model = runner.get_model()
    if not hasattr(model, "set_aux_hidden_state_layers"):
        raise UserError(f"vLLM cannot give the inner layers of {type(model).__name__}, which a head reads")
    model.set_aux_hidden_state_layers(tuple(layers))
    runner.use_aux_hidden_state_outputs = True


def tapped(runner: Any, scheduled: Mapping[str, int], taps: Mapping[str, int]) -> dict[str, bytes]:
    """The last rows of these requests, between the model's run and the sampling. Both runners keep them."""
    state, states, end = runner.execute_model_state, {}, 0
    layers = state.aux_hidden_states or [state.hidden_states]
    rows = torch.cat([layer[: sum(scheduled.values())] for layer in layers], dim=-1)
    wanted = []
    for request in (getattr(state, "input_batch", None) or runner.input_batch).req_ids:
        end += scheduled[request]
        if request in taps:
            wanted.append((request, rows[end - taps[request] : end]))
    on_host = torch.cat([part for _, part in wanted]).cpu().split([len(part) for _, part in wanted])
    for (request, _), part in zip(wanted, on_host, strict=True):
        states[request] = to_bytes(part)
    return states
