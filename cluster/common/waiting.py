"""Polling until a condition holds or a deadline passes."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from cluster.common.console import progress


@contextlib.contextmanager
def polling(
    period_s: float, timeout_s: float = math.inf, activity: str | None = None
) -> Iterator[Callable[..., bool]]:
    """Yield `pause(detail="")`, which sleeps for one period, or returns False at once after the deadline.

    With an `activity`, a progress line shows it together with the latest `detail`:

        with polling(0.5, timeout_s=60, activity="Removing") as pause:
            while left := remaining():
                if not pause(", ".join(left)):
                    raise UserError("it is still there")
    """
    deadline = time.monotonic() + timeout_s
    with progress(activity) if activity else contextlib.nullcontext() as tick:

        def pause(detail: str = "") -> bool:
            if time.monotonic() > deadline:
                return False
            if tick:
                tick(detail)
            time.sleep(period_s)
            return True

        yield pause
