"""Stops OpenMP's threads from spinning while other work wants their cores.

Between kernels they spin, which is a few percent faster than sleeping. But a spinning thread keeps yielding,
and Linux then gives its core even to work of low priority. A grammar that compiles can slow a step tenfold.
"""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator

import torch

CONTENDED_SHARE = 0.7  # Of their cores' time. Spinning threads that are left alone get nearly all.
# Sleeping threads show no contention, so they try spinning again. The pause doubles while that fails.
SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 4.0, 64.0


class Spinning:
    def __init__(self) -> None:
        self._openmp = ctypes.CDLL(None)
        self._can_change = "libiomp5" in os.environ.get("LD_PRELOAD", "") and torch.get_num_threads() > 1
        self._spin_ms = self._openmp.kmp_get_blocktime() if self._can_change else 0
        self._sleep_until, self._pause_s = 0.0, SHORTEST_PAUSE_S

    @contextlib.contextmanager
    def watching_a_step(self) -> Iterator[None]:
        began, began_all_s, began_own_s = time.monotonic(), time.process_time(), time.thread_time()
        spins = began >= self._sleep_until
        self._spin_for(self._spin_ms if spins else 0)
        yield
        now = time.monotonic()
        # The process's time alone would hide a grammar that compiles in this process.
        each_s = min(
            (time.process_time() - began_all_s) / torch.get_num_threads(), time.thread_time() - began_own_s
        )
        if spins and each_s < CONTENDED_SHARE * (now - began):
            self._sleep_until, self._pause_s = now + self._pause_s, min(2 * self._pause_s, LONGEST_PAUSE_S)
            self._spin_for(0)
        elif spins:
            self._pause_s = SHORTEST_PAUSE_S

    def _spin_for(self, milliseconds: int) -> None:
        if self._can_change:
            self._openmp.kmp_set_blocktime(milliseconds)
