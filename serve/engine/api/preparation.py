"""Keeps the preparation of a large request, from its JSON to its tokens, from holding up the others.

vLLM validates on the event loop, which every stream needs, and has one thread to tokenise for all. Here a
large request waits for its tenant's turn, and does both in a thread of its own. Where the model runs on the
same cores, a tenant with neighbours then rests, which leaves most of their time to the model.
"""

import asyncio
import contextvars
import ctypes
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.platforms import current_platform

from serve.engine.patches.install import patch
from serve.engine.tenants import RecentTenants
from serve.protocol.admission import SMALL_BODY_BYTES
from serve.protocol.asgi import current_request
from serve.protocol.turns import Turns

T = TypeVar("T")

FEW_CONTAINERS = 256
UNNOTICED_S = 0.05  # Of CPU time.
NICENESS = 5  # Any nicer, and the thread would keep the interpreter's lock from the event loop for long.
REST_PER_WORK, LONGEST_REST_S = 7, 10.0

_thread: contextvars.ContextVar[ThreadPoolExecutor | None] = contextvars.ContextVar("thread", default=None)


class LargeRequestsTakeTurns:
    def __init__(self, app: ASGIApp, renderer: Any, tenants: RecentTenants) -> None:
        self._app, self._tenants, self._turns = app, tenants, Turns(1)
        shared = renderer._executor.submit

        def submit(work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
            thread = _own_thread()
            return (thread.submit if thread else shared)(work, *args, **kwargs)

        patch(renderer._executor, "submit", submit)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._answer_in_turn if _is_large(current_request.get().call.body) else self._app
        await answer(scope, receive, send)

    async def _answer_in_turn(self, scope: Scope, receive: Receive, send: Send) -> None:
        asgi_request = current_request.get()
        async with self._turns.of(tenant := asgi_request.call.tenant):
            if asgi_request.client_left.is_set():
                return
            _thread.set(thread := ThreadPoolExecutor(1, "large-request", os.nice, (NICENESS,)))
            began_s, loop_began_s = time.process_time(), time.thread_time()
            answering = asyncio.ensure_future(self._app(scope, receive, send))
            answering.add_done_callback(lambda _: asgi_request.prepared.set())
            await asgi_request.prepared.wait()
            # Its last piece of work may still run, even if its client has left.
            await asyncio.to_thread(thread.shutdown, cancel_futures=True)
            if (loop_s := time.thread_time() - loop_began_s) > UNNOTICED_S:
                await asyncio.sleep(loop_s)  # Some of the work stays on the loop, so the streams get a turn.
            work_s = time.process_time() - began_s
            if work_s > UNNOTICED_S and current_platform.is_cpu() and self._tenants.has_neighbour(tenant):
                self._turns.rest(tenant, min(REST_PER_WORK * work_s, LONGEST_REST_S))
        await answering
        if work_s > UNNOTICED_S:  # Each thread's heap would otherwise keep the most that it ever held.
            await asyncio.to_thread(ctypes.CDLL(None).malloc_trim, 0)


def _is_large(body: bytes) -> bool:
    return len(body) > SMALL_BODY_BYTES or body.count(b"{") + body.count(b"[") > FEW_CONTAINERS


async def off_the_loop_if_large(work: Callable[[], T]) -> T:
    if thread := _own_thread():
        return await asyncio.get_running_loop().run_in_executor(thread, contextvars.copy_context().run, work)
    return work()


def _own_thread() -> ThreadPoolExecutor | None:
    thread = _thread.get()
    return thread if thread and not current_request.get().prepared.is_set() else None
