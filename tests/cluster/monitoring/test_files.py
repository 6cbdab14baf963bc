import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from configs.errors import UserError
from tests.cluster.monitoring.live import dashboards_command, program

CONFIG = "prometheus/prometheus.yml"
KEY = "k3y-of-the-fleet"


def written(root, *flags):
    """What was done to each file that changed."""
    changes = json.loads(dashboards_command("--out", root, "--json", *flags).stdout)["files"]
    actions = {str(Path(change["where"]).relative_to(root)): change["action"] for change in changes}
    return {name: action for name, action in actions.items() if action != "unchanged"}


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_promtool_accepts_every_option_and_the_key_stays_in_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("the key").write_text(f"{KEY}\r\n")
    flags = "--url https://[::1]:8000/v1/ --url https://b:8000 --tls-name fleet --alertmanager c:9093/am"
    written(Path("out"), "--key-file", "the key", *flags.split())
    subprocess.run([program("promtool"), "check", "config", f"out/{CONFIG}"], check=True)
    config = yaml.safe_load(Path("out", CONFIG).read_text())
    (job,) = config["scrape_configs"]
    urls = [each["url"] for each in job["http_sd_configs"]]
    assert urls == ["https://[::1]:8000/metrics/targets", "https://b:8000/metrics/targets"]
    assert job["authorization"]["credentials_file"] == str(tmp_path / "the key")
    assert config["alerting"]["alertmanagers"][0]["static_configs"] == [{"targets": ["c:9093"]}]
    assert not any(KEY.encode() in content for content in snapshot(Path("out")).values())


def test_grafanas_files_lead_to_prometheus_and_the_dashboards(tmp_path):
    root = tmp_path / "a $HOME: b"
    written(root, "--prometheus", "metrics:9090", "--interval-s", 10)
    (source,) = yaml.safe_load((root / "grafana/datasources/specfleet.yaml").read_text())["datasources"]
    assert (source["url"], source["jsonData"]["timeInterval"]) == ("http://metrics:9090", "10s")
    (provider,) = yaml.safe_load((root / "grafana/dashboards/specfleet.yaml").read_text())["providers"]
    assert provider["options"]["path"] == f"{tmp_path}/a $$HOME: b/grafana/json"
    pages = [json.loads(path.read_text()) for path in (root / "grafana/json").iterdir()]
    assert len({page["uid"] for page in pages}) == 3
    for page in pages:
        places = [panel["gridPos"] for panel in page["panels"]]
        cells = [(p["x"] + x, p["y"] + y) for p in places for x in range(p["w"]) for y in range(p["h"])]
        assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]


def test_our_own_files_are_updated_and_a_persons_are_kept(tmp_path):
    assert set(written(tmp_path).values()) == {"created"}
    assert written(tmp_path) == {}
    assert written(tmp_path, "--url", "head:8000") == {CONFIG: "updated"}
    for n in (1, 2):
        (tmp_path / CONFIG).write_text(f"# Mine, {n}")
        before = snapshot(tmp_path)
        with pytest.raises(UserError, match=r"prometheus\.yml was edited"):
            written(tmp_path, "--folder", "Elsewhere")
        assert snapshot(tmp_path) == before
        assert written(tmp_path, "--force") == {CONFIG: "replaced"}
    assert [(tmp_path / f"{CONFIG}.{n}.bak").read_text() for n in (1, 2)] == ["# Mine, 1", "# Mine, 2"]


def test_a_file_that_was_there_first_is_kept(tmp_path):
    (tmp_path / "prometheus").mkdir()
    (tmp_path / CONFIG).write_text("# Mine")
    with pytest.raises(UserError, match="is not specfleet's"):
        written(tmp_path)
    assert snapshot(tmp_path) == {tmp_path / CONFIG: b"# Mine"}


def test_a_key_in_the_environment_is_not_written_and_brings_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECFLEET_API_KEY", KEY)
    assert "--key-file" in dashboards_command("--out", tmp_path).stderr
    assert not any(KEY.encode() in content for content in snapshot(tmp_path).values())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "pass --out DIR"),
        ("--url head:8000", "without --out"),
        ("--out keys.yaml", "Not a directory"),
        ("--out o --url ftp://head", "--url: expected a URL"),
        ("--out o --url head:80000", "--url: expected a URL"),
        ("--out o --prometheus http://", "--prometheus: expected a URL"),
        (f"--out o --url http://me:{KEY}@head", "password"),
        (f"--out o --alertmanager http://head/?key={KEY}", "no `?`"),
        (f"--out o --key-file {KEY}", "a file that holds the key"),
        ("--out o --key-file keys.yaml", "one key and nothing else"),
        ("--out o --tls-name fleet", "https://"),
        ("--out o --grafana 127.0.0.1:1", "set GRAFANA_TOKEN"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    Path("keys.yaml").write_text(f"metrics: {KEY}\n")
    with pytest.raises(UserError) as caught:
        dashboards_command(*flags.split())
    assert cause in str(caught.value)
    assert KEY not in str(caught.value)
    assert not Path("o").exists()


def test_other_commands_do_not_wait_for_grafanas_client():
    script = "import sys, cluster.cli; print('grafana_api' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
