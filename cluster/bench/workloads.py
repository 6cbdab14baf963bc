"""Prompts: the built-in workloads, or a user's JSONL or CSV file."""

import contextlib
import csv
import difflib
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from configs.errors import UserError
from configs.files.text_file import read_text

Conversation = list[dict[str, Any]]

MAX_FILE_BYTES = 64 << 20
_BUILT_IN = Path(__file__).parent / "prompts"


def workload_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.yaml"))


def built_in(workload: str) -> str | None:
    name = workload.lower().replace("_", "-")
    return name if name in workload_names() else None


def load_prompts(workload: str) -> list[Conversation]:
    """`workload` is a built-in one's name, or a file."""
    if name := built_in(workload):
        entries = yaml.safe_load((_BUILT_IN / f"{name}.yaml").read_bytes())
        return [_conversation(entry, workload) for entry in entries]
    path = Path(workload).expanduser()
    if not path.exists():
        raise UserError(
            f"{workload}: no such file or workload; the workloads are {', '.join(workload_names())}"
        )
    text = read_text(path, MAX_FILE_BYTES)
    rows = _table_rows(path, text) if path.suffix.lower() in (".csv", ".tsv") else _json_lines(path, text)
    conversations = [_conversation(entry, f"{path}:{line}") for line, entry in rows]
    if not conversations:
        raise UserError(f"{path}: holds no prompts")
    return conversations


def _json_lines(path: Path, text: str) -> Iterator[tuple[int | str, object]]:
    """One value a line, or all of them in one array."""
    with contextlib.suppress(ValueError, RecursionError):
        whole = json.loads(text, object_pairs_hook=_distinct_keys) if text.lstrip().startswith("[") else None
        if whole and not any(isinstance(entry, dict) and "role" in entry for entry in whole):
            yield from ((f" entry {number}", entry) for number, entry in enumerate(whole, 1))
            return
    # Not `splitlines`, which would also split at separators that JSON allows inside a string.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip() and not line.lstrip().startswith(("#", "//")):
                yield number, json.loads(line, object_pairs_hook=_distinct_keys)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}:{number}: expected one JSON value on each line: {error}") from None


def _distinct_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"`{Counter(key for key, _ in pairs).most_common(1)[0][0]}` is given twice")
    return fields


def _table_rows(path: Path, text: str) -> Iterator[tuple[int, object]]:
    """The `prompt` column. The header may stand below a title, and tells the delimiter."""
    csv.field_size_limit(MAX_FILE_BYTES)
    lines = io.StringIO(text, newline=None).readlines()
    header = next(_headers(lines), None)
    if header is None:
        hint = _misspelling(re.findall(r"\w+", text[:1000].partition("\n")[0].lower()), "prompt")
        raise UserError(f"{path}: found no column named `prompt`{hint}")
    header_line, delimiter, names = header
    if names.count("prompt") > 1:
        raise UserError(f"{path}:{header_line}: two columns are named `prompt`; rename one")
    if len(names) == 1:  # Where Excel divides cells with semicolons, it leaves commas unquoted.
        delimiter = "\x1f"
    column = names.index("prompt")
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            line = header_line + reader.line_num
            if any(cell.strip() for cell in row[len(names) :]):
                raise UserError(f"{path}:{line}: more cells than the header has; put the prompt in quotes")
            if len(row) > column and row[column].strip():
                yield line, row[column]
    except csv.Error as error:
        raise UserError(f"{path}:{header_line + reader.line_num}: not valid CSV: {error}") from None


def _headers(lines: list[str]) -> Iterator[tuple[int, str, list[str]]]:
    for number, line in enumerate(lines[:20], 1):
        for delimiter in ",;\t|":
            names = [cell.strip().strip('"').lower() for cell in line.split(delimiter)]
            if "prompt" in names:
                yield number, delimiter, names


def _conversation(entry: object, where: str) -> Conversation:
    hint = ""
    if isinstance(entry, dict):
        fields = {key.strip().lower(): value for key, value in entry.items()}
        entry = fields.get("messages") or fields.get("prompt")
        hint = "" if entry else _misspelling(fields, "messages") + _misspelling(fields, "prompt")
    if isinstance(entry, str) and entry.strip():
        return [{"role": "user", "content": entry.strip()}]
    if isinstance(entry, list) and entry and all(isinstance(turn, dict) and "role" in turn for turn in entry):
        return [turn | {"role": str(turn["role"]).strip().lower()} for turn in entry]
    raise UserError(f"{where}: expected a `prompt` with text, or `messages` with roles{hint}")


def _misspelling(names: Iterable[str], wanted: str) -> str:
    close = difflib.get_close_matches(wanted, {name for name in names if name != wanted}, n=1, cutoff=0.75)
    return f"; did you mean `{wanted}` for `{close[0]}`?" if close else ""
