"""The worker seam, and the `worker_cls` for GPUs."""

import multiprocessing
import os
import threading
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu_worker import Worker

from serve.engine.runners import RunnerAdapter, V1Adapter, V2Adapter


class SteeredWorker(Worker):
    _adapter: RunnerAdapter | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        _exit_with_parent()
        super().load_model(*args, **kwargs)
        if self.speculative_config:
            self._adapter = (V2Adapter if self.use_v2_model_runner else V1Adapter)(self.model_runner)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if self._adapter:
            scheduler_output = self._adapter.begin_step(scheduler_output)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        output = super().sample_tokens(*args, **kwargs)
        if self._adapter and output:
            self._adapter.end_step(output)
        return output


def _exit_with_parent() -> None:
    """An engine whose replica was killed would otherwise hold its memory for ever."""
    parent = multiprocessing.parent_process()

    def watch() -> None:
        if parent is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, name="exit-with-parent", daemon=True).start()
