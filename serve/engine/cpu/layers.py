"""Fixes for layers that give wrong results on CPUs."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional
from vllm import _custom_ops as ops
from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

from serve.engine.patches.install import patch


def patch_context_keys(model: torch.nn.Module) -> None:
    """DFlash and DSpark normalise all layers' keys at once, which a CPU does with layer 0's weights."""
    for module in model.modules():
        if hasattr(module, "_k_norm_weights"):
            patch(module, "_normalize_context_k", partial(normalise_by_layer, module))


def normalise_by_layer(head: Any, keys: torch.Tensor) -> torch.Tensor:
    normalised = torch.empty_like(keys)
    for out, layer_keys, weight in zip(normalised, keys, head._k_norm_weights, strict=True):
        ops.rms_norm(out, layer_keys, weight, head._rms_norm_eps)
    return normalised


def patch_adapters() -> None:
    """A token with no adapter has the slot -1, which a CPU takes for the last adapter's."""
    for module in (lora_ops, punica_cpu):
        patch(module, "bgmv_expand", partial(only_with_adapters, module.bgmv_expand))
        patch(module, "bgmv_expand_slice", partial(only_with_adapters, module.bgmv_expand_slice))


def only_with_adapters(
    expand: Callable[..., None],
    inputs: torch.Tensor,
    weights: torch.Tensor,
    outputs: torch.Tensor,
    slots: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> None:
    expand(inputs.masked_fill((slots < 0)[:, None], 0), weights, outputs, slots, *args, **kwargs)


def patch_linear_attention() -> None:
    """vLLM updates a gated delta net's convolution state as if every draft had `max_k` tokens."""
    patch(gdn_attention, "_spec_forward", verify_linear_attention)


def verify_linear_attention(
    layer: Any,
    batch: Any,
    inputs: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    histories: torch.Tensor,
    states: torch.Tensor,
    width: int,
    _history_length: int,
) -> torch.Tensor:
    requests = batch.num_spec_decodes
    starts = batch.spec_query_start_loc[: requests + 1].int().contiguous()
    slots = batch.spec_state_indices_tensor[:requests].int().contiguous()
    accepted = batch.num_accepted_tokens[:requests].int().contiguous()
    weight = gdn_attention._unpacked_conv_weight(layer).unsqueeze(1)
    mixed = torch.empty_like(inputs)
    for (start, end), slot, kept in zip(
        pairwise(starts.tolist()), slots[:, 0].tolist(), accepted.tolist(), strict=True
    ):
        if end > start:
            history = histories[slot]
            window = torch.cat(
                [history[:, kept - 1 : kept + width - 2], inputs[start:end].T.to(history.dtype)], dim=1
            )
            mixed[start:end] = functional.conv1d(window, weight, layer.conv1d.bias, groups=len(window)).T
            history[:, : window.shape[1] - 1] = window[:, 1:]
    query, key, value = layer.rearrange_mixed_qkv(
        functional.silu(mixed) if layer.activation == "silu" else mixed
    )
    return ops.fused_sigmoid_gating_delta_rule_update_spec_cpu(
        A_log=layer.A_log,
        dt_bias=layer.dt_bias,
        q=query.squeeze(0),
        k=key.squeeze(0),
        v=value.squeeze(0),
        a=a,
        b=b,
        initial_state_source=states,
        spec_state_indices=slots,
        num_accepted_tokens=accepted,
        cu_seqlens=starts,
        use_qk_l2norm_in_kernel=True,
    )
