"""Which lengths of draft an engine's attention backends can take in one step.

Under asynchronous scheduling, the host counts a request's drafts in flight as accepted, and only the device
knows its true context. Some backends, such as ROCm's for MLA, decode only rows as long as the batch's first.
They take the first odd row and all after it for prefills, and read a prefill's context from the host. Such a
row then attends to rejected tokens.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# Metadata builders that take every row's context from the device. A subclass may not, so it does not count.
ANY_LENGTHS = frozenset(
    {
        "AiterFlashAttentionMetadataBuilder",
        "CPUAttentionMetadataBuilder",
        "GDNAttentionMetadataBuilder",
        "RocmAiterUnifiedAttentionMetadataBuilder",
        "RocmAttentionMetadataBuilder",
        "TritonAttentionMetadataBuilder",
    }
)


@dataclass(frozen=True)
class AttentionLimits:
    """The defaults are safe with any backend."""

    equal_drafts: bool = True
    longest_decode: float = 1
    """A row of more tokens is taken for a prefill."""


NO_LIMITS = AttentionLimits(equal_drafts=False, longest_decode=math.inf)


def limits_of(builders: Iterable[Any]) -> AttentionLimits:
    """From the metadata builders of an asynchronous model runner."""
    strict = [builder for builder in builders if type(builder).__name__ not in ANY_LENGTHS]
    if not strict:
        return NO_LIMITS
    return AttentionLimits(True, min(builder.reorder_batch_threshold or math.inf for builder in strict))


def strictest(limits: Iterable[AttentionLimits]) -> AttentionLimits:
    """The stages of a pipeline may have different backends."""
    return min(limits, key=lambda each: (not each.equal_drafts, each.longest_decode))
