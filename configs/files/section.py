"""What every section of a file shares: known keys only, in any spelling."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

_NEGATIONS = ("disable", "disallow", "exclude", "skip", "without", "deny", "untrust")
_AFFIRMATIONS = ("enable", "allow", "include", "with", "trust")
_ANTONYMS = ({"min", "max"}, {"up", "down"}, {"sync", "async"}, {"blocked", "allowed"}, {"hide", "show"})


def suggestion(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """The nearest known name, unless that means the opposite."""
    names = list(known)
    close = difflib.get_close_matches(word, names, n=1)
    if close and not _are_opposites(word, close[0]):
        return f"did you mean `{close[0]}`?"
    return otherwise or f"use one of {', '.join(names)}"


def _are_opposites(first: str, second: str) -> bool:
    words = [re.split(r"[\W_]+", name.lower()) for name in (first, second)]
    if sum(_negates(word) for name in words for word in name) % 2:
        return True
    only_one_has = set(words[0]) ^ set(words[1])
    return any(pair <= only_one_has for pair in _ANTONYMS)


def _negates(word: str) -> bool:
    """Tolerates a typo such as `disble`, and words that are run together."""
    close = difflib.get_close_matches(word, _NEGATIONS + _AFFIRMATIONS, n=1, cutoff=0.75)
    return word in ("no", "not", "non") or (close[0] if close else word).startswith(_NEGATIONS)


def underscored(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """Spell `--max-model-len` and `max-model-len` as `max_model_len`."""
    spelt: dict[str, Any] = {}
    for key, value in mapping.items():
        name = str(key).lstrip("-").replace("-", "_")
        if name in spelt:
            raise ValueError(f"`{name}` is given twice, in two spellings; keep one")
        spelt[name] = value
    return spelt


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, str_strip_whitespace=True, use_attribute_docstrings=True
    )
    extendable: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, data: object) -> object:
        """A known key that is left blank counts as left out."""
        if not isinstance(data, dict):
            return data
        return {
            key: value
            for key, value in underscored(data).items()
            if value is not None or key not in cls.model_fields
        }
