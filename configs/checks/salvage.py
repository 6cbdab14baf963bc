"""What can still be checked of a model that the schema refuses: all but the keys at fault."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from configs.checks.setup import DRAFTER, METHOD, SPECULATION, Key
from configs.files.yaml_file import spelt
from configs.schema.fleet import Mistake, Model

_REQUIRED = {("name",): "unnamed", ("model",): "unknown"}


@dataclass(frozen=True)
class Salvage:
    model: Model
    set_aside: frozenset[Key] = frozenset()
    mistakes: tuple[Mistake, ...] = ()
    """Including conflicts between keys, which the schema sees only once each of them is valid."""


def salvaged(entry: object, folder: Path) -> Salvage | None:
    if not isinstance(entry, dict):
        return None
    content = copy.deepcopy(entry)
    set_aside: set[Key] = set()
    mistakes: list[Mistake] = []
    while True:
        try:
            model = Model.model_validate(content, context={"folder": folder})
            return Salvage(model, frozenset(set_aside), tuple(mistakes))
        except ValidationError as invalid:
            errors = [error for error in invalid.errors() if error["type"] != "default_factory_not_called"]
        progress = False
        for error in errors:
            key = error["loc"][:3] if error["loc"][:1] == SPECULATION else error["loc"][:2]
            if error["type"] == "value_error" and not (key == METHOD and DRAFTER in set_aside):
                mistakes.append((error["loc"], str(error["ctx"]["error"])))
            if error["type"] == "extra_forbidden" and key[:-1] == SPECULATION:
                set_aside.add(DRAFTER)  # It may be that, misspelt.
            progress |= _remove(content, key)
            if key in _REQUIRED:
                content[key[0]], progress = _REQUIRED[key], True
            set_aside.add(key)
        if not progress:
            return None


def _remove(section: Any, key: Key) -> bool:
    """Whether it was there, in any spelling."""
    if not key or not isinstance(section, dict):
        return False
    spellings = [name for name in section if spelt(str(name)) == spelt(str(key[0]))]
    if key[1:]:
        return any(_remove(section[name], key[1:]) for name in spellings)
    for name in spellings:
        del section[name]
    return bool(spellings)
