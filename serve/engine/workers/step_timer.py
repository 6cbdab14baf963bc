"""Times steps by the GPU's own events.

The scheduler reads a step's output only after it has launched the next step. So by its clock, a step that is
slow to launch makes the one before it look slow.
"""

from typing import Any

import torch

from serve.engine.instructions import report_seconds
from serve.engine.patches.install import patch


class StepTimer:
    def __init__(self) -> None:
        self._before: Any = None
        self._sampled: Any = None

    def mark_sampled(self) -> None:
        self._before, self._sampled = self._sampled, torch.cuda.Event(enable_timing=True, blocking=True)
        self._sampled.record()

    def report_with(self, output: Any) -> None:
        """The time since the step before was sampled. It is read with the tokens, so it adds no wait."""
        before, sampled = self._before, self._sampled

        def get_output() -> Any:
            result = stock_get_output()
            sampled.synchronize()
            report_seconds(result, before.elapsed_time(sampled) / 1000)
            return result

        if before is not None:
            stock_get_output = patch(output, "get_output", get_output)
