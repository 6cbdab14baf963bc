"""`specfleet serve` as a process: how it starts, refuses and stops."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

from cluster.bench.servers import free_port
from serve.replica.deployment import SYNC_PERIOD_S
from tests.endpoint import eventually

KEY = "sesame-1234"


@pytest.fixture
def fleet_file(tiny, tmp_path):
    def write(**changes):
        model = {
            "name": "tiny",
            "model": str(tiny / "target"),
            "speculation": {"drafter": str(tiny / "drafter")},
        }
        model |= {"engine": {"kv_cache_memory_bytes": "16M"}} | changes
        (tmp_path / "fleet.yaml").write_text(json.dumps({"models": [model]}))
        return str(tmp_path / "fleet.yaml")

    return write


def command(*words):
    return [sys.executable, "-m", "cluster", "serve", *map(str, words)]


def refusal(*words, **env):
    done = subprocess.run(command("--port", 0, *words), capture_output=True, text=True, env=os.environ | env)
    errors = [line for line in done.stderr.splitlines() if line.startswith("error")]
    assert (done.returncode, len(errors)) == (2, 1), done.stderr
    assert "Traceback" not in done.stderr
    return errors[0]


@contextlib.contextmanager
def started(*words, **env):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(command(*words), env=os.environ | env, start_new_session=True, **output) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()


def assert_leaves_nothing(process, port, stop):
    family = process.children(recursive=True)
    stop()
    assert process.wait(60) == 0
    assert [member for member in family if member.is_running()] == []
    assert "Traceback" not in process.stdout.read()
    socket.create_server(("127.0.0.1", port)).close()


def attempts_to_leave_this_host():
    """Counted by the kernel, where loopback is the only network. Elsewhere, None."""
    if [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] != ["lo"]:
        return None
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    words = Path("/proc/net/snmp6").read_text().split()
    return int(values[names.index("OutNoRoutes")]) + int(words[words.index("Ip6OutNoRoutes") + 1])


@pytest.mark.engine
def test_a_fleet_keeps_to_itself_survives_its_replica_and_stops_cleanly(fleet_file, tmp_path):
    port, attempts, home = free_port(), attempts_to_leave_this_host(), tmp_path / "home"
    home.mkdir()
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"x-api-key": KEY}, timeout=60)
    with started(
        fleet_file(), "--port", port, SPECFLEET_API_KEY=KEY, HOME=str(home), HF_HUB_OFFLINE="0"
    ) as process:
        assert any(line.startswith(f"Ready at http://127.0.0.1:{port}/v1") for line in process.stdout)
        assert http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 200
        assert (
            http.post("/v1/completions", json={"prompt": "Hi"}, headers={"x-api-key": "no"}).status_code
            == 401
        )
        assert "already in use" in refusal("--port", port)

        family = process.children(recursive=True)
        listening = {
            c.laddr.ip for member in family for c in member.net_connections() if c.status == "LISTEN"
        }
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        assert attempts_to_leave_this_host() == attempts
        assert not list(home.glob("*ray*"))
        (raylet,) = (member for member in family if member.name() == "raylet")
        token = Path(raylet.environ()["RAY_AUTH_TOKEN_PATH"])
        assert [path.stat().st_mode & 0o077 for path in (token, token.parent)] == [0, 0]
        assert any(word.startswith(f"--log_dir={token.parent}/") for word in raylet.cmdline())

        def replicas():
            return http.get("/speculation").json()["models"][0]["replicas"]

        http.put("/speculation", json={"k": 2})
        long = {"prompt": "Hi", "max_tokens": 40, "ignore_eos": True}
        assert http.post("/v1/completions", json=long).status_code == 200
        time.sleep(2 * SYNC_PERIOD_S)  # In which the replica shares what it has learned.
        (first,) = replicas()
        engine = next(member for member in family if "EngineCore" in member.name())
        engine.parent().kill()
        eventually(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)
        eventually(lambda: http.get("/health").status_code == 503)
        assert http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
        (second,) = eventually(replicas, 300)
        assert second["replica"] != first["replica"]
        assert second["speculation"]["mode"] == 2
        assert not any(second["speculation"]["drafted_tokens"])
        assert second["speculation"]["acceptance"] == pytest.approx(first["speculation"]["acceptance"])
        assert first["speculation"]["acceptance"]
        assert http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 200

        assert_leaves_nothing(process, port, process.terminate)
        assert not token.exists()


@pytest.mark.engine
@pytest.mark.parametrize("once_running", ["gcs_server", pytest.param("EngineCore", marks=pytest.mark.long)])
def test_ctrl_c_while_starting_leaves_nothing(fleet_file, once_running):
    port = free_port()

    def reached(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return any(once_running in child.name() for child in process.children(recursive=True))

    with started(fleet_file(), "--port", port) as process:
        eventually(lambda: reached(process), 200)
        assert_leaves_nothing(process, port, lambda: os.killpg(process.pid, signal.SIGINT))


@pytest.mark.engine
@pytest.mark.long
@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        ({"scheduling_policy": "fair"}, "invalid choice"),  # Found by the replica.
        (
            {"kv_cache_memory_bytes": 1000},
            "memory for the cache blocks",
        ),  # Found by the engine's own process.
    ],
)
def test_an_engine_that_cannot_start_says_why(fleet_file, engine, cause):
    assert cause in refusal(fleet_file(engine=engine))


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        port = other.getsockname()[1]
        assert f"port {port} is already in use" in refusal("--port", port)


def test_too_little_memory_is_stated(fleet_file):
    assert "not enough memory" in refusal(fleet_file(engine={"kv_cache_memory_bytes": "90000G"}))


def test_a_missing_model_is_named(fleet_file):
    assert "nobody/nothing is not on disk" in refusal(fleet_file(model="nobody/nothing"), HF_HUB_OFFLINE="1")


def test_another_vllm_is_refused(fleet_file, tmp_path):
    (tmp_path / "vllm-0.35.0.dist-info").mkdir()
    (tmp_path / "vllm-0.35.0.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0.35.0\n")
    assert "vllm 0.35.0 is installed, but specfleet works only with vLLM 0.32.0" in refusal(
        fleet_file(), PYTHONPATH=str(tmp_path)
    )


def test_an_open_address_needs_a_key_or_an_explicit_choice():
    assert "--allow-anonymous" in refusal("--host", "0.0.0.0", SPECFLEET_API_KEY="")
