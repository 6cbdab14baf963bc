"""Memory, predictions and learning in a real fleet. The tests run in order, on one history."""

import json
import os
import subprocess
import sys
import time

import openai
import psutil
import pytest
from safetensors.torch import load_file, save_file

from serve.replica.deployment import SYNC_PERIOD_S
from tests.cluster.train import tiny as training
from tests.endpoint import ONE_THREAD, eventually, serving
from tests.parity import COMPLETIONS, ENGINE, outcomes, text
from tests.serve.failover.checkpoint import build_chatty
from tests.v2_on_cpu.environment import V2_ENV

pytestmark = pytest.mark.engine

LETTERS = {"allowed_token_ids": list(range(64, 68)), "temperature": 0, "max_tokens": 24}
"""The drafter seldom guesses one of so few tokens until it has learned to."""
TRAFFIC = [LETTERS | {"prompt": f"ask {text(seed, 6)}"} for seed in range(96)]


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    root = build_chatty(tiny, tmp_path_factory.mktemp("learning"))
    keys = [
        {"name": "ops", "key": "ops", "may": "generate, metrics, steer", "learn": True},
        {"name": "shy", "key": "shy"},
    ]
    (root / "keys.yaml").write_text(json.dumps({"keys": keys}))
    learning = {"memory": True, "learn": {"dir": str(root / "learned"), "every_hours": 0}}
    speculation = {"drafter": str(root / "drafter"), "max_k": 3} | learning
    return {
        "name": "chat",
        "model": str(root / "target"),
        "engine": ENGINE,
        "env": ONE_THREAD,
        "speculation": speculation,
    }


def started(model):
    return serving(model, flags=("--keys", model["model"].replace("target", "keys.yaml")))


@pytest.fixture(scope="module")
def fleet(model):
    with started(model) as endpoint:
        endpoint.http.headers["x-api-key"] = "ops"
        yield endpoint


def learn(fleet, *flags):
    command = [sys.executable, "-m", "cluster", "learn", "--url", fleet.server.url, *flags]
    return psutil.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"SPECFLEET_API_KEY": "ops"}
    )


def result(process):
    return json.loads(process.communicate()[0])


def answers_and_acceptance(fleet):
    fleet.set_k(1)
    with fleet.counting() as counts:
        answers = [each for start in (0, 48) for each in outcomes(fleet, TRAFFIC[start : start + 48])]
    return answers, counts["accepted_tokens"][0] / counts["drafted_tokens"][0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prediction_changes_no_text_and_is_counted_in_usage(fleet, stream):
    client = openai.OpenAI(base_url=f"{fleet.server.url}/v1", api_key="shy", max_retries=0)
    asked = {"model": "chat", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 60, "seed": 1}
    asked["extra_body"] = {"allowed_token_ids": list(range(64, 90))}
    said = client.chat.completions.create(**asked).choices[0].message.content
    asked["prediction"] = {
        "type": "content",
        "content": [{"type": "text", "text": f"{said[:30]}12345{said[30:]}"}],
    }
    if stream:
        *chunks, answer = client.chat.completions.create(
            **asked, stream=True, stream_options={"include_usage": True}
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == said
    else:
        answer = client.chat.completions.create(**asked)
        assert answer.choices[0].message.content == said
    details = answer.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (60, 5)


@pytest.mark.parametrize(
    "prediction", ["text", {"type": "content"}, {"type": "content", "content": "a" * 257}]
)
def test_a_malformed_prediction_is_refused_by_name(fleet, prediction):
    answer = fleet.post(COMPLETIONS, prompt="a", prediction=prediction)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "prediction")


def test_an_answer_drafts_only_for_its_own_key_salt_and_user(fleet):
    asked = {
        "prompt": "once upon",
        "max_tokens": 100,
        "seed": 2,
        "temperature": 2,
        "ignore_eos": True,
        "store": False,
    }

    def copied(key, **more):
        with fleet.counting() as counts:
            fleet.http.post(COMPLETIONS, json=asked | more, headers={"x-api-key": key}).raise_for_status()
        return counts["lookup_accepted_tokens"] > 30

    others = [copied("ops"), copied("shy"), copied("ops", user="a"), copied("ops", cache_salt="a")]
    assert [*others, copied("ops", safety_identifier="a")] == [False] * 5
    assert any(copied("ops", user="a") for _ in range(5))


def test_nothing_is_kept_of_a_key_that_does_not_allow_it_or_with_store_false(fleet):
    state = result(learn(fleet, "--json"))
    assert (state["samples"], state["rounds"][-1]["outcome"]) == (0, "failed")
    assert "too little traffic" in state["rounds"][-1]["note"]


def test_a_killed_trainer_costs_nothing_and_the_next_round_is_promoted_without_a_reload(fleet, model):
    def trainers():
        return [each for each in fleet.server.processes() if "cluster.train.stage" in words(each)]

    replica = fleet.replica()["replica"]
    expected, before = answers_and_acceptance(fleet)
    eventually(lambda: fleet.replica()["learning"]["samples"] >= 48)
    asking = learn(fleet, "--json")
    eventually(trainers, 300)[0].kill()
    assert "killed" in result(asking)["rounds"][-1]["note"]
    asking = learn(fleet, "--json")
    while asking.poll() is None:
        assert outcomes(fleet, TRAFFIC[:1]) == expected[:1]
        time.sleep(1)  # The trainer gets only idle cores.
    state = result(asking)
    assert (state["round"], state["rounds"][-1]["outcome"]) == (3, "promoted")
    answers, after = answers_and_acceptance(fleet)
    assert (answers, fleet.replica()["replica"]) == (expected, replica)
    assert after > before + 0.05
    assert fleet.metric("specfleet_learning_gain") == pytest.approx(state["gain"])


@pytest.mark.long
def test_a_tuned_drafter_survives_a_restart(fleet, model):
    _, tuned = answers_and_acceptance(fleet)
    with started(model) as again:
        again.http.headers["x-api-key"] = "ops"
        eventually(lambda: again.replica()["learning"]["round"] == 3)
        assert answers_and_acceptance(again)[1] == pytest.approx(tuned, abs=0.01)


def test_an_operator_rolls_back(fleet):
    _, tuned = answers_and_acceptance(fleet)
    assert "rolled back: an operator" in learn(fleet, "--roll-back").communicate()[0]
    assert answers_and_acceptance(fleet)[1] < tuned - 0.05


def test_a_candidate_that_is_worse_on_later_traffic_is_refused(fleet):
    time.sleep(2 * SYNC_PERIOD_S)  # The replica writes the last test's samples.
    kept = fleet.replica()["learning"]["samples"]
    outcomes(
        fleet,
        [
            {"prompt": text(seed, 9), "temperature": 0, "max_tokens": 24, "ignore_eos": True}
            for seed in range(20)
        ],
    )
    eventually(lambda: fleet.replica()["learning"]["samples"] >= kept + 20)
    state = result(learn(fleet, "--json"))
    before, after = state["rounds"][-1]["held_out"]
    assert (state["round"], state["rounds"][-1]["outcome"], after < before) == (0, "refused", True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("method", "setup", "requests"),
    [("eagle3", {"env": ONE_THREAD | V2_ENV}, 48), ("dflash", {"tensor_parallel": 2}, 240)],
)
def test_a_head_is_tuned_on_v2_and_at_tp_2(tiny, tmp_path, method, setup, requests):
    training.build_target(tmp_path / "target", tiny / "target")
    with_four_words(tmp_path / "target/model.safetensors")
    model = {"name": "chat", "model": str(tmp_path / "target"), "engine": training.ENGINE, "env": ONE_THREAD}
    (tmp_path / "fleet.yaml").write_text(json.dumps({"models": [model]}))
    (tmp_path / "sums.jsonl").write_text(
        "".join(json.dumps({"prompt": each}) + "\n" for each in training.PROMPTS)
    )
    options = [
        "--method",
        method,
        "--prompts",
        "sums.jsonl",
        "--out",
        "head",
        *training.flags(steps=0, vocabulary=256),
    ]
    subprocess.run(
        [sys.executable, "-m", "cluster", "train", "fleet.yaml", *options], cwd=tmp_path, check=True
    )
    speculation = {
        "drafter": str(tmp_path / "head"),
        "k": 1,
        "max_k": 3,
        "learn": {"dir": str(tmp_path / "learned")},
    }
    traffic = [
        {"prompt": f"ask {text(seed, 2)}", "temperature": 0, "max_tokens": 40, "ignore_eos": True}
        for seed in range(requests)
    ]
    with serving(model | setup | {"speculation": speculation, "max_queue": requests}) as fleet:
        with fleet.counting() as before:
            expected = outcomes(fleet, traffic)
        eventually(lambda: fleet.replica()["learning"]["samples"] >= 0.8 * requests)  # 10 a second at most.
        process = learn(fleet, "--json")
        # A round's few small steps suit a trained head. This one is given more, while the target answers.
        (file,) = eventually(lambda: list(tmp_path.glob("learned/**/plan.json")), 60)
        plan = json.loads(file.read_text())
        file.write_text(json.dumps(plan | {"steps": 120, "recipe": plan["recipe"] | {"lr": 0.005}}))
        state = result(process)
        assert state["rounds"][-1]["outcome"] == "promoted", state
        with fleet.counting() as after:
            assert outcomes(fleet, traffic) == expected
    assert after["accepted_tokens"][0] > before["accepted_tokens"][0]


def with_four_words(file):
    """A head can learn such a target from a few answers."""
    weights = load_file(file)
    for others in (slice(64), slice(68, None)):
        weights["lm_head.weight"][others] = 0
    weights["lm_head.weight"] *= 5
    save_file(weights, file, {"format": "pt"})


def words(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []
