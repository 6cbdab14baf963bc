"""The worker seam, and the `worker_cls` for GPUs."""

import multiprocessing
import os
import threading
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu_worker import Worker

from serve.engine.instructions import Instructions, instructions_in


class SteeredWorker(Worker):
    _instructions: Instructions | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        _exit_with_parent()
        super().load_model(*args, **kwargs)
        if self.use_v2_model_runner and self.model_runner.speculator is not None:
            self._let_speculator_rest(self.model_runner.speculator)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        self._instructions = instructions_in(scheduler_output)
        return super().execute_model(scheduler_output)

    def _let_speculator_rest(self, speculator: Any) -> None:
        propose = speculator.propose

        def propose_if_told(batch: Any, *args: Any, **kwargs: Any) -> Any:
            if self._instructions and not self._instructions.drafter_runs:
                return speculator.draft_tokens[: batch.num_reqs]  # None of them will be verified.
            return propose(batch, *args, **kwargs)

        speculator.propose = propose_if_told


def _exit_with_parent() -> None:
    """An engine whose replica was killed would otherwise hold its memory for ever."""
    parent = multiprocessing.parent_process()

    def watch() -> None:
        if parent is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, name="exit-with-parent", daemon=True).start()
