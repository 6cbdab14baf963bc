"""Grafana's dashboard JSON, from the short descriptions in `panels/`."""

import itertools
from importlib.resources import files
from string import ascii_uppercase
from typing import Any, Literal

import msgspec

Dashboard = dict[str, Any]

NAMES = ("service", "speculation", "scaling")
TAG = "specfleet"

_GRID_WIDTH = 24
_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_DASHED = [{"id": "custom.lineStyle", "value": {"fill": "dash", "dash": [10, 10]}}]
_ON_THE_RIGHT = [{"id": "custom.axisPlacement", "value": "right"}, {"id": "unit", "value": "short"}]
_VARIABLES = [
    {"name": "datasource", "label": "Prometheus", "type": "datasource", "query": "prometheus"},
    {
        "name": "model",
        "label": "Model",
        "type": "query",
        "datasource": _SOURCE,
        "query": "label_values(specfleet_replicas, model)",
        "refresh": 2,  # Whenever the time range changes.
        "sort": 1,
        "multi": True,  # This also makes Grafana escape each name for `=~`.
        "includeAll": True,
        "allValue": ".*",  # An adapter's requests and tokens are under its own name.
        "current": {"text": "All", "value": "$__all"},
    },
]


class _Panel(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Queries are keyed by their legend. `limits` are dashed, and `right` has an axis of its own."""

    title: str
    about: str
    queries: dict[str, str]
    limits: dict[str, str] = {}
    right: dict[str, str] = {}
    kind: Literal["lines", "stack", "stat"] = "lines"
    unit: str = "short"
    empty: str = "No data"


class _Page(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    title: str
    about: str
    rows: list[list[_Panel]]


def dashboards() -> list[Dashboard]:
    return [_dashboard(name) for name in NAMES]


def _dashboard(name: str) -> Dashboard:
    page = msgspec.yaml.decode((files(__package__) / "panels" / f"{name}.yaml").read_bytes(), type=_Page)
    panels, ids, top = [], itertools.count(1), 0
    for row in page.rows:
        width, height = _GRID_WIDTH // len(row), 4 if row[0].kind == "stat" else 9
        for column, panel in enumerate(row):
            place = {"x": column * width, "y": top, "w": width, "h": height}
            panels.append({"id": next(ids), "gridPos": place, **_panel(panel)})
        top += height
    return {
        "uid": f"specfleet-{name}",
        "title": f"specfleet: {page.title}",
        "description": page.about,
        "tags": [TAG],
        "schemaVersion": 39,
        "editable": True,
        "graphTooltip": 1,  # One crosshair for all panels.
        "time": {"from": "now-1h", "to": "now"},
        "refresh": "30s",
        "links": [{"type": "dashboards", "title": TAG, "tags": [TAG], "includeVars": True, "keepTime": True}],
        "templating": {"list": _VARIABLES},
        "panels": panels,
    }


def _panel(panel: _Panel) -> dict[str, Any]:
    is_stat = panel.kind == "stat"
    targets, overrides, letters = [], [], iter(ascii_uppercase)
    for queries, style in ((panel.queries, None), (panel.limits, _DASHED), (panel.right, _ON_THE_RIGHT)):
        for (legend, query), letter in zip(queries.items(), letters, strict=False):
            targets.append(
                {
                    "refId": letter,
                    "datasource": _SOURCE,
                    "expr": query.strip(),
                    "legendFormat": legend,
                    "instant": is_stat,
                    "range": not is_stat,
                }
            )
            if style:
                overrides.append({"matcher": {"id": "byFrameRefID", "options": letter}, "properties": style})
    defaults: dict[str, Any] = {"unit": panel.unit, "min": 0, "noValue": panel.empty}
    if panel.kind == "stack":
        defaults["custom"] = {"stacking": {"mode": "normal", "group": "A"}, "fillOpacity": 40}
    return {
        "type": "stat" if is_stat else "timeseries",
        "title": panel.title,
        "description": panel.about,
        "datasource": _SOURCE,
        "targets": targets,
        "fieldConfig": {"defaults": defaults, "overrides": overrides},
        "options": (
            {"colorMode": "none", "graphMode": "none", "reduceOptions": {"calcs": ["lastNotNull"]}}
            if is_stat
            else {"tooltip": {"mode": "multi", "sort": "desc"}}
        ),
    }
