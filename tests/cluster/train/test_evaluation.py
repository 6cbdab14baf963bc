"""Who is compared on what, and who is recommended. A simulated clock stands in for the servers here."""

import contextlib
import json
import shutil
from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

from cluster.bench.comparison import pairs
from cluster.bench.figures import Spread
from cluster.bench.traffic import Answer, PhaseRun
from cluster.cli import app
from cluster.train.evaluation import scoring
from cluster.train.evaluation.verdict import Score, recommended
from cluster.train.prompts import read_workloads
from configs.errors import UserError
from configs.schema.fleet import Speculation


def evaluate(file, *words):
    return CliRunner().invoke(app, ["evaluate", *map(str, (file, *words))], catch_exceptions=False).stdout


@pytest.fixture
def speeds(monkeypatch):
    """Tokens a second by method, for fleets that are never started."""
    by_method = {}

    @contextlib.contextmanager
    def serving(model):
        method = model.speculation and model.speculation.method
        yield SimpleNamespace(url=method, frozen=contextlib.nullcontext)

    async def send(endpoint, scenario, repeat, _on_answer):
        return [PhaseRun(1.0, [Answer(by_method[endpoint.url][repeat], 0, 1)], []) for _ in scenario.phases]

    monkeypatch.setattr(scoring, "_serving", serving)
    monkeypatch.setattr(scoring, "owning_descendants", contextlib.nullcontext)
    monkeypatch.setattr(scoring.host, "require_memory", lambda _: None)
    monkeypatch.setattr(pairs, "send", send)
    monkeypatch.setattr(pairs, "THAW_S", 0)
    monkeypatch.setattr(pairs.FleetClient, "set_k", lambda *_: None)
    return by_method


@pytest.fixture
def drafter(place, tmp_path):
    """It was trained on all of the prompts but four."""
    folder = shutil.copytree(place / "target", tmp_path / "[red]: drafter")
    (prompts,) = read_workloads([str(place / "sums.jsonl")]).values()
    (folder / "trained-on.txt").write_text("\n".join(list(prompts)[4:]))
    return folder


def options(place, drafter):
    drafters = ["--drafter", drafter, "--drafter", "ngram"]
    return [place / "fleet.yaml", *drafters, "--prompts", place / "sums.jsonl", "--only=speed", "--repeats=3"]


def test_each_is_paired_with_the_present_setup_on_prompts_that_none_was_trained_on(place, drafter, speeds):
    speeds |= {None: [10, 20, 40], "draft_model": [12, 26, 56], "ngram": [20, 40, 36]}
    report = json.loads(evaluate(*options(place, drafter), "--json"))
    assert (report["prompts"], report["left_out_as_trained_on"]) == ({"sums": 4}, 26)
    assert [(each["name"], each["ratio"], each["verdict"]) for each in report["drafters"]] == [
        ("no speculation", None, "the present setup"),
        (str(drafter), {"median": 1.3, "low": 1.2, "high": 1.4}, "faster"),
        ("ngram", {"median": 2.0, "low": 0.9, "high": 2.0}, "not shown to be faster"),
    ]
    assert report["recommended"] == str(drafter)


def test_the_printed_lines_name_the_winner_in_a_fleet_file(place, drafter, speeds):
    speeds |= {None: [10] * 3, "draft_model": [30] * 3, "ngram": [20] * 3}
    lines = evaluate(*options(place, drafter)).partition("these lines:")[2]
    assert Speculation(**yaml.safe_load(lines)["speculation"]).drafter == str(drafter)


def test_the_present_setup_is_kept_if_nothing_beats_it(place, drafter, speeds):
    speeds |= {None: [10] * 3, "draft_model": [9] * 3, "ngram": [10] * 3}
    printed = evaluate(*options(place, drafter))
    assert "slower" in printed
    assert "Keep it: no speculation" in printed


def test_no_speculation_can_win():
    scores = [Score("old", {}, present=True), Score("none", None, ratio=Spread(1.2, 1.1, 1.3))]
    assert recommended(scores) is scores[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name one with --drafter"),
        (["--drafter", "ngram"], "give --prompts"),
        (["--drafter", "mtp"], "--drafter mtp: .*has no MTP layers"),
        (["--drafter", " "], "expected a hub name or a folder"),
    ],
)
def test_a_mistake_is_refused_before_any_server_starts(place, words, cause):
    with pytest.raises(UserError, match=cause):
        evaluate(place / "fleet.yaml", *words)
