"""The preflight against a hub on loopback that is slow, silent or not a hub at all."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from configs.checks import preflight
from configs.models.checkpoints import Checkpoint
from tests.configs.checking import write
from tests.configs.published import QWEN, dflash

CONFIGS = {"target": QWEN, "drafter": dflash(QWEN)}


class Hub(BaseHTTPRequestHandler):
    """A repository's owner says how it answers."""

    def do_GET(self):
        _, owner, name, *_ = self.path.split("/")
        if owner == "paired":
            self.server.both_asked.wait(30)
        elif owner in ("slow", "silent"):
            self.server.closing.wait(0.3 if owner == "slow" else None)
        if not self.server.closing.is_set():
            self.send_response({"absent": 404, "broken": 503}.get(owner, 200))
            self.send_header("content-type", "text/html" if owner == "portal" else "text/plain")
            self.end_headers()
            self.wfile.write(json.dumps(CONFIGS[name]).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def fleet_at(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.closing, server.both_asked = threading.Event(), threading.Barrier(2)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        variables = {
            "HF_ENDPOINT": url,
            "HF_HUB_OFFLINE": "0",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("SPECFLEET_HUB_TIMEOUT", raising=False)
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "600")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield lambda owner: write(
            tmp_path, model=f"{owner}/target", speculation={"drafter": f"{owner}/drafter"}
        )
        server.closing.set()
        server.shutdown()


def test_the_hub_is_asked_for_every_config_at_once(fleet_at, monkeypatch):
    monkeypatch.setenv("SPECFLEET_HUB_TIMEOUT", "20")
    assert preflight.check_file(fleet_at("paired")) == preflight.Findings()


def test_check_ends_while_the_hub_is_still_silent(fleet_at):
    command = [sys.executable, "-m", "cluster", "check", fleet_at("silent"), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert ["did not answer in 0.8 s" in line for line in json.loads(done.stdout)["unchecked"]] == [
        True,
        True,
    ]


def test_serving_waits_for_a_slow_hub(fleet_at, monkeypatch):
    monkeypatch.setattr(preflight, "QUICK_HUB_TIMEOUT_S", 0.01)
    assert preflight.check_file(fleet_at("slow"), serving_on="MI355X") == preflight.Findings()


@pytest.mark.parametrize(("owner", "problems"), [("absent", 2), ("broken", 0), ("portal", 0)])
def test_only_a_hub_that_says_no_is_a_problem_until_the_fleet_is_served(
    fleet_at, monkeypatch, owner, problems
):
    monkeypatch.setenv("SPECFLEET_HUB_TIMEOUT", "20")
    findings = preflight.check_file(fleet_at(owner))
    assert (len(findings.problems), len(findings.unchecked)) == (problems, 2 - problems)
    assert len(preflight.check_file(fleet_at(owner), serving_on="cpu").problems) == 2


def test_a_downloaded_head_is_whole_without_a_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    snapshot = tmp_path / "models--a--b" / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):
        (snapshot / name).touch()
    assert [Checkpoint("a/b", "0" * 40, is_target).on_disk() for is_target in (True, False)] == [
        None,
        snapshot,
    ]
