"""The manifests, as Ray's autoscaler and Serve read them. No cluster starts."""

import json
import re

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.serve.schema import ServeDeploySchema

from cluster.deploy import plain
from configs.errors import UserError
from configs.load.catalogue import RECIPES
from configs.models import snapshots
from tests.cluster.deploy.test_applications import VARIABLES, with_secrets
from tests.cluster.kubernetes.printing import printed, run
from tests.configs.checking import write
from tests.serve.ray import fake_store

GPU_RECIPES = sorted(path.stem for path in RECIPES.glob("*.yaml") if not path.stem.startswith("cpu"))


@pytest.fixture(autouse=True)
def _no_cluster_and_no_download(monkeypatch):
    fake_store.install(monkeypatch)
    monkeypatch.setattr(snapshots, "pinned", lambda model: model)


def deployments(service):
    config = ServeDeploySchema.model_validate(yaml.safe_load(service["spec"]["serveConfigV2"]))
    return {each.name: plain.build(each.args)._bound_deployment for each in config.applications}


def node_types(service):
    cluster = {"metadata": service["metadata"], "spec": service["spec"]["rayClusterConfig"]}
    return _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]


def demand(deployment):
    options = deployment.ray_actor_options
    kind = options.get("accelerator_type")
    return {
        "GPU": options.get("num_gpus", 0),
        **options["resources"],
        **({f"accelerator_type:{kind}": 0.001} if kind else {}),
    }


def groups_that_fit(deployment, service):
    return [
        kind
        for kind in node_types(service).values()
        if all(kind["resources"].get(name, 0) >= amount for name, amount in demand(deployment).items())
    ]


@pytest.mark.parametrize("recipe", GPU_RECIPES)
def test_rays_autoscaler_has_exactly_one_kind_of_pod_for_each_replica_of_a_recipe(recipe):
    service = printed(recipe)["RayService"]
    for name, deployment in deployments(service).items():
        (kind,) = groups_that_fit(deployment, service)
        assert kind["resources"].get("GPU", 0) == demand(deployment)["GPU"]
        each = kind["resources"][f"{name}:pod"]
        counts = deployment._deployment_config.autoscaling_config
        assert (kind["min_workers"] * each, kind["max_workers"] * each) == (
            counts.min_replicas,
            counts.max_replicas * (1 if name == "gateway" else 2),
        )


def test_a_policy_is_not_held_to_the_pods_that_exist(tmp_path):
    policy = {"min_replicas": 0, "max_replicas": 5}
    service = printed(write(tmp_path, name="Chat GPU/é", autoscale=policy))["RayService"]
    target, _ = deployments(service).values()
    (kind,) = groups_that_fit(target, service)
    assert (kind["min_workers"], kind["max_workers"], kind["resources"]["GPU"]) == (0, 10, 1)
    assert target._deployment_config.autoscaling_config.policy.policy_kwargs["fixed"] is None
    assert target._deployment_config.max_surge_percent > 0
    assert list(node_types(service))[1:] == ["gateways", "chatgpu-1"]


def test_new_bounds_change_a_template_since_kuberay_would_ignore_them(tmp_path):
    def template(most):
        service = printed(write(tmp_path, autoscale={"min_replicas": 1, "max_replicas": most}))["RayService"]
        return service["spec"]["rayClusterConfig"]["workerGroupSpecs"][-1]["template"]

    assert template(16) == template(16) != template(32)


def test_text_that_go_would_take_for_a_number_or_a_boolean_is_quoted():
    assert "DELAY_S: '1e12'" in run("qwen3-8b", "--name", "y").stdout
    assert "  name: 'y'" in run("qwen3-8b", "--name", "y").stdout


def test_only_the_gateways_have_the_port_that_the_service_names():
    spec = printed("qwen3-32b-pool")["RayService"]["spec"]
    (port,) = spec["serveService"]["spec"]["ports"]
    groups = [spec["rayClusterConfig"]["headGroupSpec"], *spec["rayClusterConfig"]["workerGroupSpecs"]]
    having = [
        group.get("groupName")
        for group in groups
        for each in group["template"]["spec"]["containers"][0].get("ports", ())
        if each["name"] == port["targetPort"]
    ]
    assert having == ["gateways"]


def test_secrets_come_from_a_secret_and_folders_from_the_volume(tiny, tmp_path):
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump({"models": [with_secrets(tiny)]}))
    result = run(tmp_path / "fleet.yaml", "--json", "--volume", "ours")
    assert "sesame" not in result.output
    assert set(re.findall(r"SPECFLEET_M_\w+", result.stderr)) == VARIABLES.keys()
    service, _ = json.loads(result.stdout)["items"]
    cluster = service["spec"]["rayClusterConfig"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        sources = [
            each["valueFrom"]["secretKeyRef"] for each in pod["containers"][0]["env"] if "valueFrom" in each
        ]
        assert {each["key"] for each in sources if not each["optional"]} == VARIABLES.keys()
        assert pod["volumes"][0]["persistentVolumeClaim"] == {"claimName": "ours"}
        assert str(tiny / "target") in [each["mountPath"] for each in pod["containers"][0]["volumeMounts"]]


def test_a_checkpoint_that_only_the_volume_has_is_accepted(tmp_path):
    (tmp_path / "fleet.yaml").write_text("models: [{name: m, model: /models/target, accelerator: MI355X}]")
    group = printed(tmp_path / "fleet.yaml")["RayService"]["spec"]["rayClusterConfig"]["workerGroupSpecs"][-1]
    mount = group["template"]["spec"]["containers"][0]["volumeMounts"][-1]
    assert (mount["mountPath"], mount["subPath"], mount["readOnly"]) == (
        "/models/target",
        "models/target",
        True,
    )


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--name", "My_Fleet"),
        ("--name", "a" * 33),
        ("--namespace", "a.b"),
        ("--volume-size", "2 TB"),
        ("--redis", "x"),
    ],
)
def test_what_kubernetes_would_refuse_is_refused_by_name(option, value):
    with pytest.raises(UserError, match=f"{option} .* is not valid"):
        run("qwen3-8b", option, value)
