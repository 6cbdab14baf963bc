"""Costly work on a grammar gets only the CPU time that the model leaves."""

import contextlib
import os

LEAST_PRIORITY = 19


def run_when_idle(thread: int = 0) -> None:
    """For this native thread, or by default the caller's, and for the threads that it starts."""
    os.setpriority(os.PRIO_PROCESS, thread, LEAST_PRIORITY)
    with contextlib.suppress(OSError):  # Some container runtimes allow no other policy.
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
