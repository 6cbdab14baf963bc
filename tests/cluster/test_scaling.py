import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from autoscale.simulation.deployment import Service
from autoscale.simulation.engine import Lengths
from autoscale.simulation.traces import Trace
from cluster.cli import app
from cluster.scaling.engines import estimated
from cluster.scaling.sizes import facts_of
from configs.checkpoints import Checkpoint
from configs.errors import UserError
from configs.loading import load_fleet, recipe_names
from configs.policy import resolve_policy
from tests.cluster.test_calibration import measured, saved
from tests.configs.published import HUB

TWO_MODELS = "models: [{name: chat, extends: qwen3-8b}, {name: batch, extends: qwen3.6-27b}]"


def run(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in line else result.stdout


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.yaml").write_text(TWO_MODELS)
    (tmp_path / "t.csv").write_text("time,rate\n" + "".join(f"{60 * n},{50 + 10 * n}\n" for n in range(15)))


def test_a_simulation_says_that_it_is_one_in_the_table_the_json_and_the_plot(tmp_path):
    assert run("simulate qwen3-8b --trace t.csv --plot p.svg").startswith("SIMULATED")
    assert "Simulated, not measured" in (tmp_path / "p.svg").read_text()
    result = run("simulate qwen3-8b --trace t.csv --json")
    (figures,) = result["runs"][0]["models"]
    assert result["simulated"]
    assert (figures["requests"], figures["hours"]) == (60 * sum(range(50, 200, 10)), 0.25)
    assert figures["fewest_replicas"] < figures["most_replicas"]


def test_each_model_may_have_a_policy_of_its_own():
    result = run("simulate two.yaml --trace steady --policy cost --policy chat=latency --gpus 64 --json")
    assert [each["per_token_target_ms"] for each in result["runs"][0]["models"]] == [20, 100]


def test_a_separate_drafter_s_gpus_are_in_the_cost(tmp_path):
    (tmp_path / "f.yaml").write_text(
        "models: [{extends: qwen3-8b-eagle3, speculation: {placement: separate}}]"
    )
    (figures,) = run("simulate f.yaml --trace t.csv --json")["runs"][0]["models"]
    assert figures["gpu_hours"] - figures["replica_hours"] == pytest.approx(figures["pool_hours"])
    assert figures["pool_hours"] >= figures["hours"]


def test_a_calibrated_simulation_has_the_measured_speed(tmp_path):
    levels = [measured(streams) for streams in (1, 4, 16)]
    line = f"simulate cpu-demo --calibrate {saved(tmp_path, levels)} --trace steady --rate 0.001"
    (figures,) = run(f"{line} --json")["runs"][0]["models"]
    assert figures["per_token_s"]["p50"] == pytest.approx(levels[0].figures.per_token_s.p50, rel=0.03)
    assert "chat, 4 at once" in run(line)


def test_a_plan_weighs_the_recipe_s_drafters_in_every_placement_that_they_allow():
    plan = run("plan gemma-4-31b --rate 100 --runners-up 99 --json")
    layouts = [plan["best"], *plan["runners_up"]]
    ways = {(each["method"], each["placement"]) for each in layouts}
    assert {(None, None), ("eagle3", "separate"), ("gemma4_mtp", "colocated")} <= ways
    assert ("gemma4_mtp", "separate") not in ways
    assert plan["best"]["gpus"] == min(each["gpus"] for each in layouts)


def test_a_plan_leaves_out_a_tp_that_the_weights_do_not_fit():
    plan = run("plan kimi-k2.5-mi300x --rate 5 --policy throughput --runners-up 99 --json")
    assert {each["tensor_parallel"] for each in (plan["best"], *plan["runners_up"])} == {4, 8}
    assert run("plan kimi-k2.5 --rate 5").startswith("SIMULATED")


def test_every_recipe_has_an_engine_without_the_hub(monkeypatch):
    monkeypatch.delattr(Checkpoint, "model_config")
    models = [load_fleet(name).fleet.models[0] for name in recipe_names() if "mi300x" not in name]
    assert all(estimated(model, Lengths(1000, 300)).max_batch >= 1 for model in models)


@pytest.mark.parametrize("name", ["Qwen/Qwen3-8B", "Qwen/Qwen3-30B-A3B", "moonshotai/Kimi-K2.5"])
def test_sizes_read_from_a_config_agree_with_the_known_ones(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(HUB[name]))
    read, known = (vars(facts_of(Checkpoint(each), 1000).size) for each in (str(tmp_path), name))
    assert read == pytest.approx(known, rel=0.15)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("simulate qwen3-8b --policy latncy", "did you mean `latency`"),
        ("simulate qwen3-8b --policy cost --policy latency", "twice for all models"),
        ("simulate qwen3-8b --trace burst", "did you mean `bursty`"),
        ("simulate qwen3-8b --trace t.csv --rate 3", "drop --rate"),
        ("simulate qwen3-8b --trace shifting --acceptance 0.5", "drop --acceptance"),
        ("simulate qwen3-8b --plot p.gif", "should end in .png"),
        ("simulate qwen3-8b --calibrate t.csv", "not the result of a benchmark"),
        ("simulate qwen3-8b --prompt-tokens 9000000", "do not fit"),
        ("simulate two.yaml --gpus 2", "needs 3"),
        ("simulate two.yaml --against-ray", "choose with --model among chat, batch"),
        ("plan two.yaml --rate 1 --model chta", "did you mean `chat`"),
        ("plan cpu-demo --rate 1", "counts GPUs"),
        ("plan qwen3.6-27b --rate 1 --per-token-ms 0.1", "at best"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(line, message):
    with pytest.raises(UserError, match=message):
        run(line)


@pytest.mark.parametrize("option", ["--rate 0", "--rate nan", "--rate inf", "--acceptance nan"])
def test_a_number_that_makes_no_sense_is_refused(option):
    assert CliRunner().invoke(app, f"simulate qwen3-8b {option}".split()).exit_code == 2


def test_simulating_and_planning_import_no_engine():
    script = (
        "import sys; from cluster.cli import app\n"
        "for line in ('simulate qwen3-8b --trace steady', 'plan qwen3.6-27b --rate 5'):\n"
        "    app(line.split(), standalone_mode=False)\n"
        "print({'vllm', 'torch', 'ray', 'matplotlib'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")


def test_ray_s_default_policy_keeps_its_delays_on_simulated_time():
    from cluster.scaling.ray_default import under_ray_default

    engine = estimated(load_fleet("qwen3-8b").fleet.models[0], Lengths(1000, 300))
    service = Service("chat", engine, 1, resolve_policy("latency"), Trace(np.full(100, 200.0)))
    ready = under_ray_default(service, {"target_ongoing_requests": 1000, "downscale_delay_s": 300}, 0).ready
    assert ready[30] == ready[0] > ready[31]


def test_ray_s_wrapper_carries_the_policy_s_memory_and_adds_no_delay_of_its_own():
    from ray.serve.autoscaling_policy import _apply_autoscaling_config
    from ray.serve.config import AutoscalingConfig, AutoscalingContext

    from autoscale.replicas import Memory, Replicas, Report, decide

    @_apply_autoscaling_config
    def custom(context):
        memory = context.policy_state.get("memory", Memory())
        replicas = Replicas(context.target_num_replicas, context.current_num_replicas)
        idle = Report(0, 0, 0, 0, 0, 0, 0)
        decision = decide(resolve_policy("cost"), memory, context.current_time, replicas, idle)
        return decision.replicas, {"memory": decision.memory}

    config = AutoscalingConfig(min_replicas=0, max_replicas=8, upscale_delay_s=0, downscale_delay_s=0)
    count, state, counts = 3, {}, []
    for now_s in (0, 290, 300, 301):
        arguments = (
            None,
            "",
            None,
            count,
            count,
            [],
            0,
            0,
            None,
            None,
            0,
            8,
            state,
            None,
            None,
            now_s,
            config,
        )
        count, state = custom(AutoscalingContext(*arguments))
        counts.append(count)
    assert counts == [3, 3, 1, 0]  # Serve itself goes to zero only from one.


def test_a_contest_brings_both_policies_to_the_goal():
    contest = run("simulate qwen3-8b --trace t.csv --against-ray --json")["runs"][0]["against_ray"]
    ours, theirs = contest["ours"], contest["ray_default"]
    assert min(ours["attainment"], theirs["attainment"]) >= 0.99
    assert contest["ideal_replica_hours"] < min(ours["replica_hours"], theirs["replica_hours"])
    assert theirs["replica_hours"] <= contest["ray_default_target_only"]["replica_hours"]
    assert contest["saving"] == 1 - ours["replica_hours"] / theirs["replica_hours"]
