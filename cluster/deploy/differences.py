"""Which keys of a model an update changes."""

import json
from collections.abc import Iterator
from typing import Any

from configs.models.snapshots import portable
from configs.schema.credentials import HIDDEN, PRIVATE_OPTIONS, hidden, scrubbed
from configs.schema.fleet import Model

_PRIVATE_SECTIONS = PRIVATE_OPTIONS | {"env"}


def differences(old: Model, new: Model) -> list[str]:
    """A line for each key, with both values. A secret is said to have changed, and is not shown."""
    dumps = [portable(each).model_dump(mode="json", exclude_none=True) for each in (old, new)]
    before, after = (dict(_flattened(each)) for each in dumps)
    shown = [dict(_flattened(hidden(each))) for each in dumps]

    def said(key: str, values: dict[str, Any]) -> str:
        if key not in values:
            return "unset"
        if values[key] == HIDDEN or not _PRIVATE_SECTIONS.isdisjoint(key.split(".")):
            return HIDDEN
        return scrubbed(json.dumps(values[key], ensure_ascii=False), (old, new))

    changed = (key for key in sorted(before | after) if before.get(key) != after.get(key))
    return [f"{key}: {' to '.join(said(key, each) for each in shown)}" for key in changed]


def _flattened(section: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{path}{key}.")
        else:
            yield f"{path}{key}", value
