"""The `worker_cls` for GPUs: vLLM's worker, with a call to the runner's adapter at each stage of a step."""

import logging
import multiprocessing
import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.sample import logits_processor
from vllm.v1.worker.gpu_worker import Worker

from autoscale.speculation import Graphs
from autoscale.speculation.marginal import MarginalCosts
from serve.engine.attention_limits import AttentionLimits
from serve.engine.capabilities import is_pool_engine, pooled_head, recorded_layers
from serve.engine.patches.install import patch
from serve.engine.workers.hidden_states import layers_read_by
from serve.engine.workers.reloading import apart_from, load_in_place
from serve.engine.workers.runner import RunnerAdapter, expose_no_layers
from serve.engine.workers.runner_v1 import V1Adapter, patch_input_batch
from serve.engine.workers.runner_v2 import V2Adapter
from serve.engine.workers.sampler_v1 import V1Sampler
from serve.protocol.drafts import Draft, Job


class FleetWorker(Worker):
    _adapter: RunnerAdapter | None = None

    def init_device(self) -> None:
        # It warns that `min_p` and `logit_bias` will not work with speculation. With `V1Sampler` they do.
        logging.getLogger(logits_processor.__name__).addFilter(lambda record: "min_p" not in record.msg)
        super().init_device()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        _exit_with_parent()
        patch_input_batch()
        config = self.vllm_config
        if is_pool_engine(config):
            expose_no_layers(self.model_runner)
        super().load_model(*args, **kwargs)
        if not self.use_v2_model_runner:
            V1Sampler(self.model_runner)
        head = pooled_head(config)
        layers = layers_read_by(head, config, self.get_model()) if head else recorded_layers(config)
        if self.speculative_config:
            patch(self.observability_config, "cudagraph_metrics", True)
            self._adapter = (V2Adapter if self.use_v2_model_runner else V1Adapter)(self.model_runner)
        if layers:
            self._adapter = self._adapter or RunnerAdapter(self.model_runner)
            self._adapter.expose_layers(layers)

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_from_config(*args, **kwargs)
        if self._adapter:
            self._adapter.after_cache_init()

    def attention_limits(self) -> AttentionLimits:
        assert self._adapter
        return self._adapter.attention_limits()

    def graphs(self) -> Graphs:
        assert isinstance(self._adapter, V1Adapter | V2Adapter)
        graphs: Graphs = self._adapter.graphs()
        return graphs

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if self._adapter:
            self._adapter.begin_step(scheduler_output)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        if self._adapter:
            self._adapter.before_sampling()
        output = super().sample_tokens(*args, **kwargs)
        if self._adapter and output:
            self._adapter.end_step(output)
        return output

    def reload_drafter(self, folder: str) -> str | None:
        """Returns what went wrong. Raising would end the engine if it has several workers."""
        try:
            with apart_from(self.get_model(), drafter := self.get_draft_model()), self.reloading(drafter):
                load_in_place(drafter, folder, self.vllm_config)
        except Exception as error:
            return f"{type(error).__name__}: {error!s:.300}"
        return None

    def reloading(self, drafter: Any) -> AbstractContextManager[None]:
        """What the device needs done around that. A GPU runs unquantised weights as they are loaded."""
        return nullcontext()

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
