"""A cheaper pass for a draft model on CPUs. Its rounding can change a draft, but never an answer."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from vllm.model_executor.layers import utils as layers
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm

from serve.engine.cpu import graphs, int8
from serve.engine.patches.install import patch, patched

_VECTOR_WIDTH = 32


def tune_on_loading(proposer: Any, ranks: int) -> None:
    """vLLM repacks and drops a layer's weights as it loads them, so call this before it does."""
    stock_load = proposer.load_model

    def load_model(*args: Any, **kwargs: Any) -> None:
        with packing_8_bits():
            stock_load(*args, **kwargs)
        fuse_small_operations(proposer.model)
        if ranks == 1:  # Ranks communicate through Python, which a replay would skip.
            graphs.replay_small_passes(proposer.model)

    patch(proposer, "load_model", load_model)


def packing_8_bits() -> AbstractContextManager[object]:
    """For the layers that are loaded in the block."""
    dispatch = layers.dispatch_cpu_unquantized_gemm

    def dispatch_with_8_bits(layer: torch.nn.Module, remove_weight: bool) -> None:
        weight = layer.weight.data
        dispatch(layer, remove_weight)
        if int8.fits(weight):
            layer.cpu_linear = int8.with_8_bit_weights(weight, layer.cpu_linear)

    return patched(layers, "dispatch_cpu_unquantized_gemm", dispatch_with_8_bits)


def fuse_small_operations(drafter: torch.nn.Module) -> None:
    """Use vLLM's fused kernels. vLLM itself relies on the compiler to fuse these, and eager mode has none."""
    for module in drafter.modules():
        if type(module) is RMSNorm and module.pass_weight and module.variance_size_override is None:
            _fuse_norm(module)
        elif type(module) is SiluAndMul:
            patch(module, "forward", _silu_and_mul)


def _fuse_norm(norm: RMSNorm) -> None:
    unfused, weight, epsilon = norm.forward, norm.weight.data, norm.variance_epsilon
    add_and_norm = torch.ops._C.fused_add_rms_norm.default

    def forward(x: torch.Tensor, residual: torch.Tensor | None = None) -> object:
        if residual is None or x.shape[-1] % _VECTOR_WIDTH:
            return unfused(x, residual)
        add_and_norm(x, residual, weight, epsilon)
        return x, residual

    patch(norm, "forward", forward)


def _silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    if x.shape[-1] % (2 * _VECTOR_WIDTH):
        return SiluAndMul.forward_native(x)
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
    torch.ops._C.silu_and_mul.default(out, x)
    return out
