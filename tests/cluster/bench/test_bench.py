import json
import subprocess
import sys

import pytest

from cluster.bench.comparison.rivals import Rival, table
from cluster.bench.comparison.suite import check_contests, load_suite
from cluster.bench.components.hostile import hostile_requests
from cluster.bench.figures import Figures, LatencyTarget
from cluster.bench.scenario import scenarios_for
from cluster.bench.traffic import Answer, PhaseRun
from cluster.bench.workloads import load_prompts, workload_names
from configs.errors import UserError
from configs.load.loading import load_fleet
from configs.schema.fleet import Model
from serve.engine.options import engine_options
from tests.endpoint import ONE_THREAD

PROMPTS = [[{"role": "user", "content": text}] for text in ("Hi, Zoë", "Two\nlines")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.jsonl",
            '{"prompt": "Hi, Zoë"}\n{"messages": [{"role": "user", "content": "Two\\nlines"}]}'.encode(),
        ),
        ("a.jsonl", '\ufeff{"Prompt": "Hi, Zoë"}\r\n\r\n"Two\\nlines"\r\n'.encode()),
        ("a.csv", 'id,prompt\n1,"Hi, Zoë"\n2,"Two\nlines"\n'.encode()),
        ("a.CSV", 'My export\r\n\r\n Prompt ;id\r\nHi, Zoë;1\r\n;\r\n"Two\r\nlines";2\r\n'.encode("utf-16")),
        ("a.tsv", 'prompt\tid\nHi, Zoë\t1\n"Two\nlines"\t2\n'.encode()),
    ],
)
def test_prompt_files_read_the_same_however_they_were_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert load_prompts(str(tmp_path / name)) == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '"fine"\n{oops', "a.jsonl:2: expected one JSON value"),
        ("a.jsonl", '{"text": "x"}', "a.jsonl:1: expected a `prompt`"),
        ("a.jsonl", "\n", "holds no prompts"),
        ("a.csv", "question\nx", "no column named `prompt`"),
        ("a.csv", "id,prompt\n1,Hi, you", "a.csv:2: more cells"),
        ("a.csv", 'id,prompt\n1,"Hi\n2,there', "not valid CSV"),
    ],
)
def test_a_bad_prompt_file_is_refused_with_its_line(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=cause):
        load_prompts(str(tmp_path / name))


def test_every_workload_is_crossed_with_every_load():
    assert workload_names() == ["agent", "chat", "code", "code-edit", "maths", "multi-turn"]
    scenarios = scenarios_for(["chat,code"], "1,8", "0.5", "shifting", {"temperature": 0.7, "requests": None})
    assert [each.name for each in scenarios[:3]] == ["chat, 1 at once", "chat, 8 at once", "chat, 0.5/s"]
    assert (len(scenarios), scenarios[1].phases[0].requests) == (7, 16)
    assert {phase.temperature for each in scenarios for phase in each.phases} == {0.7}


@pytest.mark.parametrize("load", ["0", "x", "1.5"])
def test_a_bad_concurrency_is_refused(load):
    with pytest.raises(UserError, match=f"--concurrency {load}"):
        scenarios_for([], load, None, None, {})


def test_goodput_counts_only_answers_within_the_target():
    answers = [Answer(11, 0.5, 1.5), Answer(11, 3.0, 4.0), Answer(2, 0.5, 1.5)]
    figures = Figures.of([PhaseRun(4.0, answers, ["refused"])], LatencyTarget(1.0, 0.2))
    assert (figures.tokens_per_s, figures.goodput_tokens_per_s) == (6.0, 2.75)
    assert (figures.requests, figures.failures, figures.per_token_s.p50) == (4, 1, 0.1)


def test_a_rival_differs_from_us_only_in_who_sets_k():
    model = Model(
        name="m", model="a/b", accelerator="cpu", engine={"seed": 3}, speculation={"drafter": "a/c"}
    )
    ours, (_, theirs) = engine_options(model), Rival.parse("vllm:3").launch(model, {})
    assert {key for key in ours if ours[key] != theirs.get(key)} == {"scheduler_cls", "speculative_config"}
    assert theirs["speculative_config"] == {
        "method": "draft_model",
        "model": "a/c",
        "num_speculative_tokens": 3,
    }


def test_the_table_covers_every_batch_up_to_the_largest_measured():
    assert table({1: 5, 8: 3, 32: 0}) == [(1, 2, 5), (3, 16, 3), (17, 32, 0)]


SUITE = """
contests:
  - {work: {workload: mine.jsonl, concurrency: 2, requests: 4}, against: [None, vllm:3, none]}
  - {work: {workload: mine.jsonl, concurrency: 2, requests: 4}, against: [vllm:3], k: off, repeats: 5}
  - {name: day, trace: shifting, against: [table, vllm:1]}
"""


def suite(folder, text):
    (folder / "mine.jsonl").write_text('"Hi"')
    (folder / "suite.yaml").write_text(text)
    return load_suite(str(folder / "suite.yaml"), 3)


def test_a_suite_gives_each_work_its_own_rivals(tmp_path):
    contests = suite(tmp_path, SUITE)
    assert [(each.name, [*map(str, each.rivals)], each.requests) for each in contests] == [
        ("mine.jsonl, 2 at once", ["none", "vllm:3"], 48),
        ("mine.jsonl, 2 at once, K=0", ["vllm:3"], 40),
        ("day", ["table", "vllm:1"], 312),
    ]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("None", "sglang", "suite.yaml:3.*'sglang' is no rival"),
        ("k: off", "repeat: 1", "suite.yaml:4.*did you mean `repeats`"),
        ("k: off, ", "", "suite.yaml:4.*another contest is called"),
        ("trace: shifting, ", "", "suite.yaml:5.*either `work` or `trace`"),
        ("mine.jsonl", "yours.jsonl", "yours.jsonl: no such file"),
        ("k: off", "k: 16", "K=16' is above max_k"),
        ("k: off", "pool: dead", "pool dead' needs a model with `placement: separate`"),
        ("None", "colocated", "rival colocated needs a model with `placement: separate`"),
        ("vllm:1", "none", "`table` is tuned"),
    ],
)
def test_a_bad_suite_is_refused_before_any_server_starts(tmp_path, old, new, cause):
    with pytest.raises(UserError, match=cause):
        check_contests(load_fleet("cpu-demo").fleet.models[0], suite(tmp_path, SUITE.replace(old, new)))


def test_the_standard_suite_suits_the_demo():
    contests = load_suite("standard", 3)
    check_contests(load_fleet("cpu-demo").fleet.models[0], contests)
    assert {rival.kind for each in contests for rival in each.rivals} == {
        "none",
        "vllm",
        "ngram",
        "table",
        "pinned",
    }


def bench(*words):
    return json.loads(subprocess.check_output([sys.executable, "-m", "cluster", "bench", "--json", *words]))


@pytest.fixture
def cramped(tiny, tmp_path):
    """A fleet with room for four requests. Its template cuts any conversation to the tiny context."""
    engine = {"kv_cache_memory_bytes": "16M", "max_num_seqs": 2}
    engine["chat_template"] = "{{ messages[0].content[:64] }}{{ messages[-1].content[-16:] }}"
    model = {"name": "t", "model": str(tiny / "target"), "engine": engine, "max_queue": 2, "env": ONE_THREAD}
    (tmp_path / "fleet.yaml").write_text(json.dumps({"models": [model]}))
    return tmp_path / "fleet.yaml"


@pytest.mark.engine
@pytest.mark.long
def test_each_request_of_a_flood_is_counted_as_answered_or_refused(cramped):
    flood = bench(cramped, "--overload", "--concurrency=3", "--requests=8", "--repeats=2")["overload"]
    assert (flood["answered"] + flood["refused"], flood["failed"]) == (2 * 10 * 8, 0)
    assert flood["refused"] > 0
    assert len(flood["memory_bytes"]) == 3


@pytest.mark.engine
@pytest.mark.long
def test_a_trace_is_replayed_with_its_own_lengths(cramped, tmp_path):
    (tmp_path / "day.csv").write_text("time_s,prompt_tokens,answer_tokens\n0,80,10\n2,40,30\n4,60,20\n")
    scales = ("--scale-rate=2", "--scale-lengths=0.5", "--repeats=1", f"--plot={tmp_path}/day.png")
    (measured,) = bench(cramped, f"--trace={tmp_path}/day.csv", *scales)["measurements"]
    assert (measured["figures"]["requests"], measured["figures"]["answer_tokens"]) == (3, 10)
    assert (tmp_path / "day.png").exists()


@pytest.mark.engine
@pytest.mark.long
def test_routing_is_paired_with_chance(cramped):
    times = bench(cramped, "--routing", "--concurrency=2", "--max-tokens=4", "--repeats=1")["routing"]
    ratio, routed, at_random = (times[key]["median"] for key in ("ratio", "routed_s", "random_s"))
    assert ratio == pytest.approx(at_random / routed)


@pytest.mark.engine
@pytest.mark.long
def test_a_neighbour_is_timed_beside_every_costly_request(cramped):
    beside = bench(cramped, "--neighbours", "--max-tokens=4", "--repeats=1")["neighbours"]["disturbances"]
    assert len(beside) == len(hostile_requests(256))
    assert all(each["statuses"] and max(each["statuses"]) < 500 for each in beside)


@pytest.mark.engine
@pytest.mark.long
def test_a_comparison_pairs_the_fleet_with_plain_vllm_and_with_itself(tiny, tmp_path):
    engine = {"kv_cache_memory_bytes": "16M", "chat_template": "{{ messages[-1].content }}"}
    model = {"name": "t", "model": str(tiny / "target"), "engine": engine}
    (tmp_path / "fleet.yaml").write_text(
        json.dumps({"models": [model | {"speculation": {"drafter": str(tiny / "drafter")}}]})
    )
    options = (
        "--against",
        "vllm:2,pinned:0",
        "--repeats",
        "2",
        "--max-tokens",
        "8",
        "--plot",
        tmp_path / "p.svg",
    )
    comparison = bench(tmp_path / "fleet.yaml", *options)["comparison"]
    assert [outcome["rival"] for outcome in comparison["outcomes"]] == ["vllm:2", "pinned:0"]
    assert comparison["footprints"].keys() == {"specfleet", "vllm:2"}
    assert "pinned:0" in (tmp_path / "p.svg").read_text()
