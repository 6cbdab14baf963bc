"""Pearson's test. SciPy has it too, but Transformers imports SciPy if it can, which slows every engine's start."""

import torch


def p_value(counts, expected):
    statistic = sum((count - mean) ** 2 / mean for count, mean in zip(counts, expected, strict=True))
    halves = torch.tensor([len(counts) - 1, statistic], dtype=torch.float64) / 2
    return torch.special.gammaincc(*halves).item()
