"""The times and numbers in a trace's cells. Whatever could be read in two ways raises ValueError."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np

from autoscale.simulation.traces import MONDAY

_FORMS = "seconds, 13:30 or 2026-01-31 13:30"
UNIX_TIME_S = 1e9  # No trace is this long, so a larger number is a date.
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d([.,]\d+)?)? ?(Z|[-+]\d\d(:?\d\d)?)?)?")
_RUN_TOGETHER = re.compile(r"20\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d\d){0,3}")
_SPREADSHEET_DAYS = (36_526, 73_051)  # The years 2000 to 2099.


@dataclass(frozen=True)
class Notation:
    decimal_mark: str | None
    """None if the file does not tell, so that 1.250 may be thousands."""

    def number(self, column: str, text: str, most: float) -> float:
        """Parses a number from 0 to `most`. If `most` is 1, a percentage is accepted too."""
        text = re.sub(r"(?<=\d)\s(?=\d{3}\b)", "", text)
        if (found := re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}", text)) and found[1] != self.decimal_mark:
            raise ValueError(
                f"`{column}` is {text}, which could be thousands or decimals; write it as 1250 or 1.25"
            )
        percent = most == 1 and text.endswith("%")
        try:
            value = float(text.replace(",", ".").removesuffix("%" * percent)) / (100 if percent else 1)
        except ValueError:
            value = math.nan
        if not 0 <= value <= most:
            raise ValueError(f"`{column}` should be a number from 0 to {most:,.0f}; found {text!r:.60}")
        return value

    def time(self, text: str) -> datetime:
        if clock := re.fullmatch(r"(\d{1,3}):([0-5]\d)(?::([0-5]\d))?", text):
            hours, minutes, seconds = map(int, clock.groups("0"))
            return MONDAY + timedelta(hours=hours, minutes=minutes, seconds=seconds)
        if _DATE.fullmatch(text):
            return datetime.fromisoformat(text)
        if re.fullmatch(r"1\d{12}([.,]0*)?", text):  # Unix time in milliseconds.
            return datetime.fromtimestamp(int(text[:13]) / 1000, UTC)
        if not re.fullmatch(r"\d[\d\s]*([.,]\d*)?([eE][-+]?\d+)?", text):
            raise ValueError(f"write the time {text!r:.60} as {_FORMS}")
        elapsed_s = self.number("time", text, 10 * UNIX_TIME_S)
        if elapsed_s > UNIX_TIME_S:
            return datetime.fromtimestamp(elapsed_s, UTC)
        return MONDAY + timedelta(seconds=elapsed_s)


def normalized(heading: str) -> str:
    """`Requests/s` becomes `requests_per_s`."""
    return re.sub(r"\W+", "_", heading.lower().replace("/", " per ")).strip("_")


def refuse_other_units(first_text: str, times: Sequence[datetime]) -> None:
    """Times without a unit are seconds. This refuses those that look like dates, hours or days."""
    if not re.fullmatch(r"[\d\s.,]+", first_text):
        return
    elapsed_s = [(time.replace(tzinfo=None) - MONDAY).total_seconds() for time in times]
    first, last, step = elapsed_s[0], elapsed_s[-1], float(np.median(np.diff(elapsed_s)))
    if _RUN_TOGETHER.fullmatch(first_text) or re.fullmatch(r"0\d{3}|0\d{5}", first_text):
        meaning = "a date or a time of day without its separators"
    elif _SPREADSHEET_DAYS[0] <= first < _SPREADSHEET_DAYS[1] and (
        step < 1 or (step <= 7 and last - first <= 366)
    ):
        meaning = "a spreadsheet's date, which counts days"
    elif first >= 0 and step <= 1 and (last <= 24 or round(last) in (7 * 24 - 1, 7 * 24)):
        meaning = "the first of a count of hours or days"
    else:
        return
    raise ValueError(
        f"the time {first_text} looks like {meaning}; write times as 13:30 or 2026-01-31 13:30, "
        "or name the column `time_s` if they are seconds"
    )
