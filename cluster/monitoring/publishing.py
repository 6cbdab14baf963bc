"""Bringing Grafana's dashboards up to date, without losing a person's edits.

Each dashboard gets a tag with the version at which we saved it and a digest of what we sent. Grafana may
rewrite the JSON that it stores, but it keeps tags, and it counts every save.
"""

import hashlib
import json
from collections.abc import Sequence

from cluster.monitoring.changes import Action, MonitoringChange
from cluster.monitoring.dashboards import Dashboard
from cluster.monitoring.grafana import Grafana, Stored
from configs.errors import UserError


def publish(
    grafana: Grafana, dashboards: Sequence[Dashboard], folder: str, force: bool
) -> list[MonitoringChange]:
    found = [(ours, grafana.find(ours["uid"])) for ours in dashboards]
    if problems := [problem for ours, stored in found if (problem := _obstacle(ours, stored, force))]:
        raise UserError(*problems, "nothing was published")
    new_home = "" if all(stored for _, stored in found) else grafana.folder_uid(folder)
    changes = []
    for ours, stored in found:
        action, version = _action(ours, stored), _version(stored)
        if action != "unchanged":
            tags = [*ours["tags"], _stamp(version + 1) + _digest(ours)]
            identity = {
                "id": stored.dashboard.get("id") if stored else None,
                "version": version,
                "tags": tags,
            }
            grafana.save(ours | identity, stored.meta.folder_uid if stored else new_home)
        backup = f"version {version} in its history" if action == "replaced" else None
        changes.append(MonitoringChange(action, f"{grafana.url}/d/{ours['uid']}", backup))
    return changes


def _obstacle(ours: Dashboard, stored: Stored | None, force: bool) -> str | None:
    action = _action(ours, stored)
    if stored and stored.meta.provisioned and action != "unchanged":
        return f"Grafana reads {ours['uid']} from a provisioning file; update that with --out"
    if action == "replaced" and not force:
        return (
            f"{ours['uid']} was edited or moved in Grafana; save a copy under a new name, then pass --force"
        )
    return None


def _action(ours: Dashboard, stored: Stored | None) -> Action:
    if stored is None:
        return "created"
    if all(stored.dashboard.get(key) == value for key, value in ours.items() if key != "tags"):
        return "unchanged"
    stamp = _stamp(_version(stored))
    for tag in stored.dashboard.get("tags") or ():
        if tag.startswith(stamp):
            return "unchanged" if tag == stamp + _digest(ours) else "updated"
    return "replaced"


def _version(stored: Stored | None) -> int:
    return int(stored.dashboard.get("version", 0)) if stored else 0


def _stamp(version: int) -> str:
    return f"published:{version}:"


def _digest(dashboard: Dashboard) -> str:
    return hashlib.sha256(json.dumps(dashboard, sort_keys=True).encode()).hexdigest()[:8]
