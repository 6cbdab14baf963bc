import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from autoscale.simulation.deployment import Service
from autoscale.simulation.engine import Lengths
from autoscale.simulation.traces import TrafficTrace
from cluster.cli import app
from cluster.simulate import limits
from cluster.simulate.engines import estimated
from cluster.simulate.sizes import checkpoint_sizes, known_context
from configs.errors import UserError
from configs.load.catalogue import recipe_names
from configs.load.loading import load_fleet
from configs.models.checkpoints import Checkpoint
from configs.models.model_config import ModelConfig
from configs.schema.policy import resolve_policy
from tests.cluster.simulate.test_calibration import measured, saved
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


@pytest.mark.parametrize(("recorded", "simulated"), [(200.2, 200), (None, 64)])
def test_a_calibrated_simulation_has_the_benchmark_s_length_of_answers(tmp_path, recorded, simulated):
    result = saved(tmp_path, [measured(streams) for streams in (1, 4)])
    field = f',"answer_tokens":{recorded}' if recorded else ""
    result.write_text(result.read_text().replace(',"answer_tokens":64.0', field))
    assert run(f"simulate cpu-demo --calibrate {result} --json")["lengths"]["answer"] == simulated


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


@pytest.mark.parametrize("has_configs", [False, True])
def test_every_recipe_can_serve_the_default_request(monkeypatch, has_configs):
    configs = {name: ModelConfig.of(values, name) for name, values in HUB.items() if has_configs}
    monkeypatch.setattr(limits, "read_configs", lambda wanted, _: {c: configs.get(c.name) for c in wanted})
    setups = limits.setups_of([load_fleet(name).fleet.models[0] for name in recipe_names()])
    assert [text for setup in setups for text in limits.estimate_problems(setup, Lengths(1000, 300))] == []


def test_the_known_contexts_are_the_configs():
    contexts = {name: context for name in HUB if (context := known_context(Checkpoint(name)))}
    assert len(contexts) >= 12
    assert contexts == {name: ModelConfig.of(HUB[name]).count("max_position_embeddings") for name in contexts}


def test_every_recipe_has_an_engine_without_the_hub(monkeypatch):
    monkeypatch.delattr(Checkpoint, "model_config")
    models = [load_fleet(name).fleet.models[0] for name in recipe_names() if "mi300x" not in name]
    assert all(estimated(model, Lengths(1000, 300)).max_batch >= 1 for model in models)


@pytest.mark.parametrize("name", ["Qwen/Qwen3-8B", "Qwen/Qwen3-30B-A3B", "moonshotai/Kimi-K2.5"])
def test_sizes_read_from_a_config_agree_with_the_known_ones(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(HUB[name]))
    read, known = (vars(checkpoint_sizes(Checkpoint(each), 1000).size) for each in (str(tmp_path), name))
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


def fleet_with(tmp_path, keys):
    (tmp_path / "f.yaml").write_text(f"models: [{{name: chat, {keys}}}]")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/config.json").write_text(json.dumps(HUB["Qwen/Qwen3-8B"]))


@pytest.mark.parametrize("command", ["plan f.yaml --rate 10", "simulate f.yaml --trace steady"])
@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ("extends: qwen3-8b", "--prompt-tokens 12000", "12,300 tokens do not fit its max_model_len of 4,096"),
        ("extends: qwen3-8b", "--answer-tokens 3097", "4,097 tokens do not fit its max_model_len"),
        ("model: Qwen/Qwen3-8B", "--prompt-tokens 41000", "beyond the target's context of 40960"),
        ("model: ./own, engine: {max_model_len: auto}", "--prompt-tokens 41000", "context of 40960"),
        ("model: Qwen/Qwen3-8B, engine: {max_model_len: 64K}", "", "max_model_len: 65536 is beyond"),
        (
            "model: Qwen/Qwen3-8B, engine: {kv_cache_memory_bytes: 8M}",
            "",
            "of KV cache|1,300 tokens do not fit",
        ),
        ("model: Qwen/Qwen3-8B, engine: {kv_cache_memory_bytes: 512M}", "", "40,?960 tokens"),
        ("model: Qwen/Qwen3-8B, engine: {kv_cache_memory_bytes: 300G}", "", "do not fit|each GPU needs"),
        ("extends: qwen3-8b, engine: {num_gpu_blocks_override: 100}", "", "4,096 tokens do not fit"),
        ("extends: kimi-k2.5-mi300x, engine: {dtype: float32, gpu_memory_utilization: 0.6}", "", "MI300X"),
        ("model: Qwen/Qwen3-8B, engine: {pipeline_parallel_size: 2}", "", "cannot be estimated"),
        ("extends: qwen3-8b, engine: {max_model_length: 512}", "", "did you mean `max_model_len`"),
        ("extends: qwen3-8b, engine: {max_num_seqs: 0}", "", "use a whole number from 1"),
    ],
)
def test_requests_that_the_fleet_could_not_serve_get_no_figures(tmp_path, command, keys, options, message):
    fleet_with(tmp_path, keys)
    with pytest.raises(UserError, match=message):
        run(f"{command} {options}")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("extends: qwen3-8b, tensor_parallel: 3", "cannot be split 3 ways"),
        ("model: ./own, speculation: {method: mtp}", "has no MTP layers"),
        (
            "model: Qwen/Qwen3-32B, "
            "speculation: {method: draft_model, drafter: moonshotai/Kimi-K2.5, placement: separate}",
            "speculation|does not fit a replica of its pool",
        ),
    ],
)
def test_a_fleet_that_would_not_start_is_not_simulated(tmp_path, keys, message):
    fleet_with(tmp_path, keys)
    with pytest.raises(UserError, match=message):
        run("simulate f.yaml --trace steady")


@pytest.mark.parametrize(
    ("keys", "prompt"),
    [
        ("extends: qwen3-8b", 3796),
        ("model: google/gemma-4-31B-it, accelerator: MI300X", 1000),
        ("model: ./own, engine: {hf_overrides: {max_position_embeddings: 65536}}", 60000),
        ("model: Qwen/Qwen3-8B, engine: {kv_cache_memory_bytes: 4G, kv_cache_dtype: fp8}", 1000),
        ("model: Qwen/Qwen3-8B, engine: {kv_cache_memory_bytes: 512M, max_model_len: auto}", 1000),
    ],
)
def test_requests_that_just_fit_are_simulated(tmp_path, keys, prompt):
    fleet_with(tmp_path, keys)
    assert (
        run(f"simulate f.yaml --trace steady --prompt-tokens {prompt} --json")["lengths"]["prompt"] == prompt
    )


def test_a_calibrated_simulation_keeps_to_the_context_too(tmp_path):
    result = saved(tmp_path, [measured(1), measured(4)])
    with pytest.raises(UserError, match="max_model_len of 4,096"):
        run(f"simulate cpu-demo --calibrate {result} --answer-tokens 5000")


def test_a_plan_leaves_out_a_tp_whose_cache_cannot_hold_the_longest_request(tmp_path):
    fleet_with(tmp_path, "model: Qwen/Qwen3-32B, engine: {kv_cache_memory_bytes: 4G}")
    plan = run("plan f.yaml --rate 1 --policy throughput --runners-up 99 --json")
    assert {each["tensor_parallel"] for each in (plan["best"], *plan["runners_up"])} == {4, 8}


def test_a_drafter_gains_nothing_on_requests_beyond_its_context(tmp_path):
    fleet_with(tmp_path, "extends: qwen3-8b-eagle3, speculation: {engine: {max_model_len: 2048}}")
    short, long = (run(f"plan f.yaml --rate 1 --prompt-tokens {n} --runners-up 99") for n in (1000, 3000))
    assert ("eagle3" in short, "eagle3" in long) == (True, False)


@pytest.mark.parametrize(
    ("pool", "least", "most"),
    [("{}", 1, 1), ("{replicas: 3}", 3, 3), ("{autoscale: {min_replicas: 1, max_replicas: 2}}", 1.5, 2)],
)
def test_a_pool_has_the_size_that_the_file_gives_it(tmp_path, pool, least, most):
    fleet_with(tmp_path, f"extends: qwen3-8b-eagle3, speculation: {{placement: separate, pool: {pool}}}")
    (figures,) = run("simulate f.yaml --trace steady --rate 800 --json")["runs"][0]["models"]
    assert least <= figures["pool_hours"] <= most


def test_requests_that_find_the_queue_full_are_refused_however_loose_the_targets(tmp_path):
    fleet_with(tmp_path, "extends: qwen3-8b, max_queue: 10")
    (tmp_path / "t.csv").write_text("time,rate\n0,500\n300,0\n3000,0\n")
    line = "simulate f.yaml --trace t.csv --max-replicas 1 --first-token-ms 1e7 --per-token-ms 1e7 --json"
    (figures,) = run(line)["runs"][0]["models"]
    assert figures["refused"] > figures["requests"] / 2
    assert figures["attainment"] == pytest.approx(1 - figures["refused"] / figures["requests"], abs=1e-3)


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("simulate qwen3-8b --trace steady", "without it, it keeps one replica"),
        ("plan qwen3-8b --rate 5000 --policy latency", "raise the policy's max_replicas of 16"),
    ],
)
def test_figures_for_more_replicas_than_the_file_allows_say_so(line, note):
    assert note in CliRunner().invoke(app, line.split()).stderr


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
    from cluster.simulate.ray_default import under_ray_default

    engine = estimated(load_fleet("qwen3-8b").fleet.models[0], Lengths(1000, 300))
    service = Service("chat", engine, 1, resolve_policy("latency"), TrafficTrace(np.full(100, 200.0)))
    ready = under_ray_default(service, {"target_ongoing_requests": 1000, "downscale_delay_s": 300}, 0).ready
    assert ready[30] == ready[0] > ready[31]


def test_ray_s_wrapper_carries_the_policy_s_memory_and_adds_no_delay_of_its_own():
    from ray.serve.autoscaling_policy import _apply_autoscaling_config
    from ray.serve.config import AutoscalingConfig, AutoscalingContext

    from autoscale.replicas import LoadReport, Memory, ReplicaCounts, decide

    @_apply_autoscaling_config
    def custom(context):
        memory = context.policy_state.get("memory", Memory())
        replicas = ReplicaCounts(context.target_num_replicas, context.current_num_replicas)
        idle = LoadReport(0, 0, 0, 0, 0, 0, 0)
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


def test_a_comparison_brings_both_policies_to_the_goal():
    comparison = run("simulate qwen3-8b --trace t.csv --against-ray --json")["runs"][0]["against_ray"]
    ours, theirs = comparison["ours"], comparison["ray_default"]
    assert min(ours["attainment"], theirs["attainment"]) >= 0.99
    assert comparison["ideal_replica_hours"] < min(ours["replica_hours"], theirs["replica_hours"])
    assert theirs["replica_hours"] <= comparison["ray_default_target_only"]["replica_hours"]
    assert comparison["saving"] == 1 - ours["replica_hours"] / theirs["replica_hours"]
