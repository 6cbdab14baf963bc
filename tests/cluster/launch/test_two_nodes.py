"""A cluster's life, from `ray up` to `ray down`, with real SSH, Ray and vLLM on stand-ins for two hosts.

Each test takes the cluster as the one before left it.
"""

import contextlib
import json
import shlex
import subprocess

import pytest
import yaml

from tests.cluster.deploy import hub
from tests.cluster.launch.hosts import OPERATOR, machines, unavailable
from tests.endpoint import eventually

pytestmark = pytest.mark.engine

HEAD, WORKER, ABSENT = "192.0.2.10", "192.0.2.11", "192.0.2.12"
API_KEY, ENGINE_SECRET = "key-sesame-0123456789", "engine-sesame"
ENGINE = {"dtype": "float32", "kv_cache_memory_bytes": "16M"}

_LIGHTER = """
s/ray start /&--include-log-monitor=false /
s/--head /&--include-dashboard=false /
s/cluster launch /&--patience=15 /
"""
_WEIGHTS = "cache-*/hub/models--*/snapshots/*/*.safetensors"
_DASHBOARD = """
import json, ray
from ray.serve.context import _get_global_client
ray.init("auto")
state = ray._private.state.state._connect_and_get_accessor()
print(json.dumps(_get_global_client().get_serve_details(), default=str))
print(state.get_actor_table(None, None), state.get_job_table(), ray.nodes())
"""


def fleet(k, most=None, **engine):
    speculation = {"drafter": "org/drafter", "k": k, "placement": "separate", "pool": {"engine": ENGINE}}
    model = {"name": "chat", "model": "org/target", "accelerator": "cpu", "env": {"MY_TOKEN": ENGINE_SECRET}}
    model |= {"autoscale": {"min_replicas": 1, "max_replicas": most, "per_token_ms": 5000}} if most else {}
    return yaml.safe_dump({"models": [{**model, "engine": ENGINE | engine, "speculation": speculation}]})


class Cluster:
    def __init__(self, operator, head, worker):
        self.operator, self.head, self.worker = operator, head, worker
        self.hosts, self.printed = (head, worker), ""

    def up(self, *hosts, key=API_KEY):
        (self.operator.home / "hosts").write_text("\n".join(hosts))
        venv = '"$(dirname "$(dirname "$(type -P python)")")"'
        self.operator.run(
            f"specfleet cluster write hosts fleet.yaml --venv {venv} --send-hf-token --force && "
            f"sed -i {shlex.quote(_LIGHTER)} cluster.yaml",
            HF_TOKEN=hub.TOKEN,
            SPECFLEET_API_KEY=key,
        )
        authorized = self.note(self.operator.run("specfleet cluster authorize cluster.yaml", check=False))
        assert authorized.stdout.startswith(f"2 of {len(hosts)} "), authorized.stderr
        return self.note(self.operator.run("ray up -y cluster.yaml")).stdout

    def deploy(self, text):
        (self.head.home / "next.yaml").write_text(text)
        done = self.note(self.head.run("specfleet deploy next.yaml --json", check=False))
        (self.head.home / "next.yaml").unlink()
        return done

    def holders(self, *secrets):
        """The files in the hosts' homes and in Ray's folders that hold any of these."""
        finding = shlex.join(["grep", "-rlF", *(f"--regexp={secret}" for secret in secrets)])
        found = []
        for host in self.hosts:
            found += host.run(f"{finding} /tmp/ray /tmp/specfleet-*", check=False).stdout.split()
            # From outside, where the Python that the tests run on is not mounted in the home.
            found += subprocess.run([*shlex.split(finding), host.home], capture_output=True).stdout.split()
        return found

    def note(self, done):
        self.printed += done.stdout + done.stderr
        return done

    def get(self, host, path, body=None, key=API_KEY):
        words = ["curl", "-sm", "60", "-H", f"authorization: Bearer {key}", f"http://{host}:8000{path}"]
        words += ["-H", "content-type: application/json", "-d", json.dumps(body)] if body else []
        return json.loads(self.operator.run(shlex.join(words)).stdout)

    def complete(self, host):
        body = {
            "model": "chat",
            "prompt": "Two hosts",
            "max_tokens": 40,
            "temperature": 0,
            "ignore_eos": True,
        }
        answer = self.get(host, "/v1/completions", body)
        assert answer.get("usage", {}).get("completion_tokens") == 40, answer
        return answer["choices"][0]["text"]

    def model(self):
        (model,) = self.get(WORKER, "/speculation")["models"]
        return model

    def replica(self):
        (replica,) = self.model()["replicas"]
        return replica

    def accepts_drafts(self):
        before = self.replica()["speculation"]["accepted_tokens"][0]
        self.complete(WORKER)
        return self.replica()["speculation"]["accepted_tokens"][0] > before


@contextlib.contextmanager
def two_hosts(folder, tiny, shared=()):
    """The operator, the head and the worker. They fetch the tiny models from a hub that the operator runs."""
    if reason := unavailable():
        pytest.skip(reason)
    (models := folder / "hub").mkdir()
    for name in ("target", "drafter"):
        (models / name).symlink_to(tiny / name)
    with machines(folder, [HEAD, WORKER], shared=[tiny, models, *shared]) as everyone:
        everyone[0].run(f"python -m tests.cluster.deploy.hub {models} {OPERATOR} 8080 &>/dev/null &")
        for machine in everyone:
            machine.export(HF_ENDPOINT=f"http://{OPERATOR}:8080", HF_HOME=f"~/cache-{machine.address}")
        yield everyone


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    """One of its three listed hosts does not exist."""
    with two_hosts(tmp_path_factory.mktemp("hosts"), tiny) as (operator, head, worker):
        (operator.home / "fleet.yaml").write_text(fleet(k=3))
        yield Cluster(operator, head, worker)


def test_ray_up_ends_with_the_fleet_serving_and_names_a_missing_worker(cluster):
    launched = cluster.up(f"{HEAD} drafters", WORKER, ABSENT)
    assert f"{ABSENT} has not joined: it does not answer SSH" in launched
    assert cluster.complete(HEAD) == cluster.complete(WORKER)
    assert cluster.replica()["node"] == WORKER
    eventually(cluster.accepts_drafts, 60)


def test_verify_finds_the_pool_and_its_weights_apart_from_the_target(cluster):
    report = json.loads(cluster.worker.run("specfleet cluster verify --json", check=False).stdout)
    kinds = {each["address"]: [name.split("-")[0] for name in each["replicas"]] for each in report["hosts"]}
    assert kinds == {HEAD: ["gateway", "pool"], WORKER: ["gateway", "model"], ABSENT: []}
    assert [problem.split()[0] for problem in report["problems"]] == [ABSENT]
    staged = [sorted(path.parts[-4] for path in host.home.glob(_WEIGHTS)) for host in cluster.hosts]
    assert staged == [["models--org--drafter"], ["models--org--drafter", "models--org--target"]]


def test_prometheus_is_told_of_both_hosts(cluster):
    groups = cluster.get(WORKER, "/metrics/targets")
    assert [group["targets"] for group in groups] == [[f"{HEAD}:8000"], [f"{WORKER}:8000"]]


def test_the_endpoint_needs_the_key_and_ray_needs_its_token(cluster):
    assert all("error" in cluster.get(host, "/v1/models", key="another") for host in (HEAD, WORKER))
    asking = f"ray health-check --address {HEAD}:6379"
    assert cluster.operator.run(asking, check=False, RAY_AUTH_MODE="disabled").returncode != 0
    assert cluster.operator.run(asking, check=False, RAY_AUTH_MODE="token").returncode == 0


def test_a_new_k_and_a_new_policy_load_no_weights(cluster):
    before = cluster.replica()["replica"]
    changed = cluster.deploy(fleet(k=2, most=2))
    assert changed.returncode == 0, changed.stderr
    assert sorted(json.loads(changed.stdout)["actions"].values()) == ["adjust", "adjust", "keep"]
    after = cluster.replica()
    assert (after["replica"], after["speculation"]["mode"]) == (before, 2)
    assert eventually(lambda: cluster.model()["scaling"])["granted"] == 1


def test_an_update_that_does_not_start_is_rolled_back_with_its_cause(cluster):
    before = cluster.replica()["replica"]
    broken = cluster.deploy(fleet(k=1, most=2, load_format="nonsense"))
    assert broken.returncode == 2
    for part in (f"could not start on {WORKER}", "nonsense", "rolled back"):
        assert part in broken.stderr, broken.stderr
    assert (cluster.replica()["replica"], cluster.model()["k"]) == (before, 2)


def test_the_worker_answers_without_the_head_and_keeps_its_replica_when_that_returns(cluster):
    text, before = cluster.complete(WORKER), cluster.replica()["replica"]
    cluster.head.pull_plug()
    assert [cluster.complete(WORKER) for _ in range(3)] == [text] * 3
    cluster.head.boot()
    assert "has not joined" not in cluster.up(f"{HEAD} drafters", WORKER)
    assert cluster.complete(HEAD) == text
    eventually(cluster.accepts_drafts, 60)
    after = cluster.replica()
    assert (after["replica"], after["speculation"]["mode"]) == (before, 2)


def test_no_secret_is_printed_logged_or_shown_by_ray(cluster):
    shown = cluster.head.run(f"python -c {shlex.quote(_DASHBOARD)}").stdout
    assert "model-chat" in shown
    everything = "cat /tmp/ray/session_latest/logs/{,*/}* /proc/[0-9]*/cmdline | tr -cd '[:print:]'"
    logs = [host.run(everything).stdout for host in cluster.hosts]
    assert all("raylet" in log for log in logs)
    rays_token = (cluster.head.home / ".ray/auth_token").read_text().strip()
    for secret in (API_KEY, ENGINE_SECRET, hub.TOKEN, rays_token):
        assert [secret in output for output in (shown, cluster.printed, *logs)] == [False] * 4


def test_another_user_of_a_host_cannot_read_rays_folder(cluster):
    for host in cluster.hosts:
        reading = "cat /tmp/ray/session_latest/logs/raylet.out"
        assert host.run(reading).stdout
        assert "Permission denied" in host.run(f"runuser -u nobody -- {reading}", check=False).stderr


def test_no_host_gets_the_operators_ssh_key_or_an_api_key_as_text(cluster):
    personal = (cluster.operator.home / ".ssh/id_ed25519").read_text().splitlines()[3]
    assert cluster.holders(personal, API_KEY) == []


def test_a_key_that_is_dropped_from_the_files_is_revoked(cluster):
    cluster.up(f"{HEAD} drafters", WORKER, key="")
    made = (cluster.head.home / ".specfleet/state/api-key").read_text().strip()
    for host in (HEAD, WORKER):
        eventually(lambda host=host: "error" in cluster.get(host, "/v1/models"))
        assert "data" in cluster.get(host, "/v1/models", key=made)
    eventually(lambda: not any((host.home / ".specfleet/files/keys").exists() for host in cluster.hosts))


def test_ray_down_leaves_no_process_no_state_and_no_secret(cluster):
    assert all(host.processes() for host in cluster.hosts)
    kept = [cluster.head.home / name for name in (".ray/auth_token", ".specfleet/state/api-key")]
    ssh_key = (cluster.head.home / "ray_bootstrap_key.pem").read_text().splitlines()[3]
    secrets = [*(path.read_text().strip() for path in kept), ssh_key, hub.TOKEN, ENGINE_SECRET]
    assert all(map(cluster.holders, secrets))
    cluster.operator.run("ray down -y cluster.yaml")
    eventually(lambda: not any(host.processes() for host in cluster.hosts))
    assert not list(cluster.head.home.glob(".specfleet/state/ray-*"))
    assert cluster.holders(*secrets) == []
