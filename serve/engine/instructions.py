"""What the scheduler tells the workers about a step, beyond what vLLM does."""

from dataclasses import dataclass

_ATTRIBUTE = "specfleet_instructions"


@dataclass(frozen=True)
class Instructions:
    drafter_runs: bool


def instruct(scheduler_output: object, instructions: Instructions) -> None:
    """A plain attribute survives the pickling that takes a step to other processes."""
    setattr(scheduler_output, _ATTRIBUTE, instructions)


def instructions_in(scheduler_output: object) -> Instructions | None:
    """None for a warm-up run, and under vLLM's own scheduler."""
    return getattr(scheduler_output, _ATTRIBUTE, None)
