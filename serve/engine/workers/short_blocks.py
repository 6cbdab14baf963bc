"""Lets DFlash and DSpark draft a short block on V2, where vLLM always drafts the longest.

A short block costs less in a large batch, and its tokens are right more often. Each length has its graphs.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from serve.engine.patches.install import patch, patched

SHORT_MANAGER = "short_cudagraph_manager"


class ShortBlocks:
    def __init__(self, speculator: Any, lengths: Sequence[int]) -> None:
        """`lengths` ascend, and end with the whole block."""
        self._speculator = speculator
        self._shapes = {length: _shape(speculator, length) for length in lengths[:-1]}
        self._stock_make_managers = patch(speculator, "init_cudagraph_manager", self._make_managers)
        self._stock_capture = patch(speculator, "capture", self._capture)

    @contextmanager
    def drafting(self, k: int) -> Iterator[None]:
        """Within it, the speculator is one that was made for the shortest block of `k` tokens or more."""
        with ExitStack() as stack:
            if length := next((length for length in self._shapes if length >= k), None):
                manager = getattr(self._speculator, f"{SHORT_MANAGER}_{length}", None)
                for name, value in {**self._shapes[length], "query_cudagraph_manager": manager}.items():
                    stack.enter_context(patched(self._speculator, name, value))
            yield

    def _make_managers(self, mode: Any) -> None:
        """As the speculator's attributes, vLLM drops them after it has measured their memory."""
        speculator = self._speculator
        self._stock_make_managers(mode)
        for length in self._shapes:
            with self.drafting(length):
                self._stock_make_managers(mode)
                setattr(speculator, f"{SHORT_MANAGER}_{length}", speculator.query_cudagraph_manager)

    def _capture(self) -> None:
        self._stock_capture()
        for length in reversed(self._shapes):
            with self.drafting(length):
                self._stock_capture()


def _shape(speculator: Any, length: int) -> dict[str, Any]:
    """The attributes that depend on a block's length. The outputs are views of those that vLLM reads."""
    queries = speculator.num_query_per_req - speculator.num_speculative_steps + length
    requests = torch.arange(speculator.max_num_reqs, device=speculator.device)
    shape = {
        "num_speculative_steps": length,
        "num_query_per_req": queries,
        "sample_col": speculator.sample_col[:length].repeat(len(requests)),
        "draft_tokens": speculator.draft_tokens[:, :length],
        "draft_token_confidence_probs": speculator.draft_token_confidence_probs[:, :length],
    }
    return shape | ({"_anchor_idx": requests * queries} if hasattr(speculator, "_anchor_idx") else {})
