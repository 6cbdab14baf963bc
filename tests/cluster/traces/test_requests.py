"""Traces with a row for each request, in the layouts that are published, and in our own log's."""

import json
import random
from datetime import UTC, datetime, timedelta

import msgspec
import numpy as np
import pytest
from typer.testing import CliRunner

from autoscale.simulation.engine import Lengths
from autoscale.simulation.traces import TICK_S
from cluster.bench.scenario import Scales, scenarios_for
from cluster.cli import app
from cluster.traces.reading import load_traces
from cluster.traces.requests import load_requests
from configs.errors import UserError
from serve.protocol.reports import LoggedRequest

ROWS = [(0, 1200, 40), (1.5, 300, 100), (64.25, 600, 10)]
NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)


def at(seconds):
    return NOON + timedelta(seconds=seconds)


def logged(seconds, prompt, answer, model="chat", status=200, took=100.0):
    line = LoggedRequest(
        "id",
        at(seconds + took).isoformat(),
        "/v1/completions",
        model,
        "",
        status,
        took,
        [],
        0,
        0,
        prompt,
        0,
        answer,
    )
    return msgspec.json.encode(line).decode()


LAYOUTS = {
    "Azure": ["TIMESTAMP,ContextTokens,GeneratedTokens", *(f"{at(t):%F %T.%f}0,{p},{a}" for t, p, a in ROWS)],
    "BurstGPT": [
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type",
        *(f"{t + 5},ChatGPT,{p},{a},{p + a},API log" for t, p, a in ROWS),
    ],
    "Mooncake": [
        json.dumps({"timestamp": int(1000 * t), "input_length": p, "output_length": a, "hash_ids": [1]})
        for t, p, a in ROWS
    ],
    "a spreadsheet": [
        "Last week",
        "Time;Prompt tokens;Answer tokens",
        "0;1200,0;40",
        "",
        "1,5;300;100",
        "64,25;600;10",
        ";;",
    ],
    "Unix milliseconds": [
        "time\tinput_tokens\toutput_tokens",
        *(f"{at(t).timestamp() * 1000:.0f}\t{p}\t{a}" for t, p, a in ROWS),
    ],
    "our log": [
        logged(*ROWS[2], took=1),
        logged(*ROWS[0]),
        logged(9, 0, 0, status=400),
        logged(*ROWS[1]),
        '{"id":"cut sh',
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_every_layout_gives_the_same_requests(tmp_path, layout, encoding, newline):
    (file := tmp_path / "trace").write_text("\n".join(LAYOUTS[layout]), encoding, newline=newline)
    found = load_requests(file)
    np.testing.assert_allclose(
        np.column_stack([found.times_s, found.prompt_tokens, found.answer_tokens]), ROWS
    )
    (trace,) = load_traces(file, ["chat"])
    assert (trace.lengths, trace.requests_per_s.sum() * TICK_S) == (Lengths(700, 50), pytest.approx(3))


def test_a_folder_of_logs_is_divided_by_model_and_refused_requests_count_as_load(tmp_path):
    (tmp_path / "requests-a.jsonl").write_text(f"{logged(0, 10, 20)}\n{logged(30, 500, 5, 'other')}\n")
    (tmp_path / "requests-b.jsonl.1").write_text(f"{logged(20, 0, 0, status=429)}\n")
    chat, other = load_traces(tmp_path, ["chat", "other"])
    assert (chat.lengths, other.lengths, chat.start) == (Lengths(10, 20), Lengths(500, 5), NOON)
    assert [round(each.requests_per_s.sum() * TICK_S) for each in (chat, other)] == [2, 1]


def test_of_a_long_trace_the_busiest_month_is_used(tmp_path):
    days = [0, 50, 50.1, 60, 79, 120]
    (file := tmp_path / "long.csv").write_text(
        "time,prompt_tokens,answer_tokens\n" + "".join(f"{86_400 * day},9,9\n" for day in days)
    )
    assert round(load_traces(file, ["chat"])[0].requests_per_s.sum() * TICK_S) == 4


@pytest.mark.parametrize(
    ("row", "cause"),
    [("2,many,5", "`tokens`"), ("2,5", "lacks a cell"), ("nan,5,5", "out of range"), ("2,-5,5", "`tokens`")],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, cause):
    (file := tmp_path / "bad.csv").write_text(f"time,prompt_tokens,answer_tokens\n1,5,5\n{row}\n")
    with pytest.raises(UserError, match=f"bad.csv:3: .*{cause}"):
        load_requests(file)


def test_bench_replays_a_trace_at_its_own_times_and_scales_it(tmp_path):
    (file := tmp_path / "azure.csv").write_text("\n".join(LAYOUTS["Azure"]))
    (scenario,) = scenarios_for([], None, None, str(file), {"requests": 2}, Scales(rate=3, lengths=0.1))
    assert scenario.phases[0].schedule == ((0, 120, 4), (0.5, 30, 10))


def test_plan_sizes_for_the_busiest_minutes_and_simulate_takes_the_lengths(tmp_path):
    chance = random.Random(0)
    times = [chance.uniform(0, 3600) for _ in range(3600)] + [chance.uniform(1200, 1800) for _ in range(5400)]
    (file := tmp_path / "hour.csv").write_text(
        "time,prompt_tokens,answer_tokens\n" + "".join(f"{t},800,90\n" for t in times)
    )
    planned, simulated = (
        json.loads(CliRunner().invoke(app, [command, "qwen3-8b", "--trace", str(file), "--json"]).stdout)
        for command in ("plan", "simulate")
    )
    assert planned["lengths"] == simulated["lengths"] == {"prompt": 800, "answer": 90}
    assert planned["requests_per_s"] == pytest.approx(10, rel=0.05)
    assert simulated["runs"][0]["models"][0]["requests"] == len(times)
