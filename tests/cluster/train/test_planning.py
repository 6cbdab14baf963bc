"""All that `train` decides and refuses before anything starts."""

import json
import random
import shutil
import socket
from collections import namedtuple

import pytest
from typer.testing import CliRunner

from cluster.cli import app
from cluster.train.driver import resuming, training
from cluster.train.driver.planning import Choices
from cluster.train.prompts import read_workloads, split
from cluster.train.subject import Subject
from configs.errors import UserError
from tests.cluster.train.tiny import PROMPTS


def train(place, out, *words):
    given = ["train", place / "fleet.yaml", "--prompts", place / "sums.jsonl", "--out", out, *words]
    return CliRunner().invoke(app, list(map(str, given)), catch_exceptions=False, env={"RAY_ADDRESS": None})


def prepared(place, out, **choices):
    subject = Subject.load(str(place / "fleet.yaml"), None)
    return training.prepare(
        subject, [str(place / "sums.jsonl")], out, Choices(**{"method": "eagle3"} | choices)
    )


def begun(place, out):
    run = prepared(place, out)
    return resuming.claimed(run.folder, run.plan, run.prompts, run.seen, None)


def test_the_same_prompts_are_held_out_however_they_are_ordered_repeated_and_saved(place, tmp_path):
    mixed = random.Random(0).sample([*PROMPTS, *(f"  {each.upper()} " for each in PROMPTS)], 2 * len(PROMPTS))
    rows = "".join(f"{number};{prompt}\r\n" for number, prompt in enumerate(mixed))
    (tmp_path / "sums.csv").write_text(f"Export\r\nid;Prompt\r\n{rows}", encoding="utf-16")
    clean, saved = (split(read_workloads([str(each)]), set()) for each in (place / "sums.jsonl", tmp_path))
    assert (len(clean.training), len(clean.held_out["sums"])) == (27, 3)
    assert (list(saved.training), list(saved.held_out["sums"])) == (
        list(clean.training),
        list(clean.held_out["sums"]),
    )


def test_what_one_file_holds_out_no_other_file_trains_on(place, tmp_path):
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, [*PROMPTS, *map(str, range(300))])))
    both = split(read_workloads([str(place / "sums.jsonl"), str(tmp_path / "sums.jsonl")]), set())
    assert list(both.held_out) == ["sums", "sums-2"]
    assert not both.training.keys() & {*both.held_out["sums"], *both.held_out["sums-2"]}


def test_what_a_parent_was_trained_on_is_never_held_out(place):
    workloads = read_workloads([str(place / "sums.jsonl")])
    seen = set(split(workloads, set()).held_out["sums"])
    assert seen <= split(workloads, seen).training.keys()


def test_a_logged_answer_is_left_for_the_target_to_write(tmp_path):
    question = {"role": "user", "content": "Hi"}
    (tmp_path / "log.jsonl").write_text(json.dumps([question, {"role": "Assistant", "content": "Hello"}]))
    assert list(read_workloads([str(tmp_path / "log.jsonl")])["log"].values()) == [[question]]


def test_the_starter_prompts_are_three_workloads():
    starter = read_workloads(["starter"])
    assert {name: len(prompts) for name, prompts in starter.items()} == {
        "chat": 249,
        "code": 160,
        "maths": 110,
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (
            '[{"role": "user", "content": [{"type": "image_url"}]}]',
            "prompt 1 holds something other than text",
        ),
        ('[{"role": "assistant", "content": "Hello"}]', "only the assistant's turns"),
        ('"\\ud83d"', "half of a Unicode character"),
    ],
)
def test_a_prompt_that_cannot_be_answered_is_named(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(line)
    with pytest.raises(UserError, match=cause):
        read_workloads([str(tmp_path / "a.jsonl")])


def test_a_dry_run_estimates_the_disk_and_writes_nothing(place, tmp_path):
    plan = json.loads(train(place, tmp_path / "head", "--method", "P-EAGLE", "--dry-run", "--json").stdout)
    assert (plan["recipe"]["method"], plan["prompts"], plan["held_out"]) == ("peagle", 27, {"sums": 3})
    full_answers = 27 * plan["recipe"]["max_tokens"] * 4 * 128 * 2
    assert full_answers < plan["disk"]["hidden_states"] < 2 * full_answers
    assert not (tmp_path / "head").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "give --method"),
        (["--method", "mtp"], "cannot be trained"),
        (["--method", "eagle3", "--lr", "nan"], "--lr is nan"),
        (["--method", "eagle3", "--model", "other"], "choose with --model among tiny"),
        (["--method", "eagle3", "--prompts", "absent.csv"], "absent.csv: no such file"),
        (["--method", "eagle3", "--reuse", "absent"], "holds no finished answers"),
        (["--method", "eagle3", "--address", "http://127.0.0.1:8265"], "HOST:PORT"),
        (["--from", "./absent"], "--from ./absent: the folder .* does not exist"),
    ],
)
def test_a_mistake_is_refused_at_once(place, tmp_path, words, cause):
    with pytest.raises(UserError, match=cause):
        train(place, tmp_path / "head", *words)


def test_a_cluster_that_is_down_is_named_before_anything_is_written(place, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="not in a cluster of yours"):
            train(place, tmp_path, "--method=eagle3", f"--address=127.0.0.1:{closed.getsockname()[1]}")
    assert not list(tmp_path.iterdir())


def test_a_whole_model_cannot_be_fine_tuned(place, tmp_path):
    with pytest.raises(UserError, match="is a drafter for draft_model"):
        train(place, tmp_path, "--from", place / "target")


def test_a_full_disk_is_refused_before_anything_is_written(place, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**6))
    with pytest.raises(UserError, match=r"not enough disk.* 1 MB free"):
        train(place, tmp_path, "--method", "eagle3")
    assert not list(tmp_path.iterdir())


def test_a_folder_of_other_files_is_left_alone(place):
    with pytest.raises(UserError, match="holds other files"):
        prepared(place, place / "target")


def test_an_option_is_fixed_once_stored_work_depends_on_it(place, tmp_path):
    with begun(place, tmp_path):
        folder = prepared(place, tmp_path, max_tokens=50).folder
    folder.samples.mkdir()
    folder.sample(0).touch()
    prepared(place, tmp_path, lr=0.1)
    with pytest.raises(UserError, match="holds a run with --max-tokens 160"):
        prepared(place, tmp_path, max_tokens=50)
    folder.state.touch()
    assert prepared(place, tmp_path, steps=99).plan.steps == 99
    with pytest.raises(UserError, match=r"holds a run with --lr 0\.002"):
        prepared(place, tmp_path, lr=0.1)


def test_two_commands_cannot_share_a_folder(place, tmp_path):
    with begun(place, tmp_path), pytest.raises(UserError, match="is at work"), begun(place, tmp_path):
        pass
