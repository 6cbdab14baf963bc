"""A cluster's life, from `ray up` to `ray down`, with real SSH, Ray and vLLM on stand-ins for two hosts."""

import json
import shlex

import pytest
import yaml

from tests.cluster.deploy import hub
from tests.cluster.launch.hosts import OPERATOR, machines, unavailable
from tests.endpoint import eventually

pytestmark = pytest.mark.engine

HEAD, WORKER, ABSENT = "192.0.2.10", "192.0.2.11", "192.0.2.12"
API_KEY, ENGINE_SECRET = "key-sesame-0123456789", "engine-sesame"
ENGINE = {"dtype": "float32", "kv_cache_memory_bytes": "16M"}

_DASHBOARD = """
import json, ray
from ray.serve.context import _get_global_client
ray.init("auto")
state = ray._private.state.state._connect_and_get_accessor()
print(json.dumps(_get_global_client().get_serve_details(), default=str))
print(state.get_actor_table(None, None), state.get_job_table(), ray.nodes())
"""


def fleet(k, **engine):
    speculation = {"drafter": "org/drafter", "k": k, "placement": "separate", "pool": {"engine": ENGINE}}
    model = {"name": "chat", "model": "org/target", "accelerator": "cpu", "env": {"MY_TOKEN": ENGINE_SECRET}}
    return yaml.safe_dump({"models": [{**model, "engine": ENGINE | engine, "speculation": speculation}]})


class Cluster:
    def __init__(self, operator, head, worker):
        self.operator, self.head, self.worker = operator, head, worker
        self.printed = ""

    def up(self, *hosts):
        (self.operator.home / "hosts").write_text("\n".join(hosts))
        venv = '"$(dirname "$(dirname "$(type -P python)")")"'
        self.operator.run(
            f"specfleet cluster write hosts fleet.yaml --venv {venv} --force && "
            "sed -i 's/--head /&--include-dashboard=false /; s/cluster launch /&--patience=8 /' cluster.yaml",
            HF_TOKEN=hub.TOKEN,
            SPECFLEET_API_KEY=API_KEY,
        )
        return self.note(self.operator.run("ray up -y cluster.yaml")).stdout

    def deploy(self, text):
        (self.head.home / "next.yaml").write_text(text)
        return self.note(self.head.run("specfleet deploy next.yaml --json", check=False))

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

    def replica(self):
        ((replica,),) = (model["replicas"] for model in self.get(WORKER, "/speculation")["models"])
        return replica

    def accepts_drafts(self):
        before = self.replica()["speculation"]["accepted_tokens"][0]
        self.complete(WORKER)
        return self.replica()["speculation"]["accepted_tokens"][0] > before


@pytest.fixture
def cluster(tiny, tmp_path):
    if reason := unavailable():
        pytest.skip(reason)
    (models := tmp_path / "hub").mkdir()
    for name in ("target", "drafter"):
        (models / name).symlink_to(tiny / name)
    with machines(tmp_path, [HEAD, WORKER], shared=[tiny, models]) as (operator, head, worker):
        operator.run(f"python -m tests.cluster.deploy.hub {models} {OPERATOR} 8080 &>/dev/null &")
        for machine in (operator, head, worker):
            with (machine.home / ".bashrc").open("a") as bashrc:
                print(
                    f"export HF_ENDPOINT=http://{OPERATOR}:8080 HF_HOME=~/cache-{machine.address}",
                    file=bashrc,
                )
        (operator.home / "fleet.yaml").write_text(fleet(k=3))
        yield Cluster(operator, head, worker)


def test_a_fleet_is_launched_updated_and_outlives_its_head(cluster):
    head, worker = cluster.head, cluster.worker
    launched = cluster.up(f"{HEAD} drafters", WORKER, ABSENT)
    assert f"{ABSENT} has not joined: it does not answer SSH" in launched
    text = cluster.complete(WORKER)
    assert cluster.complete(HEAD) == text
    assert "error" in cluster.get(WORKER, "/v1/models", key="another")
    eventually(cluster.accepts_drafts, 60)
    first = cluster.replica()["id"]

    report = json.loads(head.run("specfleet cluster verify --json", check=False).stdout)
    kinds = {
        host["address"]: [name.partition("-")[0] for name in host["replicas"]] for host in report["hosts"]
    }
    assert kinds == {HEAD: ["gateway", "pool"], WORKER: ["gateway", "model"], ABSENT: []}
    assert [problem.split()[0] for problem in report["problems"]] == [ABSENT]
    assert not list(head.home.glob("cache-*/hub/models--org--target/snapshots/*/*.safetensors"))
    stranger = cluster.operator.run(
        f"ray health-check --address {HEAD}:6379", False, RAY_AUTH_MODE="disabled"
    )
    assert stranger.returncode != 0
    cluster.operator.run(f"ray health-check --address {HEAD}:6379", RAY_AUTH_MODE="token")

    changed = cluster.deploy(fleet(k=2))
    assert json.loads(changed.stdout)["actions"]["model-chat"] == "adjust", changed.stderr
    broken = cluster.deploy(fleet(k=1, load_format="nonsense"))
    assert broken.returncode == 2
    assert f"could not start on {WORKER}" in broken.stderr
    assert "nonsense" in broken.stderr
    assert "rolled back" in broken.stderr

    head.pull_plug()
    assert [cluster.complete(WORKER) for _ in range(3)] == [text] * 3
    head.boot()
    assert "has not joined" not in cluster.up(f"{HEAD} drafters", WORKER)
    assert cluster.complete(HEAD) == text
    eventually(cluster.accepts_drafts, 60)
    survivor = cluster.replica()
    assert (survivor["id"], survivor["speculation"]["mode"]) == (first, 2)

    shown = head.run(f"python -c {shlex.quote(_DASHBOARD)}").stdout
    assert "model-chat" in shown
    everything = "cat /tmp/ray/session_latest/logs/{,*/}* /proc/[0-9]*/cmdline | tr -cd '[:print:]'"
    logs = [host.run(everything).stdout for host in (head, worker)]
    assert all("raylet" in log for log in logs)
    for secret in (API_KEY, ENGINE_SECRET, hub.TOKEN, (head.home / ".ray/auth_token").read_text().strip()):
        assert not any(secret in output for output in (shown, cluster.printed, *logs))

    cluster.operator.run("ray down -y cluster.yaml")
    eventually(lambda: not (head.processes() or worker.processes()))
    assert not list(head.home.glob(".specfleet/state/ray-*"))
