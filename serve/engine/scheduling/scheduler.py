"""The one scheduler of every replica: vLLM's own, with a call to the planner at each stage of a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from autoscale.speculation import Graphs
from autoscale.speculation.profile import Profile
from serve.engine import resuming
from serve.engine.attention_limits import AttentionLimits
from serve.engine.capabilities import Capabilities
from serve.engine.grammars.guard import GrammarGuard
from serve.engine.grammars.pacing import GrammarPacer
from serve.engine.scheduling.engine_core import connect_engine_core
from serve.engine.scheduling.equal_drafts import EqualDrafts
from serve.engine.scheduling.fair_share import FairShare
from serve.engine.scheduling.planner import Planner
from serve.engine.sources.base import SourceContext
from serve.protocol.liveness import SchedulerStatus


class FleetScheduler(Scheduler):
    def __init__(self, *args: Any, structured_output_manager: Any, **kwargs: Any) -> None:
        guard = GrammarGuard(structured_output_manager)
        super().__init__(*args, structured_output_manager=guard, **kwargs)
        self.planner: Planner | None = None
        """None for a model without speculation."""
        self._equal_drafts: EqualDrafts | None = None
        self._grammars = GrammarPacer(guard)
        self._fair_share = FairShare(self)
        self._scheduled_tokens = 0

    def start_speculating(self, executor: Any, limits: AttentionLimits, graphs: Graphs) -> None:
        # vLLM prepares for the longest draft; the planner then asks for less.
        self.dynamic_sd_lookup = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)
        allowed = Capabilities.of(self.vllm_config, self.kv_cache_config, limits, graphs)
        self._context = SourceContext(self, executor, allowed)
        self.planner = Planner(self._context)
        self._equal_drafts = EqualDrafts(self, allowed) if allowed.equal_drafts else None

    @contextmanager
    def profiling(self, budget_s: float) -> Iterator[Profile]:
        """The profile gets a planner of its own, so that its requests leave no trace in what is learned."""
        serving, self.planner = self.planner, Planner(self._context)
        self.planner.profile = Profile(self.planner.controller, self.max_num_running_reqs, budget_s)
        yield self.planner.profile
        self.planner = serving

    def add_request(self, request: Request) -> None:
        resuming.restore_output(request)
        self._fair_share.add(request)
        if self.planner:
            self.planner.admit(request)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._fair_share.before_scheduling()
        self._grammars.pace(self)
        if self.planner:
            self.planner.before_scheduling()
        if self._equal_drafts:
            self._equal_drafts.choose_length()
        scheduled = super().schedule(*args, **kwargs)
        self._fair_share.after_scheduling(scheduled)
        self._scheduled_tokens += scheduled.total_num_scheduled_tokens
        if self.planner and scheduled.num_scheduled_tokens:
            self.planner.after_scheduling(scheduled)
        return scheduled

    def update_from_output(self, scheduled: SchedulerOutput, result: ModelRunnerOutput) -> Any:
        if self.planner and scheduled.num_scheduled_tokens:
            self.planner.observe(scheduled, result)
        outputs = super().update_from_output(scheduled, result)
        if self.planner:
            self.planner.stop_clock_if_idle()
        return outputs

    def status(self) -> SchedulerStatus:
        return SchedulerStatus(self._scheduled_tokens, self.has_unfinished_requests())

    def make_spec_decoding_stats(
        self, stats: Any, num_draft_tokens: int, num_accepted_tokens: int, **more: Any
    ) -> Any:
        """vLLM's metrics have `max_k` positions, and a copied draft may be longer."""
        counts = (min(count, self.num_spec_tokens) for count in (num_draft_tokens, num_accepted_tokens))
        return super().make_spec_decoding_stats(stats, *counts, **more)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._fair_share.forget(request)
        if self.planner:
            self.planner.forget(request.request_id)
        return super()._free_request(request, *args, **kwargs)

    def _reserve_prefill_lookahead(self, request: Request, computed: int, tokens: int) -> int:
        """vLLM's last word on a row's length, after its budgets and the context's end."""
        tokens = int(super()._reserve_prefill_lookahead(request, computed, tokens))
        return self._equal_drafts.row_length(request, tokens) if self._equal_drafts else tokens

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        awaited_grammar = request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        if not (self._fair_share.may_start(request) and super()._handle_blocked_waiting_request(request)):
            return False
        return resuming.restore_grammar(self, request) if awaited_grammar else True


class AsyncFleetScheduler(FleetScheduler, AsyncScheduler):
    """The same, on the subclass in which vLLM keeps its asynchronous bookkeeping."""


def build_scheduler(*, vllm_config: VllmConfig, **arguments: Any) -> FleetScheduler:
    """Stands in for a `scheduler_cls`, because vLLM decides only after parsing whether it is asynchronous."""
    connect_engine_core()
    kind = AsyncFleetScheduler if vllm_config.scheduler_config.async_scheduling else FleetScheduler
    return kind(vllm_config=vllm_config, **arguments)
