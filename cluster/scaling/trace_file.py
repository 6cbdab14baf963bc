"""A user's traffic trace: a CSV file in which each row holds until the next."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autoscale.simulation.traces import MONDAY, TICK_S, Trace
from configs.errors import UserError
from configs.fleet import suggestion
from configs.text_file import read_text

MAX_BYTES = 16 << 20
MAX_DAYS = 31
MAX_RATE = 1e7

TIME, RATE, ACCEPTANCE, MODEL = COLUMNS = ("time", "requests_per_s", "acceptance", "model")
_OTHER_NAMES = {"time_s": TIME, "timestamp": TIME, "seconds": TIME, "rate": RATE, "rps": RATE}
_UNIX_TIME_S = 1e9  # No trace is this long, so a larger number is a date.


class _Row(NamedTuple):
    line: int
    time: datetime
    requests_per_s: float
    acceptance: float | None


def load_traces(path: Path, models: Sequence[str]) -> list[Trace]:
    """One for each model. Without a `model` column they are all the same."""
    rows: dict[str | None, list[_Row]] = {}
    for line, cells, delimiter in _records(path):
        try:
            model = cells.get(MODEL)
            if model is not None and model not in models:
                raise ValueError(f"the fleet has no model {model!r:.60}; {suggestion(model, models)}")
            _append(rows.setdefault(model, []), line, cells, delimiter, next(iter(rows.values())))
        except (ValueError, OverflowError, OSError) as error:
            raise UserError(f"{path}:{line}: {error}") from None
    by_model = [rows.get(None) or rows.get(model, []) for model in models]
    for model, own in zip(models, by_model, strict=True):
        if len(own) < 2:
            raise UserError(f"{path}: {model} needs two rows or more, to tell how long they last")
    start = min(own[0].time for own in by_model)
    span = max(own[-1].time - start + (own[-1].time - own[-2].time) for own in by_model)
    if span > timedelta(MAX_DAYS):
        raise UserError(
            f"{path}: lasts {span.days:,} days, above the limit of {MAX_DAYS}; times are in seconds"
        )
    return [_resampled(own, start, span.total_seconds()) for own in by_model]


def _records(path: Path) -> Iterator[tuple[int, dict[str, str], str]]:
    """Each row's line, cells and delimiter. The header may stand below a title, and tells the delimiter."""
    lines = io.StringIO(read_text(path, MAX_BYTES), newline=None).readlines()
    headers = (
        (number, delimiter, names)
        for number, line in enumerate(lines[:20], 1)
        for delimiter in ",;\t|"
        if {TIME, RATE} <= set(names := list(map(_column, line.split(delimiter))))
    )
    if (header := next(headers, None)) is None:
        raise UserError(f"{path}: found no header with the columns `{TIME}` and `{RATE}`")
    header_line, delimiter, names = header
    for name in filter(None, names):
        if name in COLUMNS and names.count(name) > 1:
            raise UserError(f"{path}:{header_line}: two columns mean `{name}`; keep one")
        if name not in COLUMNS and (hint := suggestion(name, set(COLUMNS) - set(names), "-")) != "-":
            raise UserError(f"{path}:{header_line}: unknown column `{name}`; {hint}")
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells, line = [cell.strip() for cell in row], header_line + reader.line_num
            if not any(cells) or cells[0].startswith("#"):
                continue
            if any(cells[len(names) :]):
                raise UserError(f"{path}:{line}: more cells than the header has")
            yield line, dict(zip(names, [*cells, *[""] * len(names)], strict=False)), delimiter
    except csv.Error as error:
        raise UserError(f"{path}:{header_line + reader.line_num}: not valid CSV: {error}") from None


def _column(cell: str) -> str:
    name = re.sub(r"\W+", "_", cell.lower().replace("/", " per ")).strip("_")
    return _OTHER_NAMES.get(name, name)


def _append(own: list[_Row], line: int, cells: dict[str, str], delimiter: str, first: list[_Row]) -> None:
    time, rate = _time(cells[TIME], delimiter), _number(RATE, cells[RATE], delimiter, MAX_RATE)
    acceptance = _number(ACCEPTANCE, cells[ACCEPTANCE], delimiter, 1) if cells.get(ACCEPTANCE) else None
    if first and (time.tzinfo is None) != (first[0].time.tzinfo is None):
        raise ValueError(f"write {cells[TIME]!r} in the same form as the time on line {first[0].line}")
    if own and time <= own[-1].time:
        raise ValueError(f"{cells[TIME]!r} is not after the time on line {own[-1].line}; sort the rows")
    if own and (acceptance is None) != (own[0].acceptance is None):
        raise ValueError(f"give `{ACCEPTANCE}` in all of a model's rows, or in none")
    own.append(_Row(line, time, rate, acceptance))


def _time(text: str, delimiter: str) -> datetime:
    if clock := re.fullmatch(r"(\d{1,3}):([0-5]\d)(?::([0-5]\d))?", text):
        hours, minutes, seconds = map(int, clock.groups("0"))
        return MONDAY + timedelta(hours=hours, minutes=minutes, seconds=seconds)
    if re.match(r"\d{4}-", text):
        return datetime.fromisoformat(text)
    if re.search(r"[/:]|\..*\.", text):
        raise ValueError(f"write the time {text!r:.60} as seconds, 13:30 or 2026-01-31 13:30")
    elapsed_s = _number(TIME, text, delimiter, 10 * _UNIX_TIME_S)
    return (
        datetime.fromtimestamp(elapsed_s, UTC)
        if elapsed_s > _UNIX_TIME_S
        else MONDAY + timedelta(0, elapsed_s)
    )


def _number(column: str, text: str, delimiter: str, most: float) -> float:
    """Where semicolons divide the cells, a comma is the decimal mark, and a point may divide thousands."""
    text = re.sub(r"(?<=\d)\s(?=\d{3}\b)", "", text)
    doubtful = "." if delimiter == ";" else ","
    if re.fullmatch(rf"[1-9]\d{{0,2}}[{doubtful}]\d{{3}}", text):
        raise ValueError(
            f"`{column}` is {text}, which could be thousands or decimals; write it as 1250 or 1.25"
        )
    percent = column == ACCEPTANCE and text.endswith("%")
    try:
        value = float(text.replace(",", ".").removesuffix("%" * percent)) / (100 if percent else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value <= most:
        raise ValueError(f"`{column}` should be a number from 0 to {most:,.0f}; found {text!r:.60}")
    return value


def _resampled(rows: list[_Row], start: datetime, span_s: float) -> Trace:
    """No request is lost or gained, however the rows fall among the ticks."""
    times_s = np.array([(row.time - start).total_seconds() for row in rows] + [span_s])
    sent = np.cumsum(np.diff(times_s) * [row.requests_per_s for row in rows])
    edges_s = np.arange(math.ceil(span_s / TICK_S) + 1) * TICK_S
    rates = np.maximum(np.diff(np.interp(edges_s, times_s, np.append(0, sent))), 0) / TICK_S
    if rows[0].acceptance is None:
        return Trace(rates, None, start)
    in_force = np.maximum(np.searchsorted(times_s, edges_s[:-1], side="right") - 1, 0)
    return Trace(rates, np.array([row.acceptance for row in rows])[in_force], start)
