"""The files from which Prometheus and Grafana start."""

import json
from pathlib import Path

import yaml

from cluster.monitoring import prometheus
from cluster.monitoring.dashboards import dashboards


def provisioning_files(
    root: Path, scraping: prometheus.Scraping, prometheus_url: str, grafana_folder: str
) -> dict[str, str]:
    """Each file's text, by its path under `root`."""
    source = {
        "name": "specfleet",
        "uid": "specfleet",
        "type": "prometheus",
        "access": "proxy",
        "url": _literal(prometheus_url),
        "jsonData": {"timeInterval": f"{scraping.interval_s}s"},
    }
    provider = {
        "name": "specfleet",
        "type": "file",
        "folder": _literal(grafana_folder),
        "options": {"path": _literal(str(root.absolute() / "grafana" / "json"))},
    }
    settings = {
        "prometheus/prometheus.yml": prometheus.configuration(scraping),
        "grafana/datasources/specfleet.yaml": {"apiVersion": 1, "datasources": [source]},
        "grafana/dashboards/specfleet.yaml": {"apiVersion": 1, "providers": [provider]},
    }
    return {
        **{name: yaml.safe_dump(content, sort_keys=False) for name, content in settings.items()},
        f"prometheus/{prometheus.RULES_FILE}": prometheus.rules(),
        **{f"grafana/json/{each['uid']}.json": json.dumps(each, indent=2) + "\n" for each in dashboards()},
    }


def _literal(text: str) -> str:
    """Grafana would read `$NAME` as a variable of its environment."""
    return text.replace("$", "$$")
