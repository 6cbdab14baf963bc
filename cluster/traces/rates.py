"""A trace of rates: a CSV file in which each row holds until the next."""

import math
import re
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autoscale.simulation.traces import TICK_S, TrafficTrace
from cluster.common.console import err
from cluster.traces.cells import Notation, normalized, refuse_other_units
from configs.errors import UserError
from configs.files.section import suggestion
from configs.files.table import Table, find_table
from configs.files.text_file import read_text

MAX_BYTES = 16 << 20
MAX_DAYS = 31
MAX_RATE = 1e7

TIME, RATE, ACCEPTANCE, MODEL = COLUMNS = ("time", "requests_per_s", "acceptance", "model")
_IN_SECONDS = ("time_s", "seconds")
_OTHER_NAMES = {**dict.fromkeys((*_IN_SECONDS, "timestamp"), TIME), "rate": RATE, "rps": RATE}
_BEARS_ON_THE_LOAD = re.compile(
    r"tokens$|length|model|accept|(^|_)(date|day|weekday|units?|(time_?)?zone|tz|duration|end)(_|$)"
)


class _Row(NamedTuple):
    line: int
    written_time: str
    time: datetime
    requests_per_s: float
    acceptance: float | None


def load_rates(path: Path, models: Sequence[str]) -> list[TrafficTrace]:
    """One trace for each model. Without a `model` column, all models get the same one."""
    table = find_table(read_text(path, MAX_BYTES), str(path), lambda cells: {TIME, RATE} <= {*_names(cells)})
    if table is None:
        raise UserError(
            f"{path}: found no header with the columns `{TIME}` and `{RATE}`; no other unit is read. "
            "A row for each request needs `time`, `prompt_tokens` and `answer_tokens`"
        )
    _check_header(table)
    names_seconds = any(normalized(cell) in _IN_SECONDS for cell in table.header)
    records = list(_records(table))
    notation = _notation(table.delimiter, [cells for _, cells in records])
    rows: dict[str | None, list[_Row]] = {}
    try:
        for line, cells in records:
            model = cells.get(MODEL)
            if model is not None and model not in models:
                raise ValueError(f"no model {model!r:.60} is simulated; {suggestion(model, models)}")
            _append(rows.setdefault(model, []), line, cells, notation, next(iter(rows.values())))
        by_model = [rows.get(None) or rows.get(model, []) for model in models]
        for model, own in zip(models, by_model, strict=True):
            if len(own) < 2:
                raise UserError(f"{path}: {model} needs two rows or more, to tell how long they last")
            if not names_seconds:
                line = own[0].line
                refuse_other_units(own[0].written_time, [row.time for row in own])
    except (ValueError, OverflowError, OSError) as error:
        raise UserError(f"{path}:{line}: {error}") from None
    start = min(own[0].time for own in by_model)
    span = max(own[-1].time - start + (own[-1].time - own[-2].time) for own in by_model)
    if span > timedelta(MAX_DAYS):
        raise UserError(
            f"{path}: lasts {span.days:,} days, above the limit of {MAX_DAYS}; times are in seconds"
        )
    return [_resampled(own, start, span.total_seconds()) for own in by_model]


def _names(header: list[str]) -> list[str]:
    return [_OTHER_NAMES.get(name, name) for name in map(normalized, header)]


def _check_header(table: Table) -> None:
    names, place = _names(table.header), f"{table.source}:{table.header_line}"
    for number, line in enumerate(table.title, 1):
        cells = dict(zip(names, line.split(table.delimiter), strict=False))
        if all(re.fullmatch(r"\W*\d[\d\WTZ]*", cells.get(name, "")) for name in (TIME, RATE)):
            raise UserError(
                f"{table.source}:{number}: a row stands above the header; move the header to the top"
            )
    for name in filter(None, names):
        if name in COLUMNS and names.count(name) > 1:
            raise UserError(f"{place}: two columns mean `{name}`; keep one")
        if name in COLUMNS:
            continue
        if (hint := suggestion(name, set(COLUMNS) - set(names), "-")) != "-":
            raise UserError(f"{place}: unknown column `{name}`; {hint}")
        if _BEARS_ON_THE_LOAD.search(name):
            raise UserError(
                f"{place}: the column `{name}` is not read, and may change the load; delete it, or name it "
                f"`note`. Dates belong in `{TIME}`, and lengths in --prompt-tokens and --answer-tokens"
            )
        err.print(f"note: {place}: the column `{name}` is not read", style="yellow")


def _records(table: Table) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number, and its cells by column name."""
    names = _names(table.header)
    for line, cells in table.rows():
        if _is_comment(cells, names[0]):
            continue
        place = f"{table.source}:{line}"
        # Only the first column may lack a heading, as pandas writes row numbers there.
        if any(cell and not name for name, cell in zip_longest(names[1:], cells[1:])):
            raise UserError(f"{place}: more cells than the header has names; write 1,5 as 1.5")
        if any(re.search(rf"\n.*\d[{table.delimiter}]", cell) for cell in cells if "\n" in cell):
            raise UserError(f"{place}: a quote that ends here has taken in other rows; remove it")
        yield line, dict(zip(names, cells, strict=False))


def _is_comment(cells: list[str], first_column: str) -> bool:
    """A data row may also begin with `#`: a spreadsheet's `#N/A` or `####`, or a note such as `#1`."""
    if not any(cells[1:]):
        return cells[0].startswith("#")
    return bool(re.match(r"#+[ \d]", cells[0])) and first_column in (TIME, RATE, ACCEPTANCE)


def _notation(delimiter: str, records: list[dict[str, str]]) -> Notation:
    """Where semicolons divide the cells, a comma is the decimal mark, unless the file uses a point too."""
    usual, other = (",", ".") if delimiter == ";" else (".", ",")
    is_mixed = any(other in cells.get(name, "") for cells in records for name in (RATE, ACCEPTANCE))
    return Notation(None if is_mixed else usual)


def _append(own: list[_Row], line: int, cells: dict[str, str], notation: Notation, first: list[_Row]) -> None:
    time, rate = notation.time(cells[TIME]), notation.number(RATE, cells[RATE], MAX_RATE)
    acceptance = notation.number(ACCEPTANCE, cells[ACCEPTANCE], 1) if cells.get(ACCEPTANCE) else None
    if first and (time.tzinfo is None) != (first[0].time.tzinfo is None):
        raise ValueError(f"write {cells[TIME]!r} in the same form as the time on line {first[0].line}")
    if own and time <= own[-1].time:
        raise ValueError(
            f"{cells[TIME]!r} is not after the time on line {own[-1].line}; sort the rows, "
            "or give dates if they pass midnight"
        )
    if own and (acceptance is None) != (own[0].acceptance is None):
        raise ValueError(f"give `{ACCEPTANCE}` in all of a model's rows, or in none")
    own.append(_Row(line, cells[TIME], time, rate, acceptance))


def _resampled(rows: list[_Row], start: datetime, span_s: float) -> TrafficTrace:
    """Converts rows to ticks, and preserves the total number of requests."""
    times_s = np.array([(row.time - start).total_seconds() for row in rows] + [span_s])
    sent = np.cumsum(np.diff(times_s) * [row.requests_per_s for row in rows])
    edges_s = np.arange(math.ceil(span_s / TICK_S) + 1) * TICK_S
    rates = np.maximum(np.diff(np.interp(edges_s, times_s, np.append(0, sent))), 0) / TICK_S
    if rows[0].acceptance is None:
        return TrafficTrace(rates, None, start)
    in_force = np.maximum(np.searchsorted(times_s, edges_s[:-1], side="right") - 1, 0)
    return TrafficTrace(rates, np.array([row.acceptance for row in rows])[in_force], start)
