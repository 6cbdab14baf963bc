"""The README's cluster commands, word for word. The two hosts install specfleet from local wheels."""

import re
import shlex
import subprocess
import sys

import pytest
import yaml

from tests.cluster.deploy import hub
from tests.cluster.launch.hosts import ROOT
from tests.cluster.launch.test_two_nodes import HEAD, WORKER, fleet, two_hosts

pytestmark = [pytest.mark.install, pytest.mark.timeout(2400)]

OUTSIDE = "198.51.100.10"
_EVERY_PANEL = """
import pathlib, sys, httpx
from tests.cluster.monitoring.live import assert_panels_and_rules, running_on
def ask():
    body = {"model": "chat", "prompt": "Hosts", "max_tokens": 20, "ignore_eos": True}
    key = {"x-api-key": sys.argv[1]}
    httpx.post("http://head:8000/v1/completions", json=body, headers=key, timeout=60).raise_for_status()
with running_on(pathlib.Path("monitoring").absolute(), 15) as prometheus:
    assert_panels_and_rules(prometheus, ask, ["specfleet_learning_"], seconds=240)
    assert len(prometheus.targets()) == 2
"""


def readmes_commands():
    return re.search(r"## On a cluster\n.*?```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    wheels = tmp_path_factory.mktemp("wheels")
    with two_hosts(tmp_path_factory.mktemp("hosts"), tiny, shared=[wheels]) as (operator, head, worker):
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", wheels]
        subprocess.run([*download, "--no-deps", "-r", ROOT / "cpu.lock"], check=True)
        subprocess.run([*download, "hatchling", "editables"], check=True)
        operator.run(f"echo {HEAD} head > hosts && mount --bind hosts /etc/hosts")
        for machine in (operator, head, worker):
            machine.export(HF_TOKEN=hub.TOKEN)
        for host in (head, worker):  # They must run what they install, and not this checkout.
            host.export(PYTHONPATH="${PYTHONPATH#*:}", PIP_NO_INDEX=1, PIP_FIND_LINKS=wheels)
            host.export(UV_OFFLINE=1, UV_FIND_LINKS=wheels)
        described = yaml.safe_load(fleet(k="adaptive", most=2))
        described["models"][0]["speculation"]["memory"] = True
        (operator.home / "fleet.yaml").write_text(yaml.safe_dump(described))
        (operator.home / "hosts.txt").write_text(f"{HEAD} drafters\n{WORKER}\n")
        yield operator, head


def test_they_end_with_data_in_every_panel(cluster):
    operator, head = cluster
    said = operator.run(f"set -e\n{readmes_commands()}", timeout=1800).stdout
    assert "Serving at" in said
    assert "has not joined" not in said
    key = (head.home / ".specfleet/state/api-key").read_text().strip()
    operator.run(shlex.join(["python", "-c", _EVERY_PANEL, key]))


def test_a_cluster_that_can_be_reached_only_at_its_heads_outside_address_is_managed_through_that(cluster):
    operator, head = cluster
    head.run(f"ip address add {OUTSIDE}/24 dev cable")
    operator.run("ip address add 198.51.100.1/24 dev cable && ip rule add dport 22 to 192.0.2.0/24 prohibit")
    assert operator.run(f"ssh -o BatchMode=yes {HEAD} true", check=False).returncode
    operator.run(f"specfleet cluster write hosts.txt fleet.yaml --external-head {OUTSIDE}")
    assert operator.run("specfleet cluster authorize cluster.yaml").stdout.startswith("2 of 2 ")
    assert "Serving at" in operator.run("ray up -y cluster.yaml").stdout
    operator.run("ray down -y cluster.yaml")
