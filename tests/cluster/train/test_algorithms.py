"""A tiny target's answers, each algorithm trained on them, and each head in vLLM. `drive.py` runs those."""

import json
import os
import subprocess
import sys
from statistics import fmean

import pytest
import yaml

from cluster.train.algorithms import ALGORITHMS
from cluster.train.run import Answers, Folder, TrainingOutcome, read
from configs.checks.preflight import check_file
from configs.schema.fleet import Model
from serve.engine.options import engine_environment
from tests.heads import own_choices
from tests.v2_on_cpu.environment import ROOT, V2_ENV

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def driven(place):
    for runner, env in (("V1", {}), ("V2", V2_ENV)):
        model = Model(name="tiny", model="a/b", accelerator="cpu", env=env | {"VLLM_HOST_IP": "127.0.0.1"})
        done = subprocess.run(
            [sys.executable, "-m", "tests.cluster.train.drive", place, runner],
            env=os.environ | engine_environment(model),
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-4000:]
    return place


def losses(place, name):
    return read(Folder(place / name).outcome, TrainingOutcome).losses


def test_a_killed_run_resumes_and_goes_as_an_unbroken_one(driven):
    outcome = read(Folder(driven / "killed").outcome, TrainingOutcome)
    assert 0 < outcome.resumed_at < len(outcome.losses)
    assert outcome.losses == pytest.approx(losses(driven, "eagle3"), rel=0.02)


def test_the_heads_folder_holds_only_the_head(driven):
    assert {path.name for path in (driven / "eagle3").iterdir()} == {
        "config.json",
        "model.safetensors",
        "training.json",
    }


def test_a_prompt_that_is_too_long_is_counted_and_left_out(driven):
    outcome = read(Folder(driven / "eagle3").outcome, TrainingOutcome)
    assert (outcome.prompts, outcome.too_long) == (26, 1)


@pytest.mark.parametrize("run", ["eagle3", "answered-again"], ids=["V1", "V2"])
def test_the_answers_and_hidden_states_are_the_targets_own(driven, run):
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    folder, target = Folder(driven / run), AutoModelForCausalLM.from_pretrained(driven / "target")
    target.model.norm, norm = torch.nn.Identity(), target.model.norm
    for sample in read(folder.answers, Answers).samples:
        stored = load_file(folder.sample(sample.number))
        with torch.no_grad():
            layers = target.model(stored["token_ids"][None], output_hidden_states=True).hidden_states
            best = target.lm_head(norm(layers[-1]))[0, sample.prompt_tokens - 1 : -1].argmax(-1)
        assert stored["token_ids"][sample.prompt_tokens :].tolist() == best.tolist()
        expected = torch.stack(layers[1:], dim=2)[0]
        torch.testing.assert_close(stored["hidden_states"].float(), expected, rtol=0.01, atol=0.01)


def test_only_the_missing_answers_are_written_again(driven):
    before, after = (Folder(driven / run).samples for run in ("eagle3", "answered-again"))
    assert sum(path.stat().st_mtime != (after / path.name).stat().st_mtime for path in before.iterdir()) == 2


@pytest.mark.parametrize("method", ALGORITHMS)
def test_a_few_steps_lower_the_loss(driven, method):
    assert fmean(losses(driven, method)[-3:]) < 0.95 * fmean(losses(driven, method)[:2])


@pytest.mark.parametrize("method", ALGORITHMS)
def test_plain_vllm_drafts_with_the_head_and_keeps_the_targets_text(driven, method):
    found = json.loads((driven / f"{method}.json").read_text())
    ((tokens, _),) = own_choices(driven / "target", [(found["prompt"], found["output"])])
    assert found["output"] == tokens
    assert found["drafted"] > 0


@pytest.mark.parametrize("head", [*ALGORITHMS, "untrained", "tuned", "tuned-block"])
def test_the_head_passes_the_preflight(driven, head):
    model = {
        "name": "tiny",
        "model": "./target",
        "accelerator": "gpu",
        "speculation": {"drafter": f"./{head}"},
    }
    (driven / "served.yaml").write_text(yaml.safe_dump({"models": [model]}))
    findings = check_file(driven / "served.yaml")
    assert (findings.problems, findings.warnings) == ([], [])


@pytest.mark.parametrize(("tuned", "parent"), [("tuned", "eagle3"), ("tuned-block", "dspark")])
def test_fine_tuning_begins_where_the_head_had_come(driven, tuned, parent):
    first, *_, last = losses(driven, parent)
    assert losses(driven, tuned)[0] < (first + last) / 2
