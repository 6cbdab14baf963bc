"""What the scheduler tells the workers about a step, beyond what vLLM does, and what they answer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_ATTRIBUTE = "specfleet_instructions"
_SECONDS = "specfleet_seconds"
_STATES = "specfleet_states"


class Span(NamedTuple):
    """Some positions of a request."""

    request: str
    start: int
    end: int


class Lookup(NamedTuple):
    """How a request's text is expected to go on. Only the device knows how far into that it has got."""

    request: str
    start: int
    """The position of the first of `tokens`."""
    tokens: list[int]
    has_draft: bool
    """The drafter has drafted too. Its draft stays if the text has already left `tokens`."""


@dataclass(frozen=True)
class Instructions:
    drafter_runs: bool = False
    catch_up: Sequence[Span] = ()
    """What the drafter has slept through, and must read first."""
    host_drafts: Collection[str] = ()
    """These requests' draft tokens are the scheduler's. V2 otherwise reads only how many there are."""
    lookups: Sequence[Lookup] = ()
    after_output: bool = False
    """The scheduler fetches the drafts itself, once the step's tokens have been handed over."""
    state_rows: Mapping[str, int] = field(default_factory=dict)
    """Send back the hidden states of so many of these requests' last positions."""


def instruct(scheduler_output: object, instructions: Instructions) -> None:
    """A plain attribute survives the pickling that takes a step to other processes."""
    setattr(scheduler_output, _ATTRIBUTE, instructions)


def instructions_in(scheduler_output: object) -> Instructions | None:
    """None for a warm-up run, and under vLLM's own scheduler."""
    return getattr(scheduler_output, _ATTRIBUTE, None)


def report_seconds(runner_output: object, seconds: float) -> None:
    setattr(runner_output, _SECONDS, seconds)


def seconds_in(runner_output: object) -> float | None:
    """The step's time by the device's clock, if it has one."""
    return getattr(runner_output, _SECONDS, None)


def report_states(runner_output: object, states: dict[str, bytes]) -> None:
    setattr(runner_output, _STATES, states)


def states_in(runner_output: object) -> dict[str, bytes]:
    return getattr(runner_output, _STATES, {})
