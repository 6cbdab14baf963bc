"""What the scheduler tells the workers about a step, beyond what vLLM does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_ATTRIBUTE = "specfleet_instructions"


class Span(NamedTuple):
    """Positions of a request that the drafter has yet to read."""

    request: str
    start: int
    end: int


class Lookup(NamedTuple):
    """The request's drafts in this step are the tokens that stand this far back in its own text."""

    request: str
    distance: int


@dataclass(frozen=True)
class Instructions:
    drafter_runs: bool
    catch_up: Sequence[Span] = ()
    lookups: Sequence[Lookup] = ()
    after_output: bool = False
    """Draft only after the step's tokens have been handed over, as V2 does by itself on a GPU."""


def instruct(scheduler_output: object, instructions: Instructions) -> None:
    """A plain attribute survives the pickling that takes a step to other processes."""
    setattr(scheduler_output, _ATTRIBUTE, instructions)


def instructions_in(scheduler_output: object) -> Instructions | None:
    """None for a warm-up run, and under vLLM's own scheduler."""
    return getattr(scheduler_output, _ATTRIBUTE, None)
