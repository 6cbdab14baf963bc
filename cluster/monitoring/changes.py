"""What `specfleet dashboards` did to each file or dashboard."""

from dataclasses import dataclass
from typing import Literal

Action = Literal["created", "updated", "unchanged", "replaced"]
"""Only what specfleet itself left is updated. Anything else is replaced, and only with `--force`."""


@dataclass(frozen=True)
class Change:
    action: Action
    where: str
    backup: str | None = None
