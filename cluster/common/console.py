"""The terminal. Users' text is printed as it is, never read as markup."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec
from rich.console import Console
from rich.text import Text

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_LINE_PERIOD_S = 15


def print_json(content: object, one_line: bool = False) -> None:
    print(msgspec.json.format(msgspec.json.encode(content), indent=0 if one_line else 2).decode(), flush=True)


def print_columns(rows: Iterable[Sequence[str]], numbers_from: int | None = None) -> None:
    """Plain columns, so that no figure is ever wrapped or cut. From `numbers_from` on, they align right."""
    lines = list(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for row in lines:
        cells = list(map(str.ljust, row[:numbers_from], widths))
        cells += map(str.rjust, row[len(cells) :], widths[len(cells) :])
        out.print("  ".join(cells).rstrip())


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Callable[..., None]]:
    """Show a spinner on a terminal, or an occasional line in a log. The yielded function updates it."""
    began = printed = time.monotonic()
    if not err.is_terminal:
        err.print(f"{activity} ...")
    with err.status(Text(activity)) as spinner:

        def tick(detail: str = "") -> None:
            nonlocal printed
            label = f"{activity}: {detail}" if detail else activity
            line = f"{label} ({time.monotonic() - began:.0f} s)"
            spinner.update(Text(line))
            if not err.is_terminal and time.monotonic() - printed > _LINE_PERIOD_S:
                printed = time.monotonic()
                err.print(line)

        yield tick
    if err.is_terminal:
        err.print(f"{activity}: done in {time.monotonic() - began:.0f} s")
