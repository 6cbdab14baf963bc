"""The commands themselves: `train` is killed on its own cluster and resumed on another, then `evaluate`."""

import json
import subprocess
import sys
import time

import psutil
import pytest

from cluster.train.run import Folder
from tests.cluster.train.tiny import flags
from tests.v2_on_cpu.environment import ROOT

pytestmark = [pytest.mark.engine, pytest.mark.long]

STEPS = 60
SPECFLEET = [sys.executable, "-m", "cluster"]
CLUSTER = """
import sys
from cluster.local.embedded import embedded_cluster
with embedded_cluster():
    import ray
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


def command(place):
    out, prompts = f"--out={place / 'commanded'}", f"--prompts={place / 'sums.jsonl'}"
    return [*SPECFLEET, "train", place / "fleet.yaml", "--method=eagle3", out, prompts, *flags(steps=STEPS)]


@pytest.fixture(scope="module")
def killed(place):
    """The processes that outlived a SIGKILL to the command, just after its trainer had first saved."""
    run = psutil.Popen(command(place), cwd=ROOT, stderr=subprocess.PIPE, text=True)
    while not Folder(place / "commanded").state.exists():
        assert run.poll() is None, run.stderr.read()
        time.sleep(0.02)
    family = run.children(recursive=True)
    trainer = next(each for each in family if "cluster.train.stage" in each.cmdline())
    trainer.suspend()  # Or it might finish while Ray is noticing the kill.
    run.kill()
    run.wait()
    deadline = time.monotonic() + 120  # Ray's agents try to report the death for a minute.
    while (alive := [each for each in family if is_alive(each)]) and time.monotonic() < deadline:
        time.sleep(0.2)
    for each in alive:
        each.kill()
    return alive


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def resumed(place, killed):
    """The same command again, as a job of a cluster that is up and wants a token."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as cluster:
        words = [*command(place), "--json", "--address", cluster.stdout.readline().strip()]
        done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_killed_run_leaves_no_process(killed):
    assert killed == []


def test_the_same_command_resumes_as_a_job_of_a_cluster(resumed):
    assert 0 < resumed["training"]["resumed_at"] < len(resumed["training"]["losses"]) == STEPS


def test_its_drafts_are_accepted_on_held_out_prompts(place, resumed):
    options = [f"--drafter={place / 'commanded'}", "--only=acceptance", "--max-tokens=40", "--k=2", "--json"]
    report = json.loads(
        subprocess.check_output([*SPECFLEET, "evaluate", place / "fleet.yaml", *options], cwd=ROOT)
    )
    ((first, second),) = (each["acceptance"]["sums"] for each in report["drafters"])
    assert (report["prompts"], report["recommended"]) == ({"sums": 3}, None)
    assert first > 0
    assert first >= second
