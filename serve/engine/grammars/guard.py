"""In the engine: keeps a grammar that is slow to follow from holding up its batch.

The scheduler asks a request's grammar about every token, and the whole batch waits. An ambiguous grammar
gets slower with each one, without bound, in native code. So the calls run in a thread that can be left
behind, and their time is counted.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from serve.engine.api.tenants import tenant_of
from serve.engine.grammars.backends import Backends

T = TypeVar("T")

MAX_CALL_S = 0.25
FREE_CALL_S = 0.001
"""Ordinary grammars stay below it. Only the time above it is counted."""
DRAFTLESS_S = 0.02
MAX_LEFT_BEHIND = 2  # Calls of one tenant's that are still running.
COMPILERS, NICENESS, LEAST_PRIORITY = 32, 10, 19

TOO_SLOW = f"the grammar took more than the limit of {MAX_CALL_S} s for one token; make it less ambiguous"
DEAD_END = "no token is allowed: the grammar has no way on, or the request's other options forbid each one"


class _LeftBehind(Exception):
    pass


class _Source:
    """One tenant's grammar, which many sequences may follow."""

    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.is_too_slow = False


class TimedGrammar:
    """One sequence's place in its grammar. Once that is too slow, it allows anything and accepts nothing."""

    def __init__(self, grammar: Any, source: _Source, guard: "GrammarGuard") -> None:
        self._grammar, self._guard, self.source = grammar, guard, source
        self.step_s = self.last_step_s = 0.0

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        return bool(self._guard.timed(self, self._grammar.accept_tokens, request_id, tokens))

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        if self.last_step_s > DRAFTLESS_S:  # Every draft token would cost as much again.
            return []
        return self._guard.timed(self, self._grammar.validate_tokens, tokens) or []

    def rollback(self, count: int) -> None:
        self._guard.timed(self, self._grammar.rollback, count)

    def fill_bitmask(self, bitmask: Any, row: int) -> None:
        self._guard.timed(self, self._grammar.fill_bitmask, bitmask, row)

    def is_terminated(self) -> bool:
        return self.source.is_too_slow or bool(self._grammar.is_terminated())


class GrammarGuard:
    """Stands in for vLLM's `StructuredOutputManager`, for the scheduler."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._backends = manager, Backends(manager.vllm_config)
        self._sources: weakref.WeakValueDictionary[object, _Source] = weakref.WeakValueDictionary()
        self._left_behind: list[tuple[str, Future[Any]]] = []
        self._lock = threading.Lock()
        self._running: tuple[_Source, float] | None = None
        self._start_thread()
        self.counted_s = 0.0
        manager._create_grammar = self._compile
        manager.executor = ThreadPoolExecutor(COMPILERS, "grammar-compiler", os.nice, (NICENESS,))
        manager.fill_bitmask_parallel_threshold = float("inf")  # Only one thread is watched.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def grammar_bitmask(self, *args: Any) -> Any:
        return self._watched(lambda: self._manager.grammar_bitmask(*args))

    def validate_tokens(self, request: Any, tokens: list[int]) -> list[int]:
        if not (tokens and request.use_structured_output):
            return tokens
        return self._watched(lambda: list(self._manager.validate_tokens(request, tokens)))

    def accept_tokens(self, request: Any, tokens: list[int]) -> bool:
        if not request.use_structured_output:
            return True
        grammar: TimedGrammar = request.structured_output_request.grammar
        is_accepted = self._watched(lambda: bool(self._manager.accept_tokens(request, tokens)))
        grammar.last_step_s, grammar.step_s = grammar.step_s, 0.0
        if not is_accepted:
            request.stop_reason = TOO_SLOW if grammar.source.is_too_slow else DEAD_END
        return is_accepted

    def timed(self, grammar: TimedGrammar, call: Callable[..., T], *args: object) -> T | None:
        if grammar.source.is_too_slow:
            return None
        self._running = running = grammar.source, time.thread_time()
        result = call(*args)
        with self._lock:
            if self._running is not running:
                raise _LeftBehind
            self._running = None
        if (counted_s := time.thread_time() - running[1] - FREE_CALL_S) > 0:
            grammar.step_s += counted_s
            self.counted_s += counted_s
        return result

    def _watched(self, work: Callable[[], T]) -> T:
        """By the thread's CPU time, so that a busy host makes no grammar too slow."""
        working = self._thread.submit(work)
        while not wait([working], MAX_CALL_S / 10).done:
            with self._lock:
                if self._running and time.clock_gettime(self._clock) - self._running[1] > MAX_CALL_S:
                    self._leave_behind(self._running[0], working)
                    working = self._thread.submit(work)
        return working.result()

    def _leave_behind(self, source: _Source, working: Future[Any]) -> None:
        source.is_too_slow, self._running = True, None
        self.counted_s += MAX_CALL_S
        self._left_behind = [*(each for each in self._left_behind if not each[1].done())]
        self._left_behind.append((source.tenant, working))
        self._manager._grammar_bitmask = None  # The call may yet write to it.
        os.setpriority(os.PRIO_PROCESS, self._thread_id, LEAST_PRIORITY)
        self._thread.shutdown(wait=False)
        self._start_thread()

    def _start_thread(self) -> None:
        self._thread = ThreadPoolExecutor(1, "grammar")
        thread = self._thread.submit(threading.current_thread).result()
        assert thread.ident and thread.native_id  # noqa: PT018
        self._thread_id, self._clock = thread.native_id, time.pthread_getcpuclockid(thread.ident)

    def _compile(self, request: Any) -> TimedGrammar:
        tenant = tenant_of(request)
        key = tenant, request.structured_output_request.structured_output_key
        source = self._sources.setdefault(key, _Source(tenant))
        if sum(whose == tenant and not call.done() for whose, call in self._left_behind) >= MAX_LEFT_BEHIND:
            source = _Source(tenant)
            source.is_too_slow = True
        return TimedGrammar(self._backends.compile(request.sampling_params), source, self)
