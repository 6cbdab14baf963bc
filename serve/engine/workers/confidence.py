"""Lets DSpark's confidence head cut each draft where its tokens stop being worth their verification.

An asynchronous scheduler fixes a step before its drafts exist, so the worker makes the cut, and the scheduler
counts the cut tokens as rejected. The cut is made before the target sees the draft, so it biases nothing.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput

from serve.engine.instructions import Threshold
from serve.engine.patches.install import patch


def has_confidence_head(speculator: Any) -> bool:
    """vLLM drops the head if the checkpoint has no weights for it."""
    return hasattr(speculator, "use_confidence_head") and speculator.model.model.confidence_head is not None


class ConfidenceCutter:
    def __init__(self, speculator: Any) -> None:
        """Create it before graphs are captured, so that they include the head."""
        patch(speculator, "use_confidence_head", True)
        self._speculator = speculator
        self._copied = torch.cuda.Event(blocking=True)
        self._requests: Sequence[str] = ()
        self._chances = torch.empty(0, 0)

    def copy_chances(self, requests: Sequence[str]) -> None:
        """Start copying to the host the chance that each new draft token and all before it are accepted."""
        chances = self._speculator.draft_token_confidence_probs[: len(requests)].cumprod(dim=1)
        self._requests, self._chances = requests, chances.to("cpu", non_blocking=True)
        self._copied.record()

    def cuts(self, step: SchedulerOutput, threshold: Threshold) -> dict[str, int]:
        """How many tokens to cut, by request. It waits for the last step's drafts.

        The first token always stays, so that the controller can tell a useless drafter from a modest one.
        """
        self._copied.synchronize()
        worthwhile = (self._chances >= threshold.chance).sum(dim=1).clamp(min=1).tolist()
        drafts = step.scheduled_spec_decode_tokens
        return {
            request: len(drafts[request]) - length
            for request, length in zip(self._requests, worthwhile, strict=True)
            if request in threshold.requests and len(drafts[request]) > length
        }


def shortened(step: SchedulerOutput, cuts: dict[str, int]) -> SchedulerOutput:
    """A copy, because a scheduler in this process still needs the step as it planned it."""
    short = copy(step)
    short.total_num_scheduled_tokens -= sum(cuts.values())
    short.num_scheduled_tokens = step.num_scheduled_tokens | {
        request: step.num_scheduled_tokens[request] - cut for request, cut in cuts.items()
    }
    short.scheduled_spec_decode_tokens = step.scheduled_spec_decode_tokens | {
        request: step.scheduled_spec_decode_tokens[request][:-cut] for request, cut in cuts.items()
    }
    return short
