"""What Serve is handed: which changes restart a replica, and the config for plain `serve deploy`."""

import re
import subprocess
import sys

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema
from typer.testing import CliRunner

from cluster.cli import app
from cluster.deploy import plain, rollout
from configs.errors import UserError
from configs.schema.fleet import Model
from configs.schema.pool import pool_model
from serve.applications import fleet_applications, replica_models
from serve.protocol.endpoint import Listener
from serve.state import replica_config

LISTENER = Listener("127.0.0.1", 8000)


def described(tiny, speculation=(), **more):
    drafting = {"method": "draft_model", "drafter": str(tiny / "drafter"), "k": 3, **dict(speculation)}
    return {"name": "m", "model": str(tiny / "target"), "accelerator": "cpu", "speculation": drafting, **more}


@pytest.mark.parametrize(
    ("change", "action"),
    [
        ({}, "keep"),
        ({"speculation": {"k": "adaptive"}}, "adjust"),
        ({"autoscale": {"min_replicas": 1, "max_replicas": 2, "per_token_ms": 20}}, "adjust"),
        ({"autoscale": None}, "adjust"),
        ({"speculation": {"max_k": 4}}, "replace"),
        ({"engine": {"seed": 1}}, "replace"),
        ({"env": {"MY_TOKEN": "sesame"}}, "replace"),
    ],
)
def test_only_a_change_to_the_engine_replaces_replicas(tiny, change, action):
    def target(**more):
        model = Model.model_validate(
            described(tiny, **{"autoscale": {"min_replicas": 1, "max_replicas": 2}} | more)
        )
        return fleet_applications([model], [model], LISTENER)[0]

    assert rollout.action_for(target(**change), target()) == action


@pytest.mark.parametrize("policy", [None, {"min_replicas": 1, "max_replicas": 2}])
def test_replicas_report_their_load_from_the_start_so_that_a_later_policy_hears_them(tiny, policy):
    pooled = {"placement": "separate", "pool": {"autoscale": policy}}
    model = Model.model_validate(described(tiny, pooled, autoscale=policy))
    pool, target, _ = fleet_applications([model], [model], LISTENER)
    for each in (pool, target):
        config = each.target._bound_deployment._deployment_config.autoscaling_config
        assert (config.min_replicas, config.max_replicas) == (1, 2 if policy else 1)


def with_secrets(tiny):
    """Each of them starts with `sesame`, and none has a name that gives it away."""
    pool = {"env": {"DB": "sesame-1"}, "engine": {"hf_token": "sesame-2"}}
    drafting = {"placement": "separate", "pool": pool, "engine": {"draft_load_config": {"a": "sesame-3"}}}
    engine = {"hf_token": "sesame-4", "model_loader_extra_config": {"b": ["sesame-5"]}, "seed": 1}
    return described(tiny, drafting, env={"DB": "sesame-6", "VLLM_ROCM_USE_AITER": 1}, engine=engine)


def test_serve_is_handed_no_value_of_env_and_no_secret_option(tiny, kv):
    model = Model.model_validate(with_secrets(tiny))
    applications = fleet_applications([model], [model], LISTENER)
    for each in applications:
        deployment = each.target._bound_deployment
        handed = deployment._replica_config.to_proto_bytes() + deployment._deployment_config.to_proto_bytes()
        assert b"sesame" not in handed

    replica_config.store(replica_models([model], [model]))
    pool, target = (
        replica_config.load(each.target._bound_deployment.init_args[0]) for each in applications[:2]
    )
    assert (pool, target) == (pool_model(model), model)


def test_the_settings_of_versions_that_have_gone_are_deleted(tiny, kv):
    old, new = (Model.model_validate(described(tiny, env={"DB": value})) for value in ("old", "new"))
    (gone,), (current,) = replica_models([old], [old]), replica_models([new], [new])
    replica_config.store({gone: old, current: new})
    replica_config.keep_only([current])
    assert replica_config.load(current) == new
    with pytest.raises(UserError, match="deploy` again"):
        replica_config.load(gone)


def test_a_replica_has_its_env_before_the_libraries_that_read_theirs_on_import():
    code = "import sys, serve.state.replica_config, configs.schema.pool; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"huggingface_hub", "transformers", "torch", "vllm"} & set(imported.split())


VARIABLES = {
    "SPECFLEET_M_ENV_DB": "sesame-6",
    "SPECFLEET_M_ENGINE_HF_TOKEN": "sesame-4",
    "SPECFLEET_M_ENGINE_MODEL_LOADER_EXTRA_CONFIG": '{"b": ["sesame-5"]}',
    "SPECFLEET_M_SPECULATION_ENGINE_DRAFT_LOAD_CONFIG": '{"a": "sesame-3"}',
    "SPECFLEET_M_SPECULATION_POOL_ENV_DB": "sesame-1",
    "SPECFLEET_M_SPECULATION_POOL_ENGINE_HF_TOKEN": "sesame-2",
}


@pytest.fixture
def printed(tiny, tmp_path, monkeypatch):
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump({"models": [with_secrets(tiny)]}))
    for variable, value in VARIABLES.items():
        monkeypatch.setenv(variable, value)
    words = ["deploy", str(tmp_path / "fleet.yaml"), "--print-config"]
    return CliRunner().invoke(app, words, catch_exceptions=False)


def built(printed):
    applications = ServeDeploySchema.model_validate(yaml.safe_load(printed.stdout)).applications
    return [plain.build(each.args)._bound_deployment for each in applications]


def test_a_printed_config_passes_serves_schema_builds_and_holds_no_secret(tiny, printed, kv):
    assert "sesame" not in printed.output
    assert set(re.findall(r"SPECFLEET_\w+", printed.stderr)) == VARIABLES.keys()
    deployments = built(printed)
    assert [each.name for each in deployments] == ["pool", "target", "Gateway"]
    pool, target = (replica_config.load(each.init_args[0]) for each in deployments[:2])
    model = Model.model_validate(with_secrets(tiny))
    assert (target.env, target.engine) == (model.env, model.engine)
    assert (pool.env, pool.engine) == ({"DB": "sesame-1"}, {"hf_token": "sesame-2"})


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("SPECFLEET_M_ENV_DB", None, "SPECFLEET_M_ENV_DB, which is not set"),
        ("SPECFLEET_M_ENGINE_MODEL_LOADER_EXTRA_CONFIG", "sesame", "EXTRA_CONFIG is not JSON"),
        ("SPECFLEET_M_SPECULATION_POOL_ENV_DB", "another", "differ from the fleet file"),
    ],
)
def test_a_printed_config_does_not_run_without_its_variables(
    printed, kv, monkeypatch, variable, value, cause
):
    monkeypatch.setenv(variable, value) if value else monkeypatch.delenv(variable)
    with pytest.raises(UserError, match=cause):
        built(printed)


def test_two_values_are_never_read_from_one_variable(tiny):
    models = [Model.model_validate(described(tiny, name=name, env={"DB": name})) for name in ("a-b", "a.b")]
    with pytest.raises(UserError, match="both be read from SPECFLEET_A_B_ENV_DB"):
        plain.config(models, LISTENER)


def test_a_printed_config_takes_nothing_from_the_machine_that_prints_it(tiny, tmp_path):
    (tmp_path / "fleet.yaml").write_text(f"models: [{{name: m, model: {tiny / 'target'}}}]")
    words = ["deploy", str(tmp_path / "fleet.yaml"), "--print-config", "--keys", "/etc/keys.yaml"]
    arguments = yaml.safe_load(CliRunner().invoke(app, words).stdout)["applications"][-1]["args"]
    listener = Listener(**arguments["listener"])
    assert (listener.host, listener.may_be_open, listener.keys_file) == ("0.0.0.0", False, "/etc/keys.yaml")
    assert arguments["models"][0]["accelerator"] == "gpu"
