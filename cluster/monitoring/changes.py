"""What `specfleet dashboards` did to each file or dashboard."""

from dataclasses import dataclass
from typing import Literal

Action = Literal["created", "updated", "unchanged", "replaced"]
"""`updated` overwrites what specfleet wrote. `replaced` overwrites a person's edit, and needs `--force`."""


@dataclass(frozen=True)
class MonitoringChange:
    action: Action
    where: str
    backup: str | None = None
