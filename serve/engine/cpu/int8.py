"""A drafter's linear layers with 8-bit weights, for the few tokens of a draft pass.

Such a pass takes as long as its weights take to come from memory. torch's 8-bit kernels are slower than its
16-bit ones here, or round the activations too, which costs acceptance.
"""

import logging
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
import numpy as np
import torch

from serve.engine.cpu.graphs import launch

MAX_TOKENS = 10  # Beyond this, arithmetic is the limit, and the layer's own kernel is faster.
_STREAMS = 4  # Rows read at once. They lie far apart, so that each is part of one long sequential read.

Linear = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


def fits(weight: torch.Tensor) -> bool:
    shaped = weight.ndim == 2 and len(weight) % _STREAMS == 0
    return bool(shaped and weight.dtype == torch.bfloat16 and not weight.is_meta and _threads())


def with_8_bit_weights(weight: torch.Tensor, for_many_tokens: Linear) -> Linear:
    scales = weight.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30) / 127
    operands = (weight / scales).round().to(torch.int8).numpy(), scales.flatten().numpy()
    threads = _threads()

    def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if x.ndim != 2 or not 0 < len(x) <= MAX_TOKENS or x.dtype != torch.bfloat16:
            return for_many_tokens(x, weight, bias)
        y = x.new_empty(len(x), len(scales))
        launch(partial(_multiply, _bits(x.contiguous()), *operands, _bits(y), threads))
        return y if bias is None else y.add_(bias)

    return linear


@cache
def _threads() -> int:
    """Start Numba on torch's OpenMP threads, whose number it sets as it starts. 0 if it cannot."""
    os.environ.update(NUMBA_THREADING_LAYER="omp", NUMBA_NUM_THREADS=str(torch.get_num_threads()))
    try:
        numba.config.reload_config()
        return int(numba.get_num_threads())
    except (RuntimeError, ValueError) as error:
        logging.getLogger(__name__).warning("The drafter keeps its 16-bit weights: %s", error)
        return 0


def _bits(tensor: torch.Tensor) -> Any:
    return tensor.view(torch.uint16).numpy()


@numba.njit(inline="always")
def _to_bfloat16(value: Any) -> Any:
    return (np.float32(value).view(np.uint32) + 0x8000) >> 16


@numba.njit(cache=True, fastmath=True)
def _multiply_rows(bits: Any, weights: Any, scales: Any, y: Any, first: int, last: int) -> None:
    """Two tokens by four rows at a time, which is what the vector registers hold."""
    x = np.empty(bits.shape, np.float32)
    wide = x.view(np.uint32)
    for token in range(len(bits)):
        for i in range(bits.shape[1]):
            wide[token, i] = bits[token, i] << 16
    stride = len(weights) // _STREAMS
    for row in range(first, last):
        rows = (row, row + stride, row + 2 * stride, row + 3 * stride)
        for one in range(0, len(x), 2):
            two = min(one + 1, len(x) - 1)
            a1 = b1 = c1 = d1 = a2 = b2 = c2 = d2 = np.float32(0)
            for i in range(x.shape[1]):
                a, b = np.float32(weights[rows[0], i]), np.float32(weights[rows[1], i])
                c, d = np.float32(weights[rows[2], i]), np.float32(weights[rows[3], i])
                x1, x2 = x[one, i], x[two, i]
                a1, b1, c1, d1 = a1 + a * x1, b1 + b * x1, c1 + c * x1, d1 + d * x1
                a2, b2, c2, d2 = a2 + a * x2, b2 + b * x2, c2 + c * x2, d2 + d * x2
            for n, sums in enumerate(((a1, a2), (b1, b2), (c1, c2), (d1, d2))):
                y[one, rows[n]] = _to_bfloat16(sums[0] * scales[rows[n]])
                y[two, rows[n]] = _to_bfloat16(sums[1] * scales[rows[n]])


@numba.njit(cache=True, parallel=True)
def _multiply(x: Any, weights: Any, scales: Any, y: Any, parts: int) -> None:
    rows = len(weights) // _STREAMS
    for part in numba.prange(parts):
        _multiply_rows(
            x, weights, scales, y, rows * np.int64(part) // parts, rows * np.int64(part + 1) // parts
        )
