"""What a source of drafts is. To add one, subclass `DraftSource` in a new file, and list it in `choice`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.sampling_params import SamplingType
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from autoscale.speculation import DrafterTraits, Load, Plan, Step
from configs.schema.fleet import K
from serve.engine.capabilities import Capabilities
from serve.engine.instructions import Instructions, Span
from serve.protocol.reports import SpeculationState

PLACEHOLDER = -1  # vLLM's own, for a draft token that only the device knows.


@dataclass(frozen=True)
class SourceContext:
    scheduler: Scheduler
    executor: Any
    """vLLM's way to the workers."""
    allowed: Capabilities


class Scheduled(NamedTuple):
    """A request's part in a step."""

    id: str
    request: Request
    span: Span
    """The positions that the target computes. With drafts in flight, its start may be early."""
    latest_start: int
    """Where they begin if every draft in flight is accepted."""
    prefill_tokens: int
    """0 if it decodes in this step."""
    is_new: bool
    """It has just been admitted, or readmitted after a preemption."""
    generated: int


class Steering(NamedTuple):
    """The operator's settings."""

    k: K
    lookup: bool = False
    memory: bool = False


class Beginning(NamedTuple):
    """A draft's first tokens, each with its chance of being accepted, for the drafter to go on from."""

    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()


@dataclass
class Drafts:
    """One round of drafting. It starts as the controller's plan, and each source changes it in turn."""

    lengths: dict[str, int] = field(default_factory=dict)
    """By request, how many of the drafter's tokens the next step verifies."""
    beginnings: dict[str, Beginning] = field(default_factory=dict)
    gains: dict[str, float] = field(default_factory=dict)
    """For a draft that came with confidences: the tokens that it should gain, less its cost."""
    k: int | None = None
    """The K that the step counts under. None if no request had room for a draft."""
    passes: int = 0
    read_tokens: int = 0
    """The prompt and backlog that the drafter read, and that K=0 would have spared it."""


class DraftSource:
    """The planner calls each method on every source: on the drafter first, and then on those that may replace
    its drafts. A source overrides the methods that it needs.
    """

    traits = DrafterTraits()
    """The controller gets only the drafter's traits."""
    drafts_after_step = False
    """For the drafter: True if `offer` and `draft` come after the step's output, not before the step."""
    continues_drafts = False
    """For the drafter: True if it takes `Drafts.beginnings`."""

    def __init__(self, context: SourceContext) -> None:
        self.scheduler, self.executor, self.allowed = context.scheduler, context.executor, context.allowed

    def admit(self, request: Request) -> None:
        """The request has reached the engine, and no worker has seen it yet."""

    def before_scheduling(self) -> None:
        """vLLM is about to choose a batch."""

    def replacements(self) -> Mapping[str, list[int]]:
        """By request, tokens to verify in the coming step in place of the drafter's.

        Under asynchronous scheduling, a request's text on the host lacks the step that is in flight. A source
        that needs the newest tokens returns `PLACEHOLDER`s, and instructs the worker to fill them in.
        """
        return {}

    def after_scheduling(self, batch: Sequence[Scheduled]) -> None:
        """The target is about to run this batch."""

    def offer(self, batch: Sequence[Scheduled], load: Load) -> Load:
        """Tell the controller which requests this source can draft for, how well, and at what extra cost."""
        return load

    def claim(self, batch: Sequence[Scheduled], plan: Plan, drafts: Drafts) -> None:
        """Before any source drafts: take requests from the drafter, or give it their drafts' beginnings."""

    def draft(self, batch: Sequence[Scheduled], plan: Plan, drafts: Drafts) -> None:
        """Carry out the plan, and note in `drafts` what came of it."""

    def instruct(
        self, step: SchedulerOutput, batch: Sequence[Scheduled], given: Instructions
    ) -> Instructions:
        """Add what the workers must do for this source in the step."""
        return given

    def observe(self, step: Step, result: ModelRunnerOutput) -> Step:
        """Learn from a step's output, and add what the controller should know of it."""
        return step

    def forget(self, request: str) -> None:
        """The request has ended."""

    def backlog(self, scheduled: Scheduled) -> int:
        """For the drafter: how many tokens it must read before it can draft for this request."""
        return 0

    def reread(self) -> None:
        """For the drafter: its weights have changed, so what it has cached is out of date."""

    def steer(self, state: SpeculationState, steering: Steering) -> SpeculationState:
        """Follow the operator's settings, and add to what `status` shows."""
        return state


def may_speculate(request: Request, allowed: Capabilities) -> bool:
    """Whether the engine can give it drafts and leave its text as it is."""
    params = request.sampling_params
    return (allowed.seeded_drafts or params.sampling_type != SamplingType.RANDOM_SEED) and (
        allowed.budgeted_drafts or params.thinking_token_budget is None
    )


def may_replace_draft(request: Request, allowed: Capabilities) -> bool:
    """A grammar has checked the drafter's tokens, and would not see a replacement."""
    is_decoding = request.status == RequestStatus.RUNNING and not request.is_prefill_chunk
    return is_decoding and not request.use_structured_output and may_speculate(request, allowed)


def room_for_drafts(request: Request) -> int:
    """The step that verifies them adds a token of its own."""
    return int(request.max_tokens - request.num_output_tokens - 1)
