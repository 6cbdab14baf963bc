"""Watches a replica's engine until it dies or freezes."""

import asyncio
from typing import TYPE_CHECKING

from serve.protocol.vitals import Progress, Pulse

if TYPE_CHECKING:
    from collections.abc import Callable

    from serve.engine.api.server import Engine

PERIOD_S = 1.0


async def until_lost(engine: "Engine", frozen_after_s: "Callable[[], float]") -> str:
    """Returns what happened. A frozen engine is killed, so that its requests can move on."""
    progress, processes = Progress(), engine.processes
    used_s, asking = processes.cpu_s(), asyncio.ensure_future(engine.pulse())
    while not engine.is_dead:
        await asyncio.sleep(PERIOD_S)
        pulse: Pulse | None = None
        if asking.done():
            pulse = None if asking.cancelled() or asking.exception() else asking.result()
            asking = asyncio.ensure_future(engine.pulse())
        earlier_s, used_s = used_s, processes.cpu_s()
        compiling = pulse is None and processes.is_computing_elsewhere()
        progress.note(PERIOD_S, pulse, PERIOD_S if compiling else used_s - earlier_s)
        if progress.is_frozen(frozen_after_s()):
            processes.kill_as_frozen()
            return "the engine was frozen"
    return f"the engine has {'crashed' if await engine.loss() == 'crashed' else 'been killed'}"
