"""What is asked of a drafter, and what it gives, wherever it runs."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, Self

import msgspec

NoiseKind = Literal["murmur3", "splitmix64"]  # The hash of V2's sampler, and that of V1's on a CPU.


class Noise(msgspec.Struct, frozen=True, array_like=True):
    """How the target will sample a request's next tokens, so that a drafter can draw the same noise."""

    kind: NoiseKind
    seed: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
    keys: list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]
    """For each coming token, what sets its noise apart: its position, or a draw from the seed."""
    temperature: Annotated[float, msgspec.Meta(gt=0)]
    top_k: float
    top_p: float
    min_p: float
    is_shared: bool
    """If not, the draft is greedy, and the noise only gives it a `rival`."""


class Job(msgspec.Struct, frozen=True, array_like=True):
    """Read these tokens of a request, and then draft up to `length` more."""

    request: str
    start: int
    tokens: list[int]
    length: int
    states: bytes = b""
    """For a head: the target's hidden states at the position before each token."""
    noise: Noise | None = None
    survival: float = 1.0
    """If the last of `tokens` are themselves a draft: the chance that they will all be accepted."""


class Draft(msgspec.Struct, frozen=True, array_like=True):
    request: str
    tokens: list[int]
    confidences: list[float]
    """The drafter's own probability for each token."""
    rival: int | None = None
    """For a sampled request: its first token, had the drafter done the opposite about the noise."""

    @classmethod
    def of(cls, request: str, guesses: Sequence["Guess"]) -> Self:
        """From the best token of each guess."""
        tokens, confidences = [each.tokens[0] for each in guesses], [each.confidences[0] for each in guesses]
        return cls(request, tokens, confidences, guesses[0].rival if guesses else None)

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
    noise: Noise | None = None
    drafted: int = 0
    """How many tokens have been drafted before this row's guess, which picks its key of the noise."""


class Guess(NamedTuple):
    """The likeliest tokens after a row, best first."""

    tokens: list[int]
    confidences: list[float]
    states: bytes = b""
    rival: int | None = None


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
