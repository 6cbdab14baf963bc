"""What is asked of a drafter, and what it gives, wherever it runs."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec


class Job(msgspec.Struct, frozen=True, array_like=True):
    """Read these tokens of a request, and then draft up to `length` more."""

    request: str
    start: int
    tokens: list[int]
    length: int
    states: bytes = b""
    """For a head: the target's hidden states at the position before each token."""


class Draft(msgspec.Struct, frozen=True, array_like=True):
    request: str
    tokens: list[int]
    confidences: list[float]
    """The drafter's own probability for each token."""

    def trials(self, truth: Sequence[int]) -> list[tuple[float, bool]]:
        """Each token against the text that followed, up to the first that is wrong. Verified or not."""
        trials = []
        for token, confidence, true in zip(self.tokens, self.confidences, truth, strict=False):
            trials.append((confidence, token == true))
            if token != true:
                break
        return trials


class Row(NamedTuple):
    """One request's part in one pass of a drafter."""

    start: int
    tokens: Sequence[int]
    states: bytes = b""
    """A head's other input: the target's hidden states, or its own from the pass before."""
    own_states: bool = False


class Guess(NamedTuple):
    """The likeliest tokens after a row, best first."""

    tokens: list[int]
    confidences: list[float]
    states: bytes = b""


class DrafterCapacity(NamedTuple):
    """The sizes and limits of the drafter's engine."""

    blocks: int
    block_size: int
    reach: int
    """The longest context, in tokens."""
    vocabulary: int
    state_bytes: int
    """The size of the target's hidden states for one token. 0 unless the drafter is a head."""
    tokens: int
    """The most tokens in one pass."""
    rows: int
    """The most rows in one pass."""
    rows_ahead: int
    """The most rows in one pass that draft ahead."""


class Pass(NamedTuple):
    """The input of one forward pass of the drafter."""

    rows: list[Row]
    tables: list[list[int]]
    """Each row's block table."""
    copies: list[tuple[int, int]]
    """KV blocks to copy before the pass, as (source, destination)."""
