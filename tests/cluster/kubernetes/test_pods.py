"""A RayService's pods and Serve config, with real Ray and vLLM. The test plays KubeRay and the kubelet.

Namespaces stand in for the pods. Each test takes the cluster as the one before left it.
"""

import json
import shlex

import pytest
import yaml

from tests.cluster.kubernetes.printing import printed
from tests.cluster.launch.hosts import machines, unavailable
from tests.endpoint import eventually

pytestmark = [pytest.mark.engine, pytest.mark.long]

HEAD, GATEWAY, FIRST, SECOND = (f"192.0.2.{number}" for number in range(10, 14))
SECRET = {"SPECFLEET_API_KEY": "sesame", "SPECFLEET_METRICS_KEY": "for-prometheus"}
KUBERAYS_PROBE = "curl -sm 2 http://localhost:{} | grep success"
_DEMAND = """
from ray.autoscaler.v2.sdk import get_cluster_status
for demand in get_cluster_status("{}:6379").resource_demands.ray_task_actor_demand:
    print(*(each.bundle for each in demand.bundles_by_count))
"""


class Cluster:
    def __init__(self, spec, volume, operator, pods):
        self.spec, self.volume, self.operator, self.pods = spec, volume, operator, pods
        cluster = spec["rayClusterConfig"]
        self.groups = dict(zip(pods, [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]], strict=False))
        self.groups[SECOND] = self.groups[FIRST]

    def container(self, address):
        return self.groups[address]["template"]["spec"]["containers"][0]

    def run(self, address, line, **options):
        given = self.container(address)["env"]
        env = {each["name"]: each.get("value") or SECRET.get(each["name"]) for each in given}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a token", "RAY_ADDRESS": f"{HEAD}:6379"}
        return self.pods[address].run(
            line, **options, **{name: value for name, value in env.items() if value}
        )

    def start(self, address):
        for mount in self.container(address)["volumeMounts"]:
            if mount["mountPath"].startswith(("/run", "/root")):
                (source := self.volume / mount.get("subPath", mount["name"])).mkdir(
                    parents=True, exist_ok=True
                )
                self.pods[address].run(f"mount --mkdir --bind {source} {mount['mountPath']}")
        group = self.groups[address]
        resources = {name: float(amount) for name, amount in group.get("resources", {}).items()}
        words = [
            *(
                ["--head", "--dashboard-host=0.0.0.0", "--no-monitor"]
                if address == HEAD
                else [f"--address={HEAD}:6379"]
            ),
            *(f"--{name}={value}" for name, value in group["rayStartParams"].items()),
            *(f"--resources={json.dumps(resources)}", f"--node-ip-address={address}", "--num-cpus=2"),
            *("--dashboard-agent-listen-port=52365", "--block"),
        ]
        self.run(
            address, f"echo '{{}}' > ray_bootstrap_config.yaml; ray start {shlex.join(words)} &> ray.log &"
        )
        eventually(lambda: self.get(address, "/api/healthz", port=52365)[0] == 200, 180)

    def get(self, address, path, body=None, key="sesame", port=8000):
        words = ["curl", "-sm", "60", "-w", "%{http_code}", "-H", f"authorization: Bearer {key}"]
        words += ["-H", "content-type: application/json", "-d", json.dumps(body)] if body else []
        said = self.operator.run(shlex.join([*words, f"http://{address}:{port}{path}"]), check=False).stdout
        return int(said[-3:]), said[:-3]

    def statuses(self):
        status, text = self.get(HEAD, "/api/serve/applications/", key="a token", port=8265)
        assert status == 200, text
        return {name: each["status"] for name, each in json.loads(text)["applications"].items()}

    def asks_for_an_engines_pod(self):
        return "model-chat:pod" in self.run(HEAD, shlex.join(["python", "-c", _DEMAND.format(HEAD)])).stdout

    def complete(self):
        body = {"model": "chat", "prompt": "Pods", "max_tokens": 40, "temperature": 0, "ignore_eos": True}
        status, text = self.get(GATEWAY, "/v1/completions", body)
        assert status == 200, text
        return json.loads(text)["choices"][0]["text"]


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    if reason := unavailable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("pods")
    model = {
        "name": "chat",
        "model": str(tiny / "target"),
        "accelerator": "cpu",
        "engine": {"dtype": "float32", "kv_cache_memory_bytes": "16M"},
        "speculation": {"drafter": str(tiny / "drafter")},
        "autoscale": {"min_replicas": 1, "max_replicas": 2, "per_token_ms": 5000, "first_token_ms": 60_000},
    }
    (folder / "fleet.yaml").write_text(yaml.safe_dump({"models": [model]}))
    spec = printed(folder / "fleet.yaml", "--gateway-pods", "1")["RayService"]["spec"]
    (volume := folder / "volume").mkdir()
    addresses = [HEAD, GATEWAY, FIRST, SECOND]
    with machines(folder, addresses, shared=[tiny, volume]) as (operator, *pods):
        yield Cluster(spec, volume, operator, dict(zip(addresses, pods, strict=True)))


def test_the_service_asks_for_an_engines_pod_and_becomes_ready_by_kuberays_rules(cluster):
    cluster.start(HEAD)
    cluster.start(GATEWAY)
    (cluster.pods[HEAD].home / "serve.yaml").write_text(cluster.spec["serveConfigV2"])
    cluster.run(HEAD, f"serve deploy serve.yaml --address http://{HEAD}:8265")
    eventually(cluster.asks_for_an_engines_pod, 180)
    assert cluster.statuses()["model-chat"] == "DEPLOYING"
    cluster.start(FIRST)
    eventually(lambda: cluster.statuses() == {"model-chat": "RUNNING", "gateway": "RUNNING"}, 300)
    for probe in ("52365/api/local_raylet_healthz", "8000/-/healthz"):
        cluster.run(GATEWAY, KUBERAYS_PROBE.format(probe))
    eventually(lambda: cluster.get(GATEWAY, "/health")[0] == 200)
    assert cluster.complete()


def test_keys_follow_the_secret(cluster):
    assert [cluster.get(GATEWAY, "/v1/models", key=key)[0] for key in ("team", "for-prometheus")] == [
        401,
        403,
    ]
    (cluster.volume / "keys/keys.yaml").write_text("keys: [{name: team, key: team}]")
    eventually(lambda: cluster.get(GATEWAY, "/v1/models", key="team")[0] == 200)


def test_a_gateway_reports_for_the_engines_pod_and_archives_usage(cluster):
    _, page = cluster.get(GATEWAY, "/metrics/node", key="for-prometheus")
    assert "vllm:num_requests_running{" in page
    (file,) = eventually(lambda: list(cluster.volume.glob("specfleet/specfleet/usage/*.json")))
    assert json.loads(file.read_text())[2][0][-1] == 40


def test_deploy_leaves_the_cluster_to_kuberay(cluster, tiny):
    (cluster.pods[HEAD].home / "f.yaml").write_text(f"models: [{{name: m, model: {tiny / 'target'}}}]")
    refused = cluster.run(HEAD, "specfleet deploy f.yaml", check=False)
    assert (refused.returncode, "KubeRay manages this cluster" in refused.stderr) == (2, True), refused.stderr


def test_a_pod_that_is_deleted_serves_until_its_replacement_does_and_then_ends(cluster):
    text = cluster.complete()
    hook = cluster.container(FIRST)["lifecycle"]["preStop"]["exec"]["command"]
    cluster.run(FIRST, f"({shlex.join(hook)} && touch ended) &> hook.log &")
    eventually(cluster.asks_for_an_engines_pod, 120)
    cluster.start(SECOND)

    def has_ended():
        assert cluster.complete() == text
        return (cluster.pods[FIRST].home / "ended").exists()

    eventually(has_ended, 180)
    (model,) = json.loads(cluster.get(GATEWAY, "/speculation")[1])["models"]
    assert [replica["node"] for replica in model["replicas"]] == [SECOND]
    cluster.run(FIRST, shlex.join(hook), timeout=30)  # As when Ray's autoscaler has emptied the pod.
