"""What Serve is handed: which changes restart a replica, and the config for plain `serve deploy`."""

import pytest
import yaml
from typer.testing import CliRunner

from cluster.cli import app
from cluster.deploy import plain, rollout
from configs.fleet import Model
from serve.gateway import Listener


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
    from serve.applications import fleet_applications

    def target(**more):
        model = Model.model_validate(
            described(tiny, **{"autoscale": {"min_replicas": 1, "max_replicas": 2}} | more)
        )
        return fleet_applications([model], [model], Listener("127.0.0.1", 8000))[0]

    assert rollout.action_for(target(**change), target()) == action


def test_a_printed_config_passes_serves_schema_builds_and_holds_no_secret(tiny, tmp_path):
    from ray.serve.schema import ServeDeploySchema

    model = described(tiny, {"placement": "separate"}, env={"MY_TOKEN": "sesame"})
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump({"models": [model]}))
    words = ["deploy", str(tmp_path / "fleet.yaml"), "--print-config"]
    printed = CliRunner().invoke(app, words, catch_exceptions=False).stdout
    assert "sesame" not in printed
    applications = ServeDeploySchema.model_validate(yaml.safe_load(printed)).applications
    built = [plain.build(each.args)._bound_deployment.name for each in applications]
    assert built == ["pool", "target", "Gateway"]
