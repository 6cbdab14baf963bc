import asyncio
import dataclasses
import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from cluster.bench.runs import Subject
from cluster.cli import app
from cluster.verify import trial
from cluster.verify.parity import Stream, divergences
from cluster.verify.verdict import Divergence, Drafting, Evidence, Speed, judge, tolerance_for
from configs.fleet import Model

GOOD = Evidence(
    runner="V2, asynchronous",
    streams=8,
    tokens=800,
    divergences=[Divergence(0, 5, 1, 2, 0.125)],
    drafting=Drafting({7: 4, 0: 4, 1: 5}, 100, 60),
    speeds=[Speed("chat", 150, 100)],
)


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        ({}, []),
        ({"drafting": None}, []),
        ({"divergences": [*GOOD.divergences, Divergence(3, 9, 1, 2, 0.75)]}, ["parity"]),
        ({"divergences": [Divergence(3, 9, 1, 2, None)]}, ["parity"]),
        ({"tokens": 0}, ["parity"]),
        ({"drafting": Drafting({7: 4, 0: 0}, 100, 60)}, ["K changes"]),
        ({"drafting": Drafting({7: 4}, 100, 0)}, ["drafts"]),
        ({"speeds": [*GOOD.speeds, Speed("code", 80, 100)]}, ["speed, code"]),
    ],
)
def test_each_fault_fails_its_own_check(change, failed):
    checks = judge(dataclasses.replace(GOOD, **change), 0.5, 0.9)
    assert [check.name for check in checks if not check.ok] == failed


def test_float32_leaves_no_room_for_the_ties_of_bfloat16():
    half, full = (Model(name="m", model="a/b", engine={"dtype": name}) for name in ("auto", "float32"))
    assert [judge(GOOD, tolerance_for(model), 0.9)[0].ok for model in (half, full)] == [True, False]


async def counting(prompt, count):
    """A reference that counts up. Skipping one number is a near-tie, and skipping two is not."""
    return [(n, {n: -1.0, n + 1: -1.25, n + 2: -4.0}) for n in range(prompt[-1] + 1, prompt[-1] + 1 + count)]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3], []),
        ([1, 3, 4, 6], [(1, 0.25), (3, 0.25)]),
        ([1, 3, 4, 7, 99], [(1, 0.25), (3, 3.0)]),
        ([50, 99], [(0, None)]),
    ],
)
def test_tokens_after_a_near_tie_are_still_checked(tokens, expected):
    found = asyncio.run(divergences(0, Stream([0], tokens), counting, 0.5))
    assert [(each.position, each.gap) for each in found] == expected


@pytest.mark.parametrize(("floor", "status", "verdict"), [("0.9", 0, "passed"), ("2", 1, "FAILED")])
def test_the_exit_status_is_the_verdict(monkeypatch, floor, status, verdict):
    monkeypatch.setattr(Subject, "local_model", lambda _: Model(name="m", model="a/b"))
    monkeypatch.setattr(trial, "gather", lambda *_: GOOD)
    result = CliRunner().invoke(app, ["verify", "fleet.yaml", "--min-speed", floor])
    assert result.exit_code == status
    assert "not interleaved" in result.stdout
    assert verdict in result.stdout.splitlines()[-1]


@pytest.mark.engine
@pytest.mark.long
def test_a_real_fleet_passes(tiny, tmp_path):
    engine = {
        "dtype": "float32",
        "kv_cache_memory_bytes": "16M",
        "chat_template": "{{ messages[-1].content[:24] }}",
    }
    speculation = {"drafter": str(tiny / "drafter"), "max_k": 4}
    model = {"name": "t", "model": str(tiny / "target"), "engine": engine, "speculation": speculation}
    (tmp_path / "fleet.yaml").write_text(json.dumps({"models": [model]}))
    options = ["--workload=chat", "--concurrency=1", "--max-tokens=96", "--repeats=1", "--min-speed=0"]
    command = [sys.executable, "-m", "cluster", "verify", tmp_path / "fleet.yaml", "--json", *options]
    report = json.loads(subprocess.check_output(command))
    assert [check["name"] for check in report["checks"] if check["ok"]] == [
        "parity",
        "K changes",
        "drafts",
        "speed, chat, 1 at once",
    ]
    assert list(report["evidence"]["drafting"]["steps_by_pinned_k"]) == ["4", "0", "2", "1"]
    assert report["evidence"]["tokens"] > 500
