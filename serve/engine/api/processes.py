"""The engine's processes, seen from its replica."""

import asyncio
import contextlib
import signal
from collections.abc import Sequence
from multiprocessing.process import BaseProcess

import psutil

from serve.protocol.frames import Loss

_ENDED_FROM_OUTSIDE = (0, -signal.SIGKILL, -signal.SIGTERM)
_REAPING_S = 0.2


class EngineProcesses:
    def __init__(self, cores: Sequence[BaseProcess]) -> None:
        self._cores = list(cores)
        self._family = [psutil.Process(core.pid) for core in cores]
        self._family += [child for core in self._family for child in core.children(recursive=True)]
        self._loss: Loss | None = None

    def cpu_s(self) -> float:
        """Includes the time of their finished children, such as a compiler."""
        total = 0.0
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    def is_computing_elsewhere(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            helpers = {child for each in self._family for child in each.children(recursive=True)}
            return any(each.status() == psutil.STATUS_RUNNING for each in helpers.difference(self._family))
        return False

    def kill_as_frozen(self) -> None:
        self._loss = "crashed"
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() == psutil.STATUS_STOPPED:
                    self._loss = "killed"
                process.kill()

    async def loss(self, announced: bool) -> Loss:
        """Why the engine ended. One that has `announced` its own death is still running at that moment."""
        if self._loss is None:
            await asyncio.sleep(_REAPING_S)
            codes = [core.exitcode for core in self._cores]
            failed = any(code not in (None, *_ENDED_FROM_OUTSIDE) for code in codes)
            self._loss = self._loss or ("crashed" if failed or (announced and None in codes) else "killed")
        return self._loss
