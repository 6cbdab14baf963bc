"""The manifests against upstream's own CRDs, on a real API server. `docs/testing.md` says what it needs."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from cluster.bench.servers import free_port
from cluster.deploy.portable_yaml import portable_yaml
from tests.cluster.kubernetes.printing import printed, run
from tests.cluster.kubernetes.test_manifests import GPU_RECIPES
from tests.endpoint import eventually

pytestmark = pytest.mark.install

CRDS = os.environ.get("SPECFLEET_TEST_CRDS")
APPLY = ("create", "--dry-run=server", "--validate=strict", "-f", "-", "-o", "name")


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    if not (CRDS and all(map(shutil.which, ("etcd", "kube-apiserver", "kubectl")))):
        pytest.skip("it needs etcd, kube-apiserver, kubectl and SPECFLEET_TEST_CRDS")
    folder, port = tmp_path_factory.mktemp("kubernetes"), free_port()
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    subprocess.run(["openssl", "genrsa", "-out", "key"], cwd=folder, check=True)
    (folder / "tokens").write_text("sesame,admin,1,system:masters\n")
    commands = (
        f"etcd --listen-client-urls {store} --advertise-client-urls {store} --listen-peer-urls {peers}",
        f"kube-apiserver --etcd-servers {store} --bind-address 127.0.0.1 --secure-port {port} --cert-dir . "
        "--advertise-address 127.0.0.1 --endpoint-reconciler-type none --token-auth-file tokens "
        "--service-account-key-file key --service-account-signing-key-file key "
        "--service-account-issuer test --disable-admission-plugins ServiceAccount",
    )
    access = (
        f"--server https://127.0.0.1:{port} --token sesame --insecure-skip-tls-verify --cache-dir {folder}"
    )

    def call(*words, text=None):
        command = ["kubectl", *access.split(), *words]
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)

    with (folder / "log").open("w") as log:
        servers = [subprocess.Popen(each.split(), cwd=folder, stdout=log, stderr=log) for each in commands]
    try:
        eventually(lambda: call("get", "namespace", "default").returncode == 0, 120)
        call("create", "-f", str(Path(CRDS))).check_returncode()
        call("wait", "--for", "condition=established", "crd", "--all").check_returncode()
        yield call
    finally:
        for server in servers:
            server.kill()
            server.wait()


@pytest.mark.parametrize("recipe", GPU_RECIPES)
def test_every_object_and_every_pod_is_accepted(kubectl, recipe):
    flags = ("--monitoring", "--redis", "redis:6379", "--storage-class", "nfs")
    done = kubectl(*APPLY, text=run(recipe, *flags).stdout)
    assert (len(done.stdout.split()), done.stderr) == (5, "")

    cluster = json.loads(run(recipe, "--json").stdout)["items"][1]["spec"]["rayClusterConfig"]
    for group in (
        cluster["headGroupSpec"],
        *cluster["workerGroupSpecs"],
    ):  # A CRD checks less than a pod's own rules.
        metadata = group["template"]["metadata"] | {"name": group.get("groupName", "head")}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": group["template"]["spec"]}
        done = kubectl(*APPLY, text=json.dumps(pod))
        assert (done.returncode, done.stderr) == (0, "")


def test_go_reads_the_serve_config_as_python_does(kubectl):
    """kubectl and KubeRay share a YAML library."""
    config = yaml.safe_load(printed("kimi-k2.5")["RayService"]["spec"]["serveConfigV2"])
    config["odd"] = ["1e12", "y", "n", "0o17", "1_000", "off", ".5", "null", 1e-5]
    text = portable_yaml(
        {"apiVersion": "ray.io/v1", "kind": "RayService", "metadata": {"name": "a"}, "spec": config}
    )
    done = kubectl("label", "--local", "-f", "-", "a=b", "-o", "json", text=text)
    assert json.loads(done.stdout)["spec"] == config


def test_a_misspelt_field_would_be_refused(kubectl):
    done = kubectl(*APPLY, text=run("qwen3-8b").stdout.replace("authOptions", "authOption"))
    assert "unknown field" in done.stderr
