"""Why a replica did not start, in one line."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path


def cause(message: str, logged: Callable[[], str | None]) -> str:
    """If the engine's process fails, the replica hears only that it did; the cause is in its log."""
    found = last_error(message)
    if found is None or "Engine core initialization failed" in found:
        found = logged()
    return found or "its process was killed, perhaps for lack of memory"


def engine_error(logs: Iterable[Path]) -> str | None:
    lines = "\n".join(path.read_text(errors="replace") for path in sorted(logs)).splitlines()
    engine = [line for line in lines if re.match(r"\W*(\d+;?\d*m)*\((EngineCore|Worker)", line)]
    return last_error("\n".join(line for line in engine if "initialization failed" not in line))


def last_error(text: str) -> str | None:
    found = re.findall(r"(?:\wError: |Exception: |Value error, )(.+)", text)
    return re.sub(r"\x1b\[[\d;]*m| \[type=.*", "", found[-1]).strip()[:600] if found else None
