"""A run's progress: bars on a terminal, an occasional line in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress as bars

from cluster.common.console import err
from cluster.train.run import Folder, StageProgress, read

_LINE_PERIOD_S = 30


@contextlib.contextmanager
def following(folder: Folder) -> Iterator[Callable[[], None]]:
    """Show the progress that the stages write to the folder. Call the yielded function to update it."""
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TimeElapsedColumn()
    with bars.Progress(*columns, console=err, disable=not err.is_terminal, refresh_per_second=1) as bar:
        task = bar.add_task("")
        first, began, printed = StageProgress(""), 0.0, 0.0

        def tick() -> None:
            nonlocal first, began, printed
            try:
                state, now = read(folder.progress, StageProgress), time.monotonic()
            except OSError:  # It is not there yet, or a network file system is replacing it.
                return
            if state.activity != first.activity:
                first, began, printed = state, now, now - _LINE_PERIOD_S
                bar.reset(task)
            line = _line(state, state.done - first.done, now - began)
            bar.update(task, description=line, completed=state.done, total=state.total)
            if not err.is_terminal and now - printed >= _LINE_PERIOD_S:
                printed = now
                err.print(line)

        yield tick


def _line(state: StageProgress, gained: int, seconds: float) -> str:
    if state.total is None:
        return f"{state.activity} ..."
    parts = [f"{state.activity}: {state.done:,} of {state.total:,}"]
    if state.loss is not None:
        parts.append(f"loss {state.loss:.2f}")
    if gained > 0 and state.done < state.total:
        parts.append(f"about {max(1, round((state.total - state.done) * seconds / gained / 60))} min left")
    return ", ".join(parts)
