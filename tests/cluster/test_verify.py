import dataclasses
import json
import subprocess
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
from typer.testing import CliRunner

from cluster.bench.comparison.rivals import Rival
from cluster.bench.driver.subject import BenchSubject
from cluster.bench.scenario import scenarios_for
from cluster.cli import app
from cluster.verify import evidence as gathering
from cluster.verify.parity import Stream, agreement, divergences
from cluster.verify.verdict import (
    Agreement,
    Control,
    Divergence,
    Drafting,
    Evidence,
    Speed,
    judge,
    tolerance_for,
)
from configs.schema.fleet import Model


def differing(count, gap=0.125):
    return [Divergence(0, position, 1, 2, gap) for position in range(count)]


GOOD = Evidence(
    runner="V2, asynchronous",
    streams=8,
    tokens=800,
    divergences=[Divergence(0, 5, 1, 2, 0.125)],
    control=Control(800, []),
    drafting=Drafting({7: 4, 0: 4, 1: 5}, 100, 60),
    speeds=[Speed("chat", 150, 100)],
    sampled=Agreement(20, 1, 4000),
    sampled_control=Agreement(20, 0, 4200),
)


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        ({}, []),
        ({"drafting": None}, []),
        ({"divergences": [*GOOD.divergences, Divergence(3, 9, 1, 2, 0.75)]}, ["parity"]),
        ({"divergences": [Divergence(3, 9, 1, 2, 9999.0)]}, ["parity"]),
        ({"divergences": differing(800)}, ["parity"]),
        ({"divergences": differing(10)}, ["parity"]),
        ({"divergences": differing(40), "control": Control(800, differing(8))}, ["parity"]),
        ({"divergences": differing(40), "control": Control(800, differing(36))}, []),
        ({"divergences": differing(40), "control": Control(8000, differing(40))}, ["parity"]),
        ({"divergences": differing(3, 1.0), "control": Control(800, differing(2, 1.0))}, []),
        (
            {"divergences": differing(30, 1.0), "control": Control(800, differing(30) + differing(2, 1.0))},
            ["parity"],
        ),
        ({"control": Control(0, [])}, ["parity"]),
        ({"tokens": 0}, ["parity"]),
        ({"sampled": Agreement(20, 12, 900), "sampled_control": Agreement(20, 11, 1000)}, []),
        ({"sampled": Agreement(20, 20, 60), "sampled_control": Agreement(20, 11, 1000)}, ["sampled text"]),
        ({"sampled": Agreement(0, 0, 0)}, ["sampled text"]),
        ({"drafting": Drafting({7: 4, 0: 0}, 100, 60)}, ["K changes"]),
        ({"drafting": Drafting({7: 4}, 100, 0)}, ["drafts"]),
        ({"speeds": [*GOOD.speeds, Speed("code", 80, 100)]}, ["speed, code"]),
        ({"speeds": [Speed("chat", 150, 100, {"full": 95, "piecewise": 5, "prefill": 50})]}, []),
        ({"speeds": [Speed("chat", 150, 100, {"full": 70, "piecewise": 20, "eager": 10})]}, ["graphs"]),
        ({"speeds": [Speed("chat", 150, 100, {"eager": 100})]}, []),
    ],
)
def test_each_fault_fails_its_own_check(change, failed):
    checks = judge(dataclasses.replace(GOOD, **change), 0.5, 0.9)
    assert [check.name for check in checks if not check.ok] == failed


def test_float32_leaves_no_room_for_the_ties_of_bfloat16():
    half, full = (Model(name="m", model="a/b", engine={"dtype": name}) for name in ("auto", "float32"))
    assert [judge(GOOD, tolerance_for(model), 0.9)[0].ok for model in (half, full)] == [True, False]


@pytest.mark.parametrize(("rate", "passes"), [(0.01, 200), (0.03, 0)])
def test_plain_vllms_own_rate_of_near_ties_passes_and_three_times_that_fails(rate, passes):
    rng = np.random.default_rng(0)

    def sampled():
        ours, own = (differing(rng.binomial(8000, chance)) for chance in (rate, 0.01))
        return dataclasses.replace(GOOD, tokens=8000, divergences=ours, control=Control(8000, own))

    assert sum(judge(sampled(), 0.5, 0.9)[0].ok for _ in range(200)) == passes


def test_every_token_is_checked_but_a_tie_does_not_differ_and_a_repeated_text_counts_once():
    logprobs = [{1: -1.0}, {2: -1.0, 3: -1.25}, {9: -1.0, 4: -1.0}, {5: -1.0, 7: -4.0}]
    streams = [Stream([0], [1, 3, 4, 7]), Stream([0], [1, 3, 4, 5]), Stream([8], [1, 3])]
    assert divergences(streams, [logprobs, logprobs, logprobs[:2]]) == (
        7,
        [Divergence(0, 1, 3, 2, 0.25), Divergence(0, 3, 7, 5, 3.0), Divergence(2, 1, 3, 2, 0.25)],
    )


def test_a_seeded_stream_is_compared_up_to_its_first_difference():
    ours, theirs = (
        [Stream([0], tokens) for tokens in side]
        for side in ([[1, 2], [1, 2, 3], [4]], [[1, 2], [1, 9, 3], [4, 5]])
    )
    assert agreement(ours, theirs) == Agreement(streams=3, differing=2, tokens=6)


@pytest.mark.parametrize("accelerator", ["cpu", "MI355X"])
def test_the_reference_is_given_no_class_of_ours(monkeypatch, accelerator):
    class Started(Exception):
        pass

    def vllm_server(_, options):
        raise Started(options)

    async def no_streams(*_):
        return [], None

    for name in ("fleet_server", "FleetClient", "owning_descendants", "_speed"):
        monkeypatch.setattr(gathering, name, MagicMock(**{"return_value.__exit__.return_value": False}))
    monkeypatch.setattr(gathering, "stream_while_k_changes", no_streams)
    monkeypatch.setattr(gathering, "vllm_server", vllm_server)
    model = Model(name="m", model="a/b", accelerator=accelerator, speculation={"drafter": "a/c"})
    with pytest.raises(Started) as started:
        gathering.gather(model, scenarios_for(["chat"], "1", None, None, {}), 1)
    assert not {"worker_cls", "scheduler_cls", "speculative_config"} & set(started.value.args[0])


@pytest.mark.parametrize("rival", ["none", "vllm:3", "ngram:3", "table"])
def test_a_rival_on_gpus_runs_vllms_own_worker(rival):
    model = Model(name="m", model="a/b", accelerator="MI355X", speculation={"drafter": "a/c"})
    _, options = Rival.parse(rival).launch(model, {1: 3})
    assert not {"worker_cls", "scheduler_cls"} & set(options)


@pytest.mark.parametrize(("floor", "status", "verdict"), [("0.9", 0, "passed"), ("2", 1, "FAILED")])
def test_the_exit_status_is_the_verdict(monkeypatch, floor, status, verdict):
    monkeypatch.setattr(BenchSubject, "local_model", lambda _: Model(name="m", model="a/b"))
    monkeypatch.setattr(gathering, "gather", lambda *_: GOOD)
    result = CliRunner().invoke(app, ["verify", "fleet.yaml", "--min-speed", floor])
    assert result.exit_code == status
    assert "not interleaved" in result.stdout
    assert verdict in result.stdout.splitlines()[-1]


def test_the_report_says_what_ran_and_holds_no_secret(monkeypatch, tmp_path):
    model = Model(name="m", model="a/b", engine={"hf_token": "hf_secret"}, env={"DB": "secret"})
    monkeypatch.setattr(BenchSubject, "local_model", lambda _: model)
    monkeypatch.setattr(gathering, "gather", lambda *_: GOOD)
    result = CliRunner().invoke(
        app, ["verify", "fleet.yaml", "--report", str(file := tmp_path / "report.json")]
    )
    report = json.loads(file.read_text())
    assert "passed" in result.stdout
    assert (report["ok"], report["setup"]["options"]["model"], report["setup"]["env"]) == (
        True,
        "a/b",
        ["DB"],
    )
    assert "secret" not in file.read_text()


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
        "sampled text",
        "K changes",
        "drafts",
        "speed, chat, 1 at once",
    ]
    assert list(report["evidence"]["drafting"]["steps_by_pinned_k"]) == ["4", "0", "2", "1"]
    assert report["evidence"]["tokens"] > 500
    assert report["evidence"]["sampled"]["differing"] == 0
    assert set(report["evidence"]["speeds"][0]["steps_by_launch"]) == {"prefill", "eager"}
    assert report["evidence"]["control"]["tokens"] == report["evidence"]["tokens"]
