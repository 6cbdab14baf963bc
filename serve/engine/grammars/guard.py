"""In the engine: keeps a grammar that is slow to follow from holding up its batch.

The scheduler asks a request's grammar about every token, and the whole batch waits. An ambiguous grammar
gets slower with each one, without bound, in native code. So the calls run in a thread that can be
abandoned, and their time is counted.
"""

import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from serve.engine.grammars.backends import Backends
from serve.engine.grammars.priority import run_when_idle
from serve.engine.patches.install import patch
from serve.engine.tenants import tenant_of

T = TypeVar("T")

MAX_CALL_S = 0.25
FREE_CALL_S = 0.001
"""Ordinary grammars stay below it. Only the time above it is counted."""
DRAFTLESS_S = 0.02
"""A sequence whose grammar took longer than this in its last step gets no drafts."""
MAX_ABANDONED = 2  # Abandoned calls that are still running, for each tenant.
COMPILERS = 32

TOO_SLOW = f"the grammar took more than the limit of {MAX_CALL_S} s for one token; make it less ambiguous"
DEAD_END = "no token is allowed: the grammar has no way on, or the request's other options forbid each one"


class _Abandoned(Exception):
    pass


class _SharedGrammar:
    """One tenant's grammar, which many sequences may follow."""

    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.is_too_slow = False


class TimedGrammar:
    """One sequence's place in its grammar. Once that is too slow, it allows anything and accepts nothing."""

    def __init__(self, grammar: Any, shared: _SharedGrammar, guard: "GrammarGuard") -> None:
        self._grammar, self._guard, self.shared = grammar, guard, shared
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
        return self.shared.is_too_slow or bool(self._grammar.is_terminated())


class GrammarGuard:
    """Stands in for vLLM's `StructuredOutputManager`, for the scheduler."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._backends = manager, Backends(manager.vllm_config)
        self._shared: weakref.WeakValueDictionary[object, _SharedGrammar] = weakref.WeakValueDictionary()
        self._abandoned: list[tuple[str, Future[Any]]] = []
        self._lock = threading.Lock()
        self._running: tuple[_SharedGrammar, float] | None = None
        self._start_thread()
        self.counted_s = 0.0
        patch(manager, "_create_grammar", self._compile)
        compilers = ThreadPoolExecutor(COMPILERS, "grammar-compiler", run_when_idle)
        patch(manager, "executor", compilers, must_exist=False)  # It has none without a tokenizer.
        patch(manager, "fill_bitmask_parallel_threshold", float("inf"))  # Only one thread is watched.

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
            request.stop_reason = TOO_SLOW if grammar.shared.is_too_slow else DEAD_END
        return is_accepted

    def timed(self, grammar: TimedGrammar, call: Callable[..., T], *args: object) -> T | None:
        if grammar.shared.is_too_slow:
            return None
        self._running = running = grammar.shared, time.thread_time()
        result = call(*args)
        with self._lock:
            if self._running is not running:
                raise _Abandoned
            self._running = None
        if (counted_s := time.thread_time() - running[1] - FREE_CALL_S) > 0:
            grammar.step_s += counted_s
            self.counted_s += counted_s
        return result

    def _watched(self, work: Callable[[], T]) -> T:
        """Run it in the grammar thread. The limit is on CPU time, so a busy host fails no grammar."""
        working = self._thread.submit(work)
        while not wait([working], MAX_CALL_S / 10).done:
            with self._lock:
                if self._running and time.clock_gettime(self._clock) - self._running[1] > MAX_CALL_S:
                    self._abandon(self._running[0], working)
                    working = self._thread.submit(work)
        return working.result()

    def _abandon(self, shared: _SharedGrammar, working: Future[Any]) -> None:
        shared.is_too_slow, self._running = True, None
        self.counted_s += MAX_CALL_S
        self._abandoned = [(tenant, call) for tenant, call in self._abandoned if not call.done()]
        self._abandoned.append((shared.tenant, working))
        patch(self._manager, "_grammar_bitmask", None)  # The abandoned call may still write to it.
        run_when_idle(self._thread_id)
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
        shared = self._shared.setdefault(key, _SharedGrammar(tenant))
        if sum(whose == tenant and not call.done() for whose, call in self._abandoned) >= MAX_ABANDONED:
            shared = _SharedGrammar(tenant)
            shared.is_too_slow = True
        return TimedGrammar(self._backends.compile(request.sampling_params), shared, self)
