"""Fast linear layers for 16-bit models on x86 processors that have no 16-bit arithmetic (AVX2).

There vLLM falls back on a kernel that reads the weights once for every token. Verifying K drafts then costs
K more steps, so neither batching nor speculation can gain. FBGEMM, which torch ships, reads 16-bit weights
once for the whole batch and multiplies in float32.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from vllm.model_executor.layers import utils as layers

from serve.engine.patches.install import patched

_dispatch = layers.dispatch_cpu_unquantized_gemm
_MAX_PACKERS = 4  # Each holds a float32 copy of its layer.


@contextmanager
def patched_16_bit_matmul() -> Iterator[None]:
    """For layers loaded in the block. Packing one is slow and uses one core, so several run at once."""
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_PACKERS)) as packers:
        has_fbgemm = "fbgemm" in torch.backends.quantized.supported_engines
        dispatch = partial(_pack, packers) if has_fbgemm else _dispatch
        with patched(layers, "dispatch_cpu_unquantized_gemm", dispatch):
            yield


def _pack(packers: ThreadPoolExecutor, layer: torch.nn.Module, remove_weight: bool) -> None:
    weight = layer.weight
    if weight.is_meta or weight.ndim != 2 or not _falls_back(weight.dtype) or not _fits_float16(weight):
        _dispatch(layer, remove_weight)
        return
    packed = packers.submit(lambda: torch.ops.quantized.linear_prepack_fp16(weight.float(), None))
    multiply = torch.ops.quantized.linear_dynamic_fp16.default

    def linear(x: torch.Tensor, _weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        y = multiply(x.float(), packed.result())
        return (y if bias is None else y + bias).to(x.dtype)

    layer.cpu_linear = linear
    if remove_weight:
        layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)


def _falls_back(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported()


def _fits_float16(weight: torch.Tensor) -> bool:
    """Float16 holds every bfloat16 from 2^-17 to 65504 exactly, and smaller ones to within 2^-25."""
    low, high = weight.aminmax()
    return bool(max(-low, high) <= torch.finfo(torch.float16).max)
