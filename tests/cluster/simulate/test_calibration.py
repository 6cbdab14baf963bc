"""Calibration, against an engine that is stepped request by request and shares no code with the simulator."""

import json
import random
from collections import deque

import msgspec
import pytest

from autoscale.simulation.calibrated import chance_of_acceptance
from autoscale.simulation.engine import Lengths
from cluster.bench.figures import Figures, LatencyTarget
from cluster.bench.scenario import Phase
from cluster.bench.single import Measurement
from cluster.bench.traffic import Answer, PhaseRun
from cluster.simulate.calibration import calibrate
from configs.errors import UserError

LENGTHS = Lengths(prompt=40, answer=64)
CHANCE = 0.75


def measured(concurrency=None, rate=None, workload="chat", chance=CHANCE):
    """Drafts three tokens up to eight requests, and one beyond. Prefills share a step with the decoding."""
    luck, requests = random.Random(0), 1500 if rate else 12 * concurrency
    due, now = deque(), 0.0
    for _ in range(requests):
        due.append((due[-1] if due else 0) + luck.expovariate(rate) if rate else 0)
    running, answers, ks = [], [], []
    while due or running:
        now = now if running else max(now, due[0])
        decoding = len(running)
        while due and due[0] <= now and len(running) < (concurrency or requests):
            sent = due.popleft()
            running.append({"sent": sent if rate else now, "tokens": 0})
        k = 3 if decoding <= 8 else 1
        now += 0.15 + 0.008 * (decoding * (1 + k) + LENGTHS.prompt * (len(running) - decoding))
        ks.append((now, k))
        for request in running:
            request.setdefault("first", now)
            drafts = k if request["tokens"] else 0
            request["tokens"] += 1 + next((n for n in range(drafts) if luck.random() > chance), drafts)
            if request["tokens"] >= LENGTHS.answer:
                answers.append(
                    Answer(LENGTHS.answer, request["first"] - request["sent"], now - request["sent"])
                )
        running = [request for request in running if request["tokens"] < LENGTHS.answer]
    name = Phase(workload=workload, concurrency=concurrency, rate=rate, requests=requests).label
    figures = Figures.of([PhaseRun(now, answers, [])], LatencyTarget(1, 1))
    return Measurement(name, figures, [chance**n for n in (1, 2, 3)], ks[::20])


def saved(tmp_path, measurements, encoding="utf-8"):
    text = msgspec.json.encode({"version": 1, "measurements": measurements}).decode()
    (tmp_path / "bench.json").write_text(text, encoding)
    return tmp_path / "bench.json"


@pytest.fixture(scope="module")
def levels():
    return [measured(streams) for streams in (1, 2, 4, 8, 16)]


def test_loads_that_were_left_out_are_predicted_within_15_percent(tmp_path, levels):
    rates = [measured(rate=rate) for rate in (0.05, 0.2, 0.4, 0.6)]
    _, checks = calibrate(saved(tmp_path, levels + rates), LENGTHS, 128)
    assert len(checks) == 3 + 2 * len(rates)
    assert [check for check in checks if abs(check.error) > 0.15] == []


def test_another_acceptance_is_predicted_within_15_percent(tmp_path, levels):
    engine, _ = calibrate(saved(tmp_path, levels), LENGTHS, 128)
    assert engine.pace(0, 0.4).per_token_s(0) == pytest.approx(
        measured(1, chance=0.4).figures.per_token_s.p50, rel=0.15
    )


def test_a_result_that_powershell_redirected_reads_the_same(tmp_path, levels):
    plain, wide = (calibrate(saved(tmp_path, levels, name), LENGTHS, 128) for name in ("utf-8", "utf-16"))
    assert plain == wide


def test_one_chance_stands_for_all_positions():
    assert chance_of_acceptance([0.8, 0.64, 0.512]) == pytest.approx(0.8)
    assert chance_of_acceptance([]) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda runs: runs.pop(0), "needs a run at one stream"),
        (lambda runs: runs[1].update(scenario="code, 2 at once"), "measures chat and code"),
        (lambda runs: runs[1]["figures"].update(failures=3), "3 requests of chat, 2 at once failed"),
        (lambda runs: runs[1]["figures"].update(per_token_s=None), "timed no tokens"),
        (lambda runs: runs[1].pop("figures"), "not the result of a benchmark.*figures"),
    ],
)
def test_an_unusable_result_is_refused_with_its_cause(tmp_path, levels, change, message):
    runs = json.loads(msgspec.json.encode(levels))
    change(runs)
    with pytest.raises(UserError, match=message):
        calibrate(saved(tmp_path, runs), LENGTHS, 128)
