"""Prompts: the built-in workloads, or a user's JSONL or CSV file."""

import contextlib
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
from configs.files.table import find_table
from configs.files.text_file import read_text

Conversation = list[dict[str, Any]]

MAX_FILE_BYTES = 64 << 20
_SHAREGPT_ROLES = {"human": "user", "user": "user", "system": "system"}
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
    conversations = [turns for line, entry in rows if (turns := _conversation(entry, f"{path}:{line}"))]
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
    """The cells of the `prompt` column, each with its line number."""
    table = find_table(text, str(path), lambda cells: "prompt" in map(str.lower, cells))
    if table is None:
        hint = _misspelling(re.findall(r"\w+", text[:1000].partition("\n")[0].lower()), "prompt")
        raise UserError(f"{path}: found no column named `prompt`{hint}")
    names = [cell.lower() for cell in table.header]
    if names.count("prompt") > 1:
        raise UserError(f"{path}:{table.header_line}: two columns are named `prompt`; rename one")
    for line, cells in table.rows():
        if any(cells[len(names) :]):
            raise UserError(f"{path}:{line}: more cells than the header has; put the prompt in quotes")
        if prompt := cells[names.index("prompt")]:
            yield line, prompt


def _conversation(entry: object, where: str) -> Conversation:
    """Without a closing answer, since the model is to write that. Empty for a chat that holds no question."""
    hint = ""
    if isinstance(entry, dict):
        fields = {key.strip().lower(): value for key, value in entry.items()}
        if isinstance(fields.get("body"), dict):  # A line of OpenAI's batch API.
            return _conversation(fields["body"], where)
        if isinstance(chat := fields.get("conversations"), list):
            return _up_to_the_question([_from_sharegpt(turn, where) for turn in chat])
        entry = _prompt_in(fields)
        hint = "" if entry else _misspelling(fields, "messages") + _misspelling(fields, "prompt")
    if isinstance(entry, str) and entry.strip():
        return [{"role": "user", "content": entry.strip()}]
    if isinstance(entry, list) and entry and all(isinstance(turn, dict) and "role" in turn for turn in entry):
        if turns := _up_to_the_question(
            [turn | {"role": str(turn["role"]).strip().lower()} for turn in entry]
        ):
            return turns
        raise UserError(f"{where} has only the assistant's turns; add the question")
    raise UserError(f"{where}: expected a `prompt` with text, or `messages` with roles{hint}")


def _prompt_in(fields: dict[str, Any]) -> object:
    if given := fields.get("messages") or fields.get("prompt") or fields.get("conversation"):
        return given
    if (
        isinstance(turns := fields.get("turns"), list) and turns
    ):  # Later turns refer to answers that it lacks.
        return turns[0]
    if isinstance(fields.get("instruction"), str):
        return f"{fields['instruction']}\n\n{fields.get('input') or ''}"
    return fields.get("input") or fields.get("question")


def _from_sharegpt(turn: object, where: str) -> dict[str, Any]:
    if not isinstance(turn, dict) or not (speaker := turn.get("from") or turn.get("role")):
        raise UserError(f"{where}: each of `conversations` needs `from` and `value`")
    role = _SHAREGPT_ROLES.get(str(speaker).strip().lower(), "assistant")  # It may be any model's name.
    return {"role": role, "content": turn.get("value", turn.get("content"))}


def _up_to_the_question(turns: Conversation) -> Conversation:
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    return turns


def _misspelling(names: Iterable[str], wanted: str) -> str:
    close = difflib.get_close_matches(wanted, {name for name in names if name != wanted}, n=1, cutoff=0.75)
    return f"; did you mean `{wanted}` for `{close[0]}`?" if close else ""
