"""A target and its pool in network namespaces of their own, with one cable between them."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.endpoint import eventually
from tests.heads import own_choices
from tests.v2_on_cpu.environment import ROOT

pytestmark = [pytest.mark.engine, pytest.mark.long]

POOL_HOST, TARGET_HOST = "192.0.2.1", "192.0.2.2"


class Host:
    def __init__(self, role, tiny):
        command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable]
        self.process = subprocess.Popen(
            [*command, "-m", "tests.serve.pool.apart", role, tiny, POOL_HOST],
            env=os.environ | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        ours = Path("/proc/self/ns/net").readlink()
        eventually(lambda: Path(f"/proc/{self.process.pid}/ns/net").readlink() != ours)

    def ip(self, words):
        subprocess.run(["nsenter", "--net", f"--target={self.process.pid}", "ip", *words.split()], check=True)

    def ask(self, **order):
        print(json.dumps(order), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture
def hosts(tiny):
    if subprocess.run(["unshare", "--net", "ip", "link", "add", "type", "veth"]).returncode:
        pytest.skip("this system allows no network namespaces")
    with contextlib.closing(Host("pool", tiny)) as pool, contextlib.closing(Host("target", tiny)) as target:
        pool.ip(f"link add name cable type veth peer name cable netns {target.process.pid}")
        for host, address in (pool, POOL_HOST), (target, TARGET_HOST):
            host.ip(f"address add {address}/30 dev cable")
            host.ip("link set cable up")
        yield pool, target


def test_drafts_cross_a_network_and_a_cut_costs_only_speed(hosts, tiny):
    (pool, target), prompt = hosts, list(range(20, 40))
    port = pool.ask()["port"]
    begun = target.ask(port=port, prompt=prompt, tokens=130, steps=12)
    assert begun["accepted_tokens"][0] > 0
    eventually(lambda: pool.ask()["requests"] == 1)

    target.ip("link set cable down")
    cut_off = target.ask(steps=20)
    assert len(cut_off["tokens"]) >= len(begun["tokens"]) + 20
    assert cut_off["link"]["deadline_misses"] <= begun["link"]["deadline_misses"] + 1
    eventually(lambda: not target.ask()["link"]["connected"])
    eventually(lambda: [pool.ask()[key] for key in ("targets", "requests", "kv_use")] == [0, 0, 0])

    target.ip("link set cable up")
    ended = target.ask(port=port, steps=130)
    assert ended["accepted_tokens"][0] > cut_off["accepted_tokens"][0]
    ((own, _),) = own_choices(tiny / "target", [(prompt, ended["tokens"])])
    assert (len(own), ended["tokens"]) == (130, own)
