"""The worker seam, and the `worker_cls` for GPUs."""

import multiprocessing
import os
import threading
from collections.abc import Sequence
from itertools import chain
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu_worker import Worker

from autoscale.speculation.marginal import MarginalCosts
from serve.engine.attention_limits import AttentionLimits, limits_of
from serve.engine.capabilities import is_pool, pooled_head, recorded_layers
from serve.engine.resuming import let_v1_resume
from serve.engine.workers.hidden_states import expose_layers, tap_layers
from serve.engine.workers.runners import RunnerAdapter, V1Adapter, V2Adapter, wait_for_true_contexts
from serve.protocol.drafts import Draft, Job


class SteeredWorker(Worker):
    _adapter: RunnerAdapter | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        _exit_with_parent()
        let_v1_resume()
        if is_pool(self.vllm_config):  # Its hollow target has no layers to tap.
            self.model_runner.use_aux_hidden_state_outputs = False
        super().load_model(*args, **kwargs)
        if head := pooled_head(self.vllm_config):
            expose_layers(self.model_runner, head)
        if layers := recorded_layers(self.vllm_config):
            tap_layers(self.model_runner, layers)
            self._adapter = RunnerAdapter(self.model_runner)
        if self.speculative_config:
            self._adapter = (V2Adapter if self.use_v2_model_runner else V1Adapter)(self.model_runner)

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_from_config(*args, **kwargs)
        is_asynchronous_v1 = isinstance(self._adapter, V1Adapter) and self.scheduler_config.async_scheduling
        if is_asynchronous_v1 and self.attention_limits().equal_drafts:
            wait_for_true_contexts(self.model_runner)

    def attention_limits(self) -> AttentionLimits:
        groups = chain.from_iterable(self.model_runner.attn_groups)
        return limits_of(group.get_metadata_builder() for group in groups)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if self._adapter:
            scheduler_output = self._adapter.begin_step(scheduler_output)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        if self._adapter:
            self._adapter.before_sampling()
        output = super().sample_tokens(*args, **kwargs)
        if self._adapter and output:
            self._adapter.end_step(output)
        return output

    def draft(self, jobs: Sequence[Job], costs: MarginalCosts) -> list[Draft]:
        assert isinstance(self._adapter, V1Adapter)
        drafts: list[Draft] = self._adapter.draft(jobs, costs)
        return drafts


def _exit_with_parent() -> None:
    """An engine whose replica was killed would otherwise hold its memory for ever."""
    parent = multiprocessing.parent_process()

    def watch() -> None:
        if parent is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, name="exit-with-parent", daemon=True).start()
