"""A real Prometheus, started from the files of `specfleet dashboards`, and what it must show of a fleet."""

import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

from cluster.bench.servers import free_port
from cluster.cli import app
from tests.endpoint import eventually

INTERVAL_S = 3  # Also the timeout of a scrape, which a busy fleet needs.
_SERIES_NAME = re.compile(r"\b(?:specfleet_|vllm:)\w+")
_REGEX_MARK = re.compile(r"[$^*{}\[\]+?.()|]")


def program(name):
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {name}: install Debian's prometheus")
    return path


def dashboards_command(*words):
    result = CliRunner().invoke(app, ["dashboards", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def filled_in(query, models, window_s):
    """The query as Grafana sends it, with these models chosen."""
    names = [_REGEX_MARK.sub(r"\\\\\g<0>", name) for name in models]
    chosen = names[0] if len(names) == 1 else f"({'|'.join(names)})"
    return query.replace("$model", chosen).replace("$__rate_interval", f"{window_s}s")


@dataclass(frozen=True)
class Prometheus:
    http: httpx.Client
    files: Path
    window_s: int
    """Grafana's `$__rate_interval` at its shortest: four scrapes."""

    def get(self, path, **parameters):
        answer = self.http.get(f"/api/v1/{path}", params=parameters).json()
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def query(self, expression):
        return self.get("query", query=expression)["result"]

    def targets(self):
        return self.get("targets")["activeTargets"]

    def rules(self):
        return [rule for group in self.get("rules")["groups"] for rule in group["rules"]]

    def alerts(self):
        """The names of those that are pending or firing."""
        return {rule["name"] for rule in self.rules() if rule["alerts"]}


@contextlib.contextmanager
def watching(url, key=None, flags=(), interval_s=INTERVAL_S):
    """Yields once Prometheus answers; it finds the nodes some seconds later. `flags` go to the command."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        if key:
            (root / "key").write_text(f"{key}\n")
            flags = (*flags, "--key-file", root / "key")
        dashboards_command("--out", root / "files", "--url", url, "--interval-s", interval_s, *flags)
        with running_on(root / "files", interval_s) as prometheus:
            yield prometheus


@contextlib.contextmanager
def running_on(files, interval_s):
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as data:
        command = [
            program("prometheus"),
            f"--config.file={files}/prometheus/prometheus.yml",
            f"--storage.tsdb.path={data}",
            f"--web.listen-address={address}",
            "--log.level=warn",
        ]
        with (
            subprocess.Popen(command, stdin=subprocess.DEVNULL) as process,
            httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as http,
        ):
            try:
                eventually(lambda: _is_ready(process, http), 60)
                yield Prometheus(http, files, 4 * interval_s)
            finally:
                process.kill()


def _is_ready(process, http):
    assert process.poll() is None, "Prometheus ended; the cause is on standard error"
    try:
        return http.get("/-/ready").is_success
    except httpx.TransportError:
        return False


def assert_panels_and_rules(prometheus, traffic, without=(), seconds=120):
    """Every node is read, every panel has numbers, and every rule works on series that exist.

    `traffic()` is called about once a second, and must finish a request of several tokens. No rate reaches
    back before this call, so a call at K=0 sees only K=0. `without` holds the beginnings of the names of
    series that this fleet lacks, such as `specfleet_pool_`.
    """
    began = time.monotonic()
    while True:
        traffic()
        time.sleep(1)
        if (waited := time.monotonic() - began) < prometheus.window_s:
            continue
        faults = [*_target_faults(prometheus)] or [
            *_panel_faults(prometheus, tuple(without)),
            *_rule_faults(prometheus, tuple(without)),
        ]
        if not faults:
            return
        assert waited < seconds, "\n".join(faults)


def _target_faults(prometheus):
    if not (targets := prometheus.targets()):
        yield "no node was discovered"
    for target in targets:
        if target["health"] != "up" or not target["labels"].get("node"):
            yield f"{target['scrapeUrl']} {target['labels']} is {target['health']}: {target['lastError']}"


def _panel_faults(prometheus, without):
    files = sorted(prometheus.files.glob("grafana/json/*.json"))
    assert files
    for dashboard in (json.loads(file.read_text()) for file in files):
        if not (models := _default_models(prometheus, dashboard)):
            yield f"{dashboard['title']}: no model to choose"
            continue
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                where = f"{dashboard['title']} / {panel['title']} / {target['legendFormat']}"
                drawn = _drawn(prometheus, target, models)
                excused = any(name.startswith(without) for name in _SERIES_NAME.findall(target["expr"]))
                if not drawn and not excused:
                    yield f"{where}: no data"
                # A fleet without keys has no names for them.
                for label in set(re.findall(r"{{(\w+)}}", target["legendFormat"])) - {"key"}:
                    if drawn and not any(label in labels for labels in drawn):
                        yield f"{where}: no series has the label {label}"


def _default_models(prometheus, dashboard):
    (variable,) = (each for each in dashboard["templating"]["list"] if each["type"] == "query")
    assert (variable["name"], variable["current"]["value"]) == ("model", "$__all")
    series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    return prometheus.get(f"label/{label}/values", **{"match[]": series})


def _drawn(prometheus, target, models):
    """The labels of the series that have a number now. NaN draws nothing."""
    query = filled_in(target["expr"], models, prometheus.window_s)
    if target["instant"]:
        points = [(series["metric"], series["value"]) for series in prometheus.query(query)]
    else:
        now = time.time()
        result = prometheus.get("query_range", query=query, start=now, end=now, step=1)["result"]
        points = [(series["metric"], series["values"][-1]) for series in result]
    return [labels for labels, (_, value) in points if math.isfinite(float(value))]


def _rule_faults(prometheus, without):
    """Prometheus calls a rule healthy even if it names a series that nothing exports."""
    rules, exported = prometheus.rules(), set(prometheus.get("label/__name__/values"))
    assert rules
    for rule in rules:
        if rule["health"] != "ok":
            yield f"{rule['name']} is {rule['health']}: {rule.get('lastError')}"
        for name in set(_SERIES_NAME.findall(rule["query"])) - exported:
            if not name.startswith(without):
                yield f"{rule['name']} reads {name}, which the fleet does not export"
    if "SpecfleetUnreachable" in prometheus.alerts():
        yield "SpecfleetUnreachable holds for a fleet that answers"
