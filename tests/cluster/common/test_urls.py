"""Keys and prompts go only to the server that was named, and by plain HTTP only here or if asked."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from cluster.cli import app
from cluster.common.urls import base_url, https_note
from configs.errors import UserError
from tests.cluster.monitoring.stand_ins import Grafana, listening

KEY = "key-sesame-0123456789"
BENCH = ["bench", "--requests=2", "--repeats=1"]


@pytest.fixture(autouse=True)
def exported(monkeypatch):
    monkeypatch.setenv("SPECFLEET_API_KEY", KEY)
    monkeypatch.setenv("GRAFANA_TOKEN", Grafana.TOKEN)


def specfleet(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("head:8000", "https://head:8000"),
        (" 10.0.0.1:8000/v1/", "https://10.0.0.1:8000"),
        ("localhost.example.com", "https://localhost.example.com"),
        ("http://head:8000/v1", "http://head:8000"),
        ("LocalHost:8000", "http://LocalHost:8000"),
        ("127.0.0.2:8000", "http://127.0.0.2:8000"),
        ("[::1]:8000", "http://[::1]:8000"),
    ],
)
def test_an_address_means_https_unless_it_is_this_host_or_says_otherwise(text, url):
    assert base_url(text) == url
    assert ("write http://" in https_note(text)) == url.startswith("https")


@pytest.mark.parametrize(
    "words",
    [["status", "--url"], ["k", "3", "--url"], BENCH, [*BENCH, "--model=m"], ["dashboards", "--grafana"]],
)
@pytest.mark.parametrize("status", [302, 307])
def test_no_command_follows_a_redirect(words, status):
    followed = []
    with (
        listening(lambda *request: followed.append(request) or (200, {})) as elsewhere,
        listening(lambda *_: (status, "", ("location", f"http://{elsewhere}/?session=1"))) as named,
        pytest.raises(UserError, match=f"redirects to '?http://{elsewhere}/'?;"),
    ):
        specfleet(*words, named)
    assert followed == []


@pytest.mark.parametrize("words", [["status", "--url"], BENCH, [*BENCH, "--model=m"]])
def test_a_password_in_a_url_is_refused_and_not_shown(words):
    with listening(lambda *_: (200, {})) as address, pytest.raises(UserError, match="password") as caught:
        specfleet(*words, f"http://me:{KEY}@{address}")
    assert KEY not in str(caught.value)


def test_a_key_of_two_lines_is_refused_and_not_shown(monkeypatch):
    monkeypatch.setenv("SPECFLEET_API_KEY", f"{KEY}\nmore")
    with listening(lambda *_: (200, {})) as address, pytest.raises(UserError, match="one line") as caught:
        specfleet("status", "--url", address)
    assert KEY not in str(caught.value)


def test_the_token_of_a_grafana_on_this_host_passes_no_proxy(monkeypatch):
    proxied = []
    with listening(Grafana()) as address, listening(lambda *seen: proxied.append(seen) or (502, "")) as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        monkeypatch.setenv("no_proxy", "none.invalid")
        assert specfleet("dashboards", "--grafana", address).stdout.count("created") == 3
    assert proxied == []


def test_prometheus_sends_the_key_by_https_to_every_node_unless_http_was_asked_for(tmp_path):
    def job(url):
        said = specfleet("dashboards", "--out", tmp_path, "--key-file", tmp_path / "key", "--url", url).stderr
        return yaml.safe_load((tmp_path / "prometheus/prometheus.yml").read_text())["scrape_configs"][0], said

    (tmp_path / "key").write_text(KEY)
    secure, said = job("head:8000")
    (discovery,) = secure["http_sd_configs"]
    assert discovery["url"] == "https://head:8000/metrics/targets"
    assert secure["relabel_configs"] == [{"target_label": "__scheme__", "replacement": "https"}]
    assert (secure["follow_redirects"], discovery["follow_redirects"]) == (False, False)
    assert "write http://head:8000" in said
    assert "relabel_configs" not in job("http://head:8000")[0]


def test_a_benchmarks_results_quote_no_prompt_that_the_server_echoed(tmp_path):
    def answer(method, _path, _headers, body):
        if method == "GET":
            return 404, {}
        if "secret" in str(body):
            return 400, {"error": {"message": f"cannot take {body['messages']}"}}
        chunk = {"choices": [{"delta": {"content": "Hi"}}], "usage": {"completion_tokens": 1}}
        return 200, f"data: {json.dumps(chunk)}\n\n"

    (tmp_path / "mine.jsonl").write_text('"Hello"\n"my secret"')
    with listening(answer) as address:
        done = specfleet(*BENCH, address, "--model=m", "--workload", tmp_path / "mine.jsonl", "--json")
    assert json.loads(done.stdout)["measurements"][0]["figures"]["first_failure"] == "HTTP 400"
    assert ("secret" in done.stdout, "cannot take" in done.stderr) == (False, True)
