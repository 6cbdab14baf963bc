"""A cheaper draft pass on CPUs, where a small model spends more time between its matmuls than in them."""

import torch
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm

_VECTOR_WIDTH = 32


def fuse_small_operations(drafter: torch.nn.Module) -> None:
    """Use vLLM's own fused kernels, which it leaves to the compiler. They round differently; drafts may."""
    for module in drafter.modules():
        if type(module) is RMSNorm and module.pass_weight and module.variance_size_override is None:
            _fuse_norm(module)
        elif type(module) is SiluAndMul:
            module.forward = _silu_and_mul


def _fuse_norm(norm: RMSNorm) -> None:
    unfused, weight, epsilon = norm.forward, norm.weight.data, norm.variance_epsilon
    add_and_norm = torch.ops._C.fused_add_rms_norm.default

    def forward(x: torch.Tensor, residual: torch.Tensor | None = None) -> object:
        if residual is None or x.shape[-1] % _VECTOR_WIDTH:
            return unfused(x, residual)
        add_and_norm(x, residual, weight, epsilon)
        return x, residual

    norm.forward = forward


def _silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    if x.shape[-1] % (2 * _VECTOR_WIDTH):
        return SiluAndMul.forward_native(x)
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
    torch.ops._C.silu_and_mul.default(out, x)
    return out
