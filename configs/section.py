"""What every section of a file shares: known keys only, in any spelling."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator


def suggestion(word: str, known: Iterable[str], otherwise: str = "") -> str:
    names = list(known)
    close = difflib.get_close_matches(word, names, n=1)
    return f"did you mean `{close[0]}`?" if close else otherwise or f"use one of {', '.join(names)}"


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
