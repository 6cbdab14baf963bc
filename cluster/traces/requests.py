"""A trace with a row for each request: our own request log, or a CSV or JSONL file such as Azure's.

It is read as a stream into arrays, since a week of traffic may have ten million rows.
"""

import csv
import json
import math
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import msgspec
import numpy as np

from autoscale.simulation.traces import MONDAY
from cluster.traces.cells import UNIX_TIME_S, Notation, normalized
from configs.errors import UserError
from configs.files.table import Table, find_table

MAX_REQUESTS = 100_000_000
MAX_TOKENS = 1 << 30
_HEAD_CHARACTERS = 1 << 16
_COLUMNS = {
    "time": re.compile(r"(arrival_?|request_?)?time(stamp)?(_m?s)?|seconds|arrived_at"),
    "prompt": re.compile(r"(num_)?(prompt|context|input|request|prefill)_?(tokens|len(gth)?)"),
    "answer": re.compile(r"(num_)?(answer|generated|output|response|completion|decode)_?(tokens|len(gth)?)"),
    "model": re.compile(r"model"),
}
_UNSERVED = (429, 503)  # They were load all the same.
_EPOCH = datetime.fromtimestamp(0, UTC)

Row = tuple[float, int, int, str]
"""A request's arrival, the tokens of its prompt and of its answer, and its model."""


@dataclass(frozen=True)
class Requests:
    """In the order of their arrival."""

    start: datetime
    times_s: Any
    """From the start."""
    prompt_tokens: Any
    answer_tokens: Any
    """Both are 0 for a request that was refused, and the answer's for one that failed."""
    models: Any
    """Indices into `model_names`."""
    model_names: list[str]

    def rows_of(self, model: str, fleet: Iterable[str]) -> Any:
        """A mask. A trace that names none of the fleet's models, such as a public one, is all for each."""
        if set(fleet).isdisjoint(self.model_names):
            return np.ones(len(self.models), bool)
        return self.models == (self.model_names.index(model) if model in self.model_names else -1)


def load_requests(path: Path) -> Requests | None:
    """None if it is another kind of file. A folder stands for the request logs in it."""
    files = sorted(path.rglob("requests-*.jsonl*")) if path.is_dir() else [path]
    if not files:
        raise UserError(f"{path}: this folder holds no requests-*.jsonl")
    times, prompts, answers, models = array("d"), array("I"), array("I"), array("H")
    names: dict[str, int] = {}
    for file in files:
        try:
            with file.open("rb") as start:
                encoding = json.detect_encoding(start.read(4))
            with file.open(encoding=encoding, errors="replace", newline="") as text:
                if (rows := _rows_in(text, str(file))) is None:
                    if not path.is_dir():
                        return None
                    continue
                for time, prompt, answer, model in islice(rows, MAX_REQUESTS + 1 - len(times)):
                    times.append(time)
                    prompts.append(prompt)
                    answers.append(answer)
                    models.append(names.setdefault(model, len(names) % (1 << 16)))
        except OSError as error:
            raise UserError(f"{file}: {error.strerror}") from None
    if not 2 <= len(times) <= MAX_REQUESTS:
        raise UserError(f"{path}: a trace needs from 2 to {MAX_REQUESTS:,} requests")
    order = np.argsort(times, kind="stable")  # A log is in the order that requests ended.
    times_s, *columns = (np.asarray(each)[order] for each in (times, prompts, answers, models))
    first_s = float(times_s[0])
    times_s -= first_s
    prompt_tokens, answer_tokens, by_request = columns
    began = (_EPOCH if first_s > UNIX_TIME_S else MONDAY) + timedelta(seconds=first_s)
    return Requests(began, times_s, prompt_tokens, answer_tokens, by_request, list(names))


def _rows_in(text: TextIO, source: str) -> Iterator[Row] | None:
    head = text.read(_HEAD_CHARACTERS)
    text.seek(0)
    if head.lstrip().startswith("{"):
        try:
            fields = list(json.JSONDecoder().raw_decode(head.lstrip())[0])
        except (ValueError, RecursionError):
            return None
        if {"route", "replicas", "status"} <= set(fields):
            return _logged_rows(text, source)
        if not (columns := _columns(fields)):
            return None
        return _json_rows(text, source, {name: fields[at] for name, at in columns.items()})
    table = find_table(head, source, lambda cells: bool(_columns(cells)))
    return _table_rows(text, table) if table else None


def _columns(headings: list[str]) -> dict[str, int] | None:
    names = list(map(normalized, headings))
    found = {
        column: at
        for column, pattern in _COLUMNS.items()
        for at, name in reversed(list(enumerate(names)))
        if pattern.fullmatch(name)
    }
    is_of_rates = {"requests_per_s", "rate", "rps"} & set(names)
    return found if found.keys() >= {"time", "prompt", "answer"} and not is_of_rates else None


class _Logged(msgspec.Struct, gc=False):
    time: datetime
    seconds: float
    model: str
    status: int
    prompt_tokens: int | None = None
    generated_tokens: int = 0


def _logged_rows(text: TextIO, source: str) -> Iterator[Row]:
    decode = msgspec.json.Decoder(_Logged).decode
    for number, line in enumerate(text, 1):
        try:
            each = decode(line)
        except msgspec.DecodeError as error:
            if line.strip() and line.endswith("\n"):  # A gateway may be in the middle of its last line.
                raise UserError(f"{source}:{number}: not a line of the request log: {error}") from None
            continue
        if each.prompt_tokens is None:
            raise UserError(f"{source}:{number}: specfleet 0.1.0 logged no lengths; use a later log")
        if each.prompt_tokens or (each.model and each.status in _UNSERVED):
            yield each.time.timestamp() - each.seconds, each.prompt_tokens, each.generated_tokens, each.model


def _json_rows(text: TextIO, source: str, fields: dict[str, str]) -> Iterator[Row]:
    is_mooncakes = (fields["time"], fields["prompt"]) == ("timestamp", "input_length")  # In milliseconds.
    read = _row_reader(fields["time"] + "_ms" * is_mooncakes, Notation("."))
    kinds = [("time", str | float), ("prompt", str | float), ("answer", str | float), ("model", str, "")]
    decode = msgspec.json.Decoder(msgspec.defstruct("Request", kinds, rename=fields)).decode  # type: ignore[arg-type]
    for number, line in enumerate(text, 1):
        try:
            if not line.isspace():
                yield read(*msgspec.structs.astuple(decode(line)))
        except (ValueError, OverflowError) as error:
            raise UserError(f"{source}:{number}: {error}") from None


def _table_rows(text: TextIO, table: Table) -> Iterator[Row]:
    columns = _columns(table.header) or {}
    time, prompt, answer, model = (columns.get(name, -1) for name in _COLUMNS)
    read = _row_reader(table.header[time], Notation("," if table.delimiter == ";" else "."))
    reader = csv.reader(
        islice(text, table.header_line, None), delimiter=table.delimiter, skipinitialspace=True
    )
    try:
        for cells in reader:
            if len(cells) >= len(table.header) and cells[time] and cells != table.header:
                yield read(
                    cells[time], cells[prompt], cells[answer], cells[model].strip() if model >= 0 else ""
                )
            elif "".join(cells).strip() and cells != table.header and not cells[0].startswith("#"):
                raise ValueError("this row lacks a cell")
    except (ValueError, OverflowError, csv.Error) as error:
        raise UserError(f"{table.source}:{table.header_line + reader.line_num}: {error}") from None


def _row_reader(time_heading: str, notation: Notation) -> Callable[[Any, Any, Any, str], Row]:
    """Plain numbers and ISO dates are read quickly, and whatever else people write by `Notation`."""
    per_s = 1000 if normalized(time_heading).endswith("_ms") else 1

    def seconds(given: Any) -> float:
        if isinstance(given, str) and ":" in given:
            when = datetime.fromisoformat(given.strip()) if "-" in given else notation.time(given.strip())
            return (when - (_EPOCH if when.tzinfo else _EPOCH.replace(tzinfo=None))).total_seconds()
        is_plain = not isinstance(given, str) or (notation.decimal_mark == "." and "," not in given)
        number = float(given) if is_plain else notation.number("time", given.strip(), math.inf)
        if not 0 <= number < 10_000 * UNIX_TIME_S:
            raise ValueError(f"the time {given} is out of range; write seconds, milliseconds or a date")
        return number / (1000 if number > 10 * UNIX_TIME_S else per_s)

    def tokens(given: Any) -> int:
        is_plain = isinstance(given, str) and given.isdecimal() and len(given) < 10
        return int(given) if is_plain else round(notation.number("tokens", str(given).strip(), MAX_TOKENS))

    return lambda time, prompt, answer, model: (seconds(time), tokens(prompt), tokens(answer), model)
