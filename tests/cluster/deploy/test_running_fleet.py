"""`deploy` on a fleet that `serve` started with no policy: real Ray, a real target and a real pool."""

import contextlib
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from serve.pool.process import PROCESS_NAME
from tests.endpoint import ONE_THREAD, eventually, serving

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(2400)]

START_S = 600
POLICY = {"min_replicas": 1, "max_replicas": 2, "first_token_ms": 100, "per_token_ms": 5000}
POLICY |= {"scale_up_delay_s": 5, "replica_start_s": 30}


@pytest.fixture(scope="module")
def model(tiny):
    def described(k=3, policy=None, pool_policy=None, **engine):
        small = {"kv_cache_memory_bytes": "16M", "block_size": 32}
        pool = {"engine": small, "env": {"DB": "sesame-pool"}, "autoscale": pool_policy}
        drafting = {"drafter": str(tiny / "drafter"), "placement": "separate", "pool": pool}
        return {
            "name": "chat",
            "model": str(tiny / "target"),
            "accelerator": "cpu",
            "engine": small | {"max_num_seqs": 2, "hf_token": "sesame-option"} | engine,
            "env": ONE_THREAD | {"DB": "sesame-target"},
            "speculation": drafting | {"k": k, "max_k": 4},
            "autoscale": policy,
        }

    return described


@pytest.fixture(scope="module")
def fleet(model):
    with serving(model()) as endpoint:
        yield endpoint


@pytest.fixture
def deploy(fleet, tmp_path):
    def deploy(model, *flags, exits=0):
        (tmp_path / "fleet.yaml").write_text(json.dumps({"models": [model]}))
        done = run("cluster", "deploy", tmp_path / "fleet.yaml", "--port", port(fleet), "--json", *flags)
        assert done.returncode == exits, done.stderr
        assert "sesame" not in done.stdout + done.stderr
        return done.stderr if exits else json.loads(done.stdout)

    return deploy


def run(module, *words):
    command = [sys.executable, "-m", module, *words]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def port(fleet):
    return fleet.server.url.rpartition(":")[2]


def report(fleet):
    (only,) = fleet.http.get("/speculation").json()["models"]
    return only


def named(fleet, name):
    found = []
    for process in fleet.server.processes():
        with contextlib.suppress(psutil.Error):
            found += [process] if name in " ".join(process.cmdline()) else []
    return found


def shown_by_ray(fleet):
    done = run("tests.cluster.deploy.inspection", port(fleet))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def overloaded(fleet):
    stop = threading.Event()

    def client():
        while not stop.is_set():
            fleet.ask("/v1/completions", prompt="Once", max_tokens=100, ignore_eos=True)

    with ThreadPoolExecutor(12) as threads:
        clients = [threads.submit(client) for _ in range(12)]
        try:
            yield
        finally:
            stop.set()
        for each in clients:
            each.result()


def test_each_engine_starts_with_its_own_env_and_ray_shows_none_of_it(fleet):
    (engine,), (pool,) = named(fleet, "EngineCore"), named(fleet, PROCESS_NAME)
    assert (engine.environ()["DB"], pool.environ()["DB"]) == ("sesame-target", "sesame-pool")
    for place, text in shown_by_ray(fleet).items():
        assert "model-chat" in text, place
        assert "sesame" not in text, place


def test_a_policy_that_is_added_changed_and_removed_is_followed_by_the_replicas_that_run(
    fleet, deploy, model
):
    first = fleet.replica()["replica"]
    one = POLICY | {"max_replicas": 1}
    assert set(deploy(model(policy=one, pool_policy=one))["actions"].values()) == {"adjust"}
    with overloaded(fleet):
        eventually(lambda: (report(fleet)["scaling"] or {}).get("capacity_per_s"), START_S)
        deploy(model(policy=POLICY, pool_policy=one))
        eventually(lambda: len(report(fleet)["replicas"]) == 2, START_S)
        assert first in [each["replica"] for each in report(fleet)["replicas"]]
        deploy(model())
        assert (len(report(fleet)["replicas"]), report(fleet)["scaling"]) == (1, None)


def test_a_pool_that_gets_a_policy_sleeps_when_idle_and_is_back_when_the_policy_goes(fleet, deploy, model):
    deploy(model(pool_policy={"min_replicas": 0, "max_replicas": 1, "scale_down_delay_s": 10}))
    eventually(lambda: not named(fleet, PROCESS_NAME), START_S)
    deploy(model())
    assert len(fleet.pool()) == 1


def test_a_pin_outlasts_a_deploy_until_the_file_has_a_new_k(fleet, deploy, model):
    fleet.set_k(1)
    assert deploy(model())["pinned"] == {"chat": 1}
    failure = deploy(model(k=2, load_format="sesame-target"), exits=2)
    assert "<hidden>" in failure
    assert "rolled back" in failure
    assert (report(fleet)["k"], fleet.speculation()["mode"]) == (1, 1)
    assert deploy(model(k=2, seed=1))["actions"]["model-chat"] == "replace"
    assert (report(fleet)["k"], fleet.speculation()["mode"]) == (2, 2)


def test_a_killed_engine_makes_no_other_process_load_torch_and_deploy_waits_for_the_next(
    fleet, deploy, model
):
    unchanged = model(k=2, seed=1)
    deploy(unchanged)
    (engine,) = named(fleet, "EngineCore")
    engine.kill()
    eventually(lambda: not fleet.replica() and not named(fleet, "EngineCore"), 60)
    assert set(deploy(unchanged)["actions"].values()) == {"keep"}
    assert fleet.replica()
    others = [*named(fleet, "ServeController"), *named(fleet, "Gateway")]
    assert len(others) == 2
    assert not [each.path for process in others for each in process.memory_maps() if "libtorch" in each.path]


def test_a_script_removes_a_model_only_with_yes(fleet, deploy, model):
    renamed = model() | {"name": "other"}
    assert not deploy(renamed, "--dry-run")["applied"]
    refusal = deploy(renamed, exits=2)
    assert "model-chat is not in the file" in refusal
    assert "--yes" in refusal
    assert report(fleet)["name"] == "chat"
    assert deploy(renamed, "--yes")["actions"]["model-chat"] == "remove"
    assert report(fleet)["name"] == "other"
