"""Real Ray and Serve on four nodes that only declare their GPUs. No engine starts."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import pytest
import yaml

from cluster.bench.servers import free_port
from cluster.common.processes import end
from cluster.local.embedded import DEFAULT_ENV, FORCED_ENV
from configs.schema.fleet import RAY_ACCELERATOR_TYPES
from tests.cluster.launch.hosts import PYTHONPATH
from tests.endpoint import eventually

pytestmark = pytest.mark.engine

LARGE, CHEAP = ("127.0.0.1", "127.0.0.2", "127.0.0.3"), "127.0.0.4"


class Cluster:
    def __init__(self, folder):
        self.folder, self.address, self.nodes = folder, f"{LARGE[0]}:{free_port()}", []
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray would probe for a cloud.
        (folder / "token").write_text("a token for this test")
        self.env = {**os.environ, "HOME": str(folder), "PYTHONPATH": PYTHONPATH}

    def add(self, address, kind, gpus, *flags, **env):
        place = [
            "--head",
            f"--port={self.address.partition(':')[2]}",
            "--include-dashboard=false",
            "--no-monitor",
        ]
        command = [
            *(
                sys.executable,
                "-m",
                "ray.scripts.scripts",
                "start",
                "--block",
                f"--node-ip-address={address}",
            ),
            *([f"--address={self.address}"] if self.nodes else [*place, f"--temp-dir={self.folder}"]),
            *(
                f"--num-gpus={gpus}",
                f"--object-store-memory={80 << 20}",
                "--include-log-monitor=false",
                *flags,
            ),
            "--resources=" + json.dumps({f"accelerator_type:{RAY_ACCELERATOR_TYPES[kind]}": 1}),
        ]
        settings = DEFAULT_ENV | FORCED_ENV | {"RAY_AUTH_TOKEN_PATH": str(self.folder / "token")}
        settings |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5"}
        log = self.folder / f"{address}.log"
        with log.open("w") as file:
            self.nodes.append(psutil.Popen(command, env=self.env | settings | env, stdout=file, stderr=file))
        eventually(lambda: "runtime started" in log.read_text() or self.nodes[-1].poll(), 120)
        assert self.nodes[-1].poll() is None, log.read_text()

    def run(self, module, *words):
        command = [sys.executable, "-m", module, *map(str, words)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=300)

    def specfleet(self, *words):
        return self.run("cluster", *words, "--address", self.address)

    def fleet(self, *models):
        (path := self.folder / "fleet.yaml").write_text(yaml.safe_dump({"models": list(models)}))
        return path

    def place(self, *models):
        done = self.run("tests.cluster.deploy.stand_ins", self.fleet(*models), self.address)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def close(self):
        end(
            [
                process
                for node in self.nodes
                if node.poll() is None
                for process in (node, *node.children(True))
            ]
        )


@pytest.fixture
def cluster():
    with (
        tempfile.TemporaryDirectory(prefix="gpus-", dir="/tmp", ignore_cleanup_errors=True) as folder,
        contextlib.closing(Cluster(Path(folder))) as cluster,
    ):
        for address in LARGE:
            cluster.add(address, "MI355X", 8)
        cluster.add(CHEAP, "MI300X", 2, "--labels=specfleet-role=drafters", CUDA_VISIBLE_DEVICES="0,1")
        yield cluster


def test_replicas_are_placed_moved_and_refused_by_the_gpus_that_hosts_have(cluster, tiny):
    def model(name, gpus, replicas, **more):
        counts = {"min_replicas": replicas, "max_replicas": replicas}
        shape = {"accelerator": "MI355X", "tensor_parallel": gpus, "autoscale": counts}
        return {"name": name, "model": str(tiny / "target"), **shape, **more}

    pooled = {"drafter": str(tiny / "drafter"), "placement": "separate", "pool": {"accelerator": "gpu"}}
    small = model("small", 2, 3, speculation=pooled)
    places = cluster.place(small)
    assert sorted(Counter(address for address, _ in places["small"]).values()) == [1, 2]
    assert [len(gpus) for _, gpus in places["small"]] == [2, 2, 2]
    assert [address for address, _ in places["pool"]] == [CHEAP]

    # The third host was left whole, and placing a model there moves no other.
    later = cluster.place(small, model("big", 8, 1))
    assert sorted(later["small"]) == sorted(places["small"])
    taken = [(address, gpu) for replicas in later.values() for address, gpus in replicas for gpu in gpus]
    assert len(taken) == len(set(taken)) == 15

    report = json.loads(cluster.specfleet("cluster", "verify", "--json").stdout)
    assert [(host["accelerator"], host["gpus"]) for host in report["hosts"]] == [("MI355X", 8)] * 3 + [
        ("MI300X", 2)
    ]
    assert all(
        len(host["round_trip_ms"]) == 3 and all(host["round_trip_ms"].values()) for host in report["hosts"]
    )
    (problem,) = report["problems"]
    assert problem.startswith(f"{CHEAP}: CUDA_VISIBLE_DEVICES=0,1 conflicts")

    refused = cluster.specfleet("cluster", "drain", later["big"][0][0])
    assert (refused.returncode, "it would be down" in refused.stderr) == (2, True), refused.stderr
    drained = cluster.specfleet("cluster", "drain", CHEAP, "--json")
    assert drained.returncode == 0, drained.stderr
    assert list(json.loads(drained.stdout)["moved"].values()) == [1]

    crowded = cluster.specfleet("deploy", cluster.fleet(model("small", 2, 3), model("wide", 4, 5)))
    assert crowded.returncode == 2
    assert "fit nowhere: each needs" in crowded.stderr, crowded.stderr


@pytest.mark.long
def test_deploy_refuses_a_serve_that_was_started_without_its_patches(cluster, tiny):
    starting = f"""
from cluster.deploy import connection
with connection.connected(connection.find("{cluster.address}")):
    from ray import serve
    serve.start(proxy_location="Disabled")
"""
    subprocess.run([sys.executable, "-c", starting], env=cluster.env, check=True)
    refused = cluster.specfleet("deploy", cluster.fleet({"name": "m", "model": str(tiny / "target")}))
    assert (refused.returncode, "run `serve shutdown`" in refused.stderr) == (2, True), refused.stderr
