"""Watches a replica's engine until it dies or freezes."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from serve.protocol.liveness import SchedulerStatus, StallDetector

if TYPE_CHECKING:
    from serve.engine.api.server import Engine

PERIOD_S = 1.0


async def watch_engine(engine: "Engine", frozen_after_s: Callable[[], float]) -> str:
    """Returns the cause once the engine is lost. Kills a frozen engine, so that its requests fail over."""
    detector, processes = StallDetector(), engine.processes
    used_s, asking = processes.cpu_s(), asyncio.ensure_future(engine.status())
    while not engine.is_dead:
        await asyncio.sleep(PERIOD_S)
        status: SchedulerStatus | None = None
        if asking.done():
            status = None if asking.cancelled() or asking.exception() else asking.result()
            asking = asyncio.ensure_future(engine.status())
        earlier_s, used_s = used_s, processes.cpu_s()
        compiling = status is None and processes.is_computing_elsewhere()
        detector.note(PERIOD_S, status, PERIOD_S if compiling else used_s - earlier_s)
        if detector.is_frozen(frozen_after_s()):
            processes.kill_as_frozen()
            return "the engine was frozen"
    return f"the engine has {'crashed' if await engine.loss() == 'crashed' else 'been killed'}"
