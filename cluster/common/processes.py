"""Making sure that nothing we start outlives us."""

import contextlib
import ctypes
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType

import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
GRACE_S = 5
_PR_SET_CHILD_SUBREAPER = 36
_RETRY_S = 0.05


class _Stop(KeyboardInterrupt):
    """Python exits by SIGINT if a plain KeyboardInterrupt ever left an `exec`, even one that was caught."""


@contextlib.contextmanager
def owning_descendants() -> Iterator[None]:
    """Inside, a stop signal raises KeyboardInterrupt. On the way out, every descendant is ended."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans become our children, not init's.
    interrupt_on_stop_signals()
    try:
        yield
    finally:
        _ignore_stop_signals()
        while descendants := psutil.Process().children(recursive=True):
            end(descendants)


def interrupt_on_stop_signals() -> None:
    def interrupt(number: int, _frame: FrameType | None) -> None:
        _ignore_stop_signals()  # A second Ctrl-C must not cut the clean-up short.
        raise _Stop(number)

    sys.unraisablehook = _retry_a_lost_stop
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect `nohup`.
            signal.signal(number, interrupt)


def end(processes: list[psutil.Process]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        send(processes, number)
        _, processes = psutil.wait_procs(processes, GRACE_S)


def send(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _retry_a_lost_stop(lost: "sys.UnraisableHookArgs") -> None:
    """Send a stop signal again if it came in a finaliser or a fork hook, where Python drops exceptions."""
    if not isinstance(lost.exc_value, _Stop):
        sys.__unraisablehook__(lost)
        return
    interrupt_on_stop_signals()
    threading.Timer(_RETRY_S, signal.pthread_kill, (threading.get_ident(), *lost.exc_value.args)).start()


def _ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
