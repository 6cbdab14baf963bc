"""Two replicas and a pool on real Ray: guarded, watched, flooded, killed and updated."""

import asyncio
import contextlib
import itertools
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from cluster.bench.traffic import session
from serve.gateway.request_fields import MODEL_ROUTES
from serve.pool.process import PROCESS_NAME
from tests.cluster.monitoring.live import assert_panels_and_rules, watching
from tests.endpoint import eventually, serving
from tests.parity import k_held
from tests.serve.failover.collector import collector
from tests.serve.failover.traffic import CANARY, COMPLETIONS, TOLD, amid, essence, long_streams, steady

pytestmark = [pytest.mark.engine, pytest.mark.timeout(1800)]

START_S = 600
KEYS = {"ops": "generate, metrics, steer", "app": "generate", "scraper": "metrics", "tuner": "steer"}
TOKEN = "hf_canarytoken"
BATCH, QUEUE = 4, 4
SHORT = {"prompt": CANARY, "max_tokens": 12, "ignore_eos": True, "temperature": 0}


def key_of(name):
    return {"x-api-key": f"canarykey-{name}"}


def write_keys(path, keys):
    entries = [{"name": name, "key": key_of(name)["x-api-key"], "may": may} for name, may in keys.items()]
    path.write_text(json.dumps({"keys": entries}))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chaos")


@pytest.fixture(scope="module")
def traces():
    with collector() as running:
        yield running


@pytest.fixture(scope="module")
def model(chatty, traces):
    tracing = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "1000"}
    engine = {"max_num_seqs": BATCH, "num_gpu_blocks_override": 40, "otlp_traces_endpoint": traces.url}
    brittle = {"PYTHONPATH": str(Path(__file__).with_name("brittle"))}
    pool = {"engine": {"kv_cache_memory_bytes": "16M", "block_size": 32}}
    return chatty | {
        "engine": chatty["engine"] | engine,
        "env": chatty["env"] | {"HF_TOKEN": TOKEN} | brittle | tracing,
        "speculation": chatty["speculation"] | {"placement": "separate", "pool": pool, "memory": True},
        "autoscale": {"version": 1, "min_replicas": 2, "max_replicas": 2},
        "max_queue": QUEUE,
        "frozen_after_s": 15,
    }


@pytest.fixture(scope="module")
def running(model, folder):
    with serving(model, flags=("--keys", str(write_keys(folder / "keys.yaml", KEYS)))) as endpoint:
        endpoint.http.headers.update(key_of("ops"))
        yield endpoint


@pytest.fixture
def fleet(running):
    eventually(lambda: is_whole(running), START_S)
    return running


def replicas(fleet):
    return {each["replica"]: each for each in fleet.http.get("/speculation").json()["models"][0]["replicas"]}


def is_whole(fleet):
    states = [each["speculation"] for each in replicas(fleet).values()]
    return len(states) == 2 and all(not state or state["link"]["connected"] for state in states)


def processes(fleet, name):
    found = []
    for process in fleet.server.processes():
        with contextlib.suppress(psutil.Error):
            found += [process] if name in " ".join(process.cmdline()) else []
    return found


def failovers(fleet):
    counts = [sample for sample in fleet.samples() if sample.name == "specfleet_failovers_total"]
    return {sample.labels["outcome"]: sample.value for sample in counts}


def usage(fleet):
    rows = fleet.http.get("/usage").json()["usage"]
    return np.sum(
        [[0, 0, 0], *([row[f] for f in ("requests", "prompt_tokens", "generated_tokens")] for row in rows)],
        axis=0,
    )


def deploy(fleet, folder, model):
    (folder / "fleet.yaml").write_text(json.dumps({"models": [model]}))
    port = fleet.server.url.rpartition(":")[2]
    command = [sys.executable, "-m", "cluster", "deploy", folder / "fleet.yaml", "--port", port, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_no_route_but_health_ignores_the_keys_and_each_key_has_only_its_rights(fleet):
    routes = [("POST", path) for path in (*MODEL_ROUTES, "/sleep")] + [("PUT", "/speculation")]
    routes += [("GET", path) for path in ("/v1/models", "/speculation", "/metrics", "/metrics/targets")]

    def opened(headers):
        with httpx.Client(base_url=fleet.server.url, headers=headers, trust_env=False) as http:
            assert http.get("/health").status_code == 200
            return {each for each in routes if http.request(*each, json={}).status_code not in (401, 403)}

    assert opened({}) == opened(key_of("nobody")) == set()
    assert opened(key_of("tuner")) == {("GET", "/speculation"), ("PUT", "/speculation")}
    assert opened(key_of("scraper")) == {
        ("GET", path) for path in ("/speculation", "/metrics", "/metrics/targets")
    }
    assert opened(key_of("app")) == {
        (method, path) for method, path in routes if not path.startswith(("/speculation", "/metrics"))
    }
    assert fleet.post("/sleep").status_code == 404


def test_a_key_is_rotated_without_a_restart_and_counted_by_name(fleet, folder):
    def status(name):
        return fleet.http.post(COMPLETIONS, json=SHORT, headers=key_of(name)).status_code

    write_keys(folder / "keys.yaml", {"new" if name == "app" else name: may for name, may in KEYS.items()})
    eventually(lambda: status("new") == 200, 60)
    assert status("app") == 401
    counted = [
        each for each in fleet.samples() if each.labels.get("key") == "new" and "status" in each.labels
    ]
    assert [(sample.labels["status"], sample.value) for sample in counted] == [("200", 1)]


def test_every_panel_and_rule_has_data_also_at_k_0(fleet):
    with watching(fleet.server.url, key_of("scraper")["x-api-key"]) as prometheus:
        for k, unknown in ((3, ["specfleet_estimated_gain"]), (0, [])):  # The gain needs steps at K=0.
            with k_held(fleet, k):
                assert_panels_and_rules(
                    prometheus, lambda: fleet.ask(COMPLETIONS, **SHORT), [*unknown, "specfleet_learning_"]
                )
    fleet.set_k(3)


def test_a_flood_is_answered_or_told_when_to_return_and_costs_no_replica(fleet):
    async def flood():
        async with session() as http:

            async def answer(method, path, **arguments):
                url = fleet.server.url + path
                async with http.request(method, url, headers=key_of("ops"), **arguments) as response:
                    await response.read()
                    return response.status, "retry-after" in response.headers

            body = SHORT | {"max_tokens": 60}
            asking = asyncio.gather(*(answer("POST", COMPLETIONS, json=body) for _ in range(800)))
            while not (await asyncio.wait([asking], timeout=0.2))[0]:
                assert await answer("GET", "/health") == (200, False)
            return asking.result()

    before, answers = replicas(fleet).keys(), asyncio.run(flood())
    assert set(answers) == {(200, False), (429, True)}
    assert answers.count((200, False)) >= 2 * (BATCH + QUEUE)
    assert replicas(fleet).keys() == before


def test_no_request_fails_while_things_are_killed_and_an_update_rolls(fleet, folder, model, traces):
    streams, used, told = long_streams(4), usage(fleet), len(TOLD)
    with amid(fleet, streams) as undisturbed:
        first = replicas(fleet).keys()
    with steady(fleet, at_least=300):
        for victim in (PROCESS_NAME, "ServeReplica:model-chat", "ServeController"):
            process = processes(fleet, victim)[0]
            with amid(fleet, streams) as answers:
                process.kill()
            assert answers == undisturbed, victim
        assert failovers(fleet)["resumed"] > 0
        eventually(lambda: is_whole(fleet), START_S)
        second, moved = replicas(fleet).keys(), failovers(fleet)
        assert len(first & second) == 1
        remembered = min(each["speculation"]["remembered_tokens"] for each in replicas(fleet).values())
        deploy(fleet, folder, model | {"engine": model["engine"] | {"seed": 1}})
        assert all(
            each["speculation"]["remembered_tokens"] >= remembered > 2000 for each in replicas(fleet).values()
        )
        assert not second & replicas(fleet).keys()
    assert failovers(fleet) == moved, "the update should have let every request finish where it was"
    assert moved["failed"] == 0
    assert (usage(fleet) - used).tolist() == [len(TOLD[told:]), *np.sum(TOLD[told:], axis=0)]
    moved_request = [
        ("POST /v1/completions", ""),
        *[("replica", "POST /v1/completions")] * 2,
        ("llm_request", "replica"),
    ]
    assert sorted(moved_request) in traces.shapes()
    assert CANARY not in str(traces.spans)


@pytest.mark.long
def test_a_frozen_engine_is_replaced_and_its_streams_go_on(fleet):
    streams, before = long_streams(4), replicas(fleet).keys()
    with amid(fleet, streams) as undisturbed:
        engine = processes(fleet, "EngineCore")[0]
    with amid(fleet, streams) as answers:
        engine.send_signal(signal.SIGSTOP)
    assert answers == undisturbed
    eventually(lambda: is_whole(fleet), START_S)
    assert len(before & replicas(fleet).keys()) == 1


def crash_two_engines(fleet, user):
    deadly = {"prompt": [13, 13, 13], "user": user}
    answer = fleet.post(COMPLETIONS, **deadly)
    assert (answer.status_code, answer.headers["x-should-retry"]) == (500, "false")
    assert "2 engines died" in answer.json()["error"]["message"]
    eventually(lambda: is_whole(fleet), START_S)
    assert "refused for 30 minutes" in fleet.post(COMPLETIONS, **deadly).json()["error"]["message"]


@pytest.mark.long
def test_a_request_that_crashes_engines_never_takes_the_last_replica(fleet):
    with steady(fleet, 1):
        crash_two_engines(fleet, "first")


@pytest.mark.long
def test_repeated_crashes_cost_the_drafter(fleet):
    def disabled():
        return [each for each in replicas(fleet).values() if each["drafter_disabled"]]

    numbers = itertools.count()
    with watching(fleet.server.url, key_of("scraper")["x-api-key"]) as prometheus, steady(fleet, 1):
        while fleet.metric("specfleet_engine_crashes") < 3:
            crash_two_engines(fleet, str(next(numbers)))
        assert disabled()[0]["speculation"] is None
        eventually(lambda: prometheus.alerts() >= {"SpecfleetDrafterDisabled", "SpecfleetEngineCrashing"}, 90)


def test_sigterm_lets_streams_finish_and_no_log_holds_a_secret_or_a_prompt(fleet):
    """The last test, since it ends the fleet."""
    fleet.http.post(COMPLETIONS, json=SHORT, headers={"x-request-id": "from-the-client"})
    fleet.post(COMPLETIONS, prompt=CANARY, temperature="hot")
    shown = [fleet.http.get(path).text for path in ("/metrics", "/speculation", "/v1/models")]
    (stream,) = long_streams(1)
    expected = essence(fleet, stream)
    with amid(fleet, [stream]) as answers:
        fleet.server.process.terminate()
    assert answers == [expected]
    assert fleet.server.process.wait(120) == 0
    shown.append(fleet.server.log.read_text())
    logs = Path(re.search(r"Logs are in (\S+)\. ", shown[-1])[1])
    (access_log,) = logs.glob("serve/requests-*.jsonl")
    visits = {visit["id"]: visit for visit in map(json.loads, access_log.read_text().splitlines())}
    assert (visits["from-the-client"]["key"], visits["from-the-client"]["status"]) == ("ops", 200)
    shown += [f"{path}: {path.read_text(errors='replace')}" for path in logs.rglob("*") if path.is_file()]
    assert [
        (page[:200], found[0]) for page in shown if (found := re.search(".{0,99}canary.{0,40}", page))
    ] == []
