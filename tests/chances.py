"""Pearson's test. With SciPy installed, Transformers would import it, and every engine start slower."""

import torch


def pearson_p(counts, expected):
    statistic = sum((count - mean) ** 2 / mean for count, mean in zip(counts, expected, strict=True))
    halves = torch.tensor([len(counts) - 1, statistic], dtype=torch.float64) / 2
    return torch.special.gammaincc(*halves).item()
