"""Keeps the preparation of a large request, from its JSON to its tokens, from holding up the others.

vLLM validates on the event loop, which every stream needs, and has one thread to tokenise for all. Here a
large request waits for its tenant's turn, and does both in a thread of its own.
"""

import asyncio
import contextvars
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.types import ASGIApp, Receive, Scope, Send

from serve.protocol.admission import SMALL_BODY_BYTES
from serve.protocol.exchange import current_exchange
from serve.protocol.turns import Turns

T = TypeVar("T")

FEW_CONTAINERS = 256
UNNOTICED_S = 0.05  # Of the event loop's time.

_thread: contextvars.ContextVar[ThreadPoolExecutor | None] = contextvars.ContextVar("thread", default=None)


class LargeRequestsTakeTurns:
    def __init__(self, app: ASGIApp, renderer: Any) -> None:
        self._app, self._turns = app, Turns(1)
        shared = renderer._executor.submit

        def submit(work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
            thread = _own_thread()
            return (thread.submit if thread else shared)(work, *args, **kwargs)

        renderer._executor.submit = submit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = current_exchange.get()
        body = exchange.call.body
        if len(body) <= SMALL_BODY_BYTES and body.count(b"{") + body.count(b"[") <= FEW_CONTAINERS:
            await self._app(scope, receive, send)
            return
        async with self._turns.of(exchange.call.tenant):
            if exchange.client_left.is_set():
                return
            _thread.set(thread := ThreadPoolExecutor(1, "large-request"))
            began_s = time.thread_time()
            answering = asyncio.ensure_future(self._app(scope, receive, send))
            answering.add_done_callback(lambda _: exchange.prepared.set())
            await exchange.prepared.wait()
            # Its last piece of work may still run, even if its client has left.
            await asyncio.to_thread(thread.shutdown, cancel_futures=True)
            if (loops_s := time.thread_time() - began_s) > UNNOTICED_S:
                await asyncio.sleep(loops_s)  # Some of the work stays on the loop, so the streams get a turn.
        await answering


async def off_the_loop_if_large(work: Callable[[], T]) -> T:
    if thread := _own_thread():
        return await asyncio.get_running_loop().run_in_executor(thread, contextvars.copy_context().run, work)
    return work()


def _own_thread() -> ThreadPoolExecutor | None:
    thread = _thread.get()
    return thread if thread and not current_exchange.get().prepared.is_set() else None
