"""Prometheus's configuration: find every node of a fleet, read it, and evaluate the alerts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult

from cluster.common.urls import base_url
from configs.errors import UserError

JOB = "specfleet"
RULES_FILE = "specfleet.rules.yml"

_MAX_KEY_BYTES = 4096


@dataclass(frozen=True)
class Scraping:
    nodes: Sequence[SplitResult]
    """Where Prometheus discovers the fleet's nodes. Any one of them lists them all."""
    interval_s: int
    key_file: Path | None = None
    ca_file: Path | None = None
    tls_name: str | None = None
    alertmanagers: Sequence[SplitResult] = ()


def rules() -> str:
    return (files(__package__) / "rules.yaml").read_text()


def configuration(scraping: Scraping) -> dict[str, Any]:
    interval = f"{scraping.interval_s}s"
    discovery = [
        {
            "url": f"{base_url(node.geturl())}/metrics/targets",
            "refresh_interval": interval,
            **_access(scraping),
        }
        for node in scraping.nodes
    ]
    job = {
        "job_name": JOB,
        "scrape_interval": interval,
        "scrape_timeout": interval,
        **_access(scraping),
        "http_sd_configs": discovery,
    }
    if scraping.key_file and all(node.scheme == "https" for node in scraping.nodes):
        # Behind a proxy that ends TLS, the nodes list themselves as HTTP. Never send the key that way.
        job["relabel_configs"] = [{"target_label": "__scheme__", "replacement": "https"}]
    alertmanagers = [
        {"scheme": url.scheme, "path_prefix": url.path or "/", "static_configs": [{"targets": [url.netloc]}]}
        for url in scraping.alertmanagers
    ]
    return {
        "global": {"evaluation_interval": interval},
        "rule_files": [RULES_FILE],
        "scrape_configs": [job],
        **({"alerting": {"alertmanagers": alertmanagers}} if alertmanagers else {}),
    }


def _access(scraping: Scraping) -> dict[str, Any]:
    access: dict[str, Any] = {"follow_redirects": False}
    if scraping.key_file:
        # Prometheus 2.42 defaults to Bearer for scrapes, but not for discovery.
        access["authorization"] = {"type": "Bearer", "credentials_file": _key_path(scraping.key_file)}
    tls = {"ca_file": scraping.ca_file and str(scraping.ca_file.absolute()), "server_name": scraping.tls_name}
    if any(tls.values()):
        if any(node.scheme != "https" for node in scraping.nodes):
            raise UserError(
                "--ca-file and --tls-name are for a fleet with TLS: begin each --url with https://"
            )
        access["tls_config"] = {name: value for name, value in tls.items() if value}
    return access


def _key_path(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_KEY_BYTES)
    except PermissionError:
        return str(path.absolute())  # Only Prometheus has to read it.
    except OSError as error:
        # Not quoted: it may be the key itself.
        raise UserError(f"--key-file: {error.strerror}; give the path of a file that holds the key") from None
    if not re.fullmatch(rb"[!-~]+", content.strip()):
        raise UserError(f"--key-file: {path} must hold one key and nothing else, as plain ASCII")
    return str(path.absolute())
