"""An operator's prompts, divided into those to train on and those held out."""

import hashlib
import itertools
import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from cluster.bench.workloads import Conversation, built_in, load_prompts
from configs.errors import UserError

STARTER = "starter"
HELD_OUT_SHARE = 10
MOST_HELD_OUT = 200
_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")

Prompts = dict[str, Conversation]
"""By fingerprint."""


@dataclass(frozen=True)
class Split:
    training: Prompts
    held_out: dict[str, Prompts]
    """By workload."""


def read_workloads(sources: Sequence[str]) -> dict[str, Prompts]:
    """Each file is a workload, named after the file. Duplicate prompts count once."""
    workloads: dict[str, Prompts] = {}
    for file in dict.fromkeys(file for source in sources for file in _files(source)):
        stem = built_in(file) or Path(file).stem
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in workloads)
        questions = (_as_text(each, f"{file}: prompt {n}") for n, each in enumerate(load_prompts(file), 1))
        workloads[name] = {}
        for question in questions:
            workloads[name].setdefault(fingerprint(question), question)
    return workloads


def _files(source: str) -> list[str]:
    path = Path(source).expanduser()
    if "," in source and not path.exists():
        return [file for word in source.split(",") if word.strip() for file in _files(word.strip())]
    if source.lower() == STARTER:
        path = Path(__file__).with_name(STARTER)
    elif built_in(source) or not path.is_dir():
        return [source]
    files = [file for file in sorted(path.iterdir()) if file.suffix.lower() in _SUFFIXES]
    if not (visible := [str(file) for file in files if not file.name.startswith((".", "~$"))]):
        raise UserError(f"{source}: this folder holds no JSONL or CSV file")
    return visible


def _as_text(turns: Conversation, where: str) -> Conversation:
    for turn in turns:
        if _text(turn) is None:
            raise UserError(f"{where} holds something other than text, which is all that a head learns from")
    try:
        json.dumps(turns, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise UserError(f"{where} holds half of a Unicode character; mend or remove it") from None
    return turns


def _text(turn: Mapping[str, object]) -> str | None:
    content = turn.get("content") or ""
    if not isinstance(content, list):
        return content if isinstance(content, str) else None
    parts = [part.get("text") if isinstance(part, dict) else part for part in content]
    texts = [part for part in parts if isinstance(part, str)]
    return " ".join(texts) if len(texts) == len(parts) else None


def fingerprint(conversation: Conversation) -> str:
    """A hash that ignores case and spacing."""
    turns = [
        (turn["role"], unicodedata.normalize("NFKC", _text(turn) or "").casefold().split())
        for turn in conversation
    ]
    return hashlib.sha256(json.dumps(turns).encode()).hexdigest()[:16]


def split(workloads: Mapping[str, Prompts], seen: Set[str]) -> Split:
    """Holds out a tenth of each workload, whatever its order, and nothing that the head has `seen` before."""
    held_out = {}
    for name, prompts in workloads.items():
        count = min(max(1, len(prompts) // HELD_OUT_SHARE), len(prompts) - 1, MOST_HELD_OUT)
        if chosen := sorted(prompts.keys() - seen)[:count]:
            held_out[name] = {key: prompts[key] for key in chosen}
    everything = {key: prompt for prompts in workloads.values() for key, prompt in prompts.items()}
    kept = everything.keys() - {key for prompts in held_out.values() for key in prompts}
    return Split({key: everything[key] for key in sorted(kept)}, held_out)


def json_lines(conversations: Iterable[Conversation]) -> bytes:
    return "".join(
        json.dumps({"messages": each}, ensure_ascii=False) + "\n" for each in conversations
    ).encode()
