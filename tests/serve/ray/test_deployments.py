"""Serve's deployment objects, whose private attributes `serve.ray.deployments` reads and sets."""

from ray import serve

from serve.ray import deployments


class Replica:
    def __init__(self, argument):
        pass


def target(version="1", **options):
    return deployments.versioned("app", serve.deployment(Replica, **options), version, "argument")


def test_a_target_keeps_its_arguments():
    assert deployments.constructor_arguments(target()) == ("argument",)


def test_a_new_version_or_placement_replaces_replicas_and_a_setting_does_not():
    for changed in (target("2"), target(ray_actor_options={"num_gpus": 1}), target(max_replicas_per_node=2)):
        assert deployments.replaces_replicas(changed, target())
    adjusted = target(user_config={"k": 2})
    assert not deployments.replaces_replicas(adjusted, target())
    assert deployments.live_settings(adjusted) != deployments.live_settings(target())


def test_each_rollout_is_new_to_serve_but_changes_no_setting():
    original = target()
    first, second = (deployments.one_replica_at_a_time(original, True) for _ in range(2))
    stored = [each.target._bound_deployment._deployment_config.to_proto_bytes() for each in (first, second)]
    assert stored[0] != stored[1]
    assert not deployments.replaces_replicas(first, original)
    assert deployments.live_settings(first) == deployments.live_settings(original)
