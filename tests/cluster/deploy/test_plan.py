from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.deploy.fit import Need, Room
from cluster.deploy.nodes import Node
from cluster.deploy.plan import Change, plan_for
from cluster.deploy.running import Deployed, Replica
from configs.checks import masks
from configs.errors import UserError
from configs.models.memory import GIB
from tests.configs.checking import check


def room(*free, gpus=8, **traits):
    nodes = [Node(f"n{n}", f"10.0.0.{n}", gpus, each, "MI355X", **traits) for n, each in enumerate(free)]
    return Room.of(nodes, {node.id: 4 * GIB for node in nodes})


def need(name, gpus):
    return Need(name, "MI355X", gpus)


def running(name, gpus, *hosts):
    replicas = [Replica(f"{name}{n}", "RUNNING", host, "", True) for n, host in enumerate(hosts)]
    return {name: Deployed(name, "target", "RUNNING", "", need(name, gpus), len(hosts), replicas, [])}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1, 5), st.lists(st.tuples(st.sampled_from([1, 2, 4, 8]), st.integers(1, 4)), max_size=5))
def test_a_fleet_fits_exactly_when_the_cluster_has_its_gpus(hosts, models):
    space, counts = room(*[8] * hosts), {need(f"m{n}", gpus): count for n, (gpus, count) in enumerate(models)}
    spare = 8 * hosts - sum(gpus * count for gpus, count in models)
    if spare < 0:
        with pytest.raises(UserError, match="fit nowhere"):
            space.take_all(counts)
    else:
        space.take_all(counts)
        assert sum(space.gpus.values()) == spare
        assert min(space.gpus.values()) >= 0


def test_small_models_share_two_hosts_and_leave_the_rest_whole():
    space = room(8, 8, 8, 8)
    space.take_all({need("a", 1): 4, need("b", 2): 2, need("c", 1): 1})
    assert Counter(space.gpus.values())[8] == 2
    assert [sorted(space.replicas[name].values()) for name in "ab"] == [[2, 2], [1, 1]]


@pytest.mark.parametrize(
    ("space", "wanted", "cause"),
    [
        (room(3, 3), need("m", 4), "needs 4 MI355X on one host, and 6 are left, at most 3 on one"),
        (room(4, 4, gpus=4), need("m", 8), "the largest has 4"),
        (room(8), Need("m", "MI300X", 1), "needs 1 MI300X, and its hosts have 8 MI355X"),
        (room(8, for_drafters=True), need("m", 1), "kept for drafters"),
        (room(8), Need("m", "cpu", 0, 5 * GIB), "5.0 GiB of memory, and no host has more than 4.0"),
    ],
)
def test_a_replica_that_fits_nowhere_is_refused_with_the_shortfall(space, wanted, cause):
    with pytest.raises(UserError, match=cause):
        space.take_all({wanted: 1})


@pytest.mark.parametrize(
    ("free", "hosts", "surging", "is_down"),
    [((0, 0), ["n0"], [], True), ((0, 8), ["n0"], ["m"], False), ((0, 0), ["n0", "n1"], [], False)],
)
def test_only_a_lone_replica_with_no_room_beside_it_means_downtime(free, hosts, surging, is_down):
    change = Change("m", "replace", need("m", 8), len(hosts), len(hosts))
    plan = plan_for([change], running("m", 8, *hosts), room(*free))
    assert (plan.surging, bool(plan.downtime)) == (surging, is_down)
    assert not plan_for([replace(change, action="adjust")], running("m", 8, *hosts), room(*free)).downtime


@pytest.mark.parametrize(("free", "removes_first"), [(4, False), (0, True)])
def test_a_model_that_left_the_file_goes_last_unless_its_gpus_are_needed(free, removes_first):
    plan = plan_for([Change("new", "add", need("new", 4), 1, 1)], running("old", 4, "n0"), room(free))
    assert (plan.to("remove"), plan.removes_first) == (["old"], removes_first)


@pytest.mark.parametrize(("is_pool", "losses"), [(False, 1), (True, 0)])
def test_removing_a_model_counts_as_downtime_and_removing_a_pool_does_not(is_pool, losses):
    old = running("old", 4, "n0")["old"]
    plan = plan_for([], {"old": replace(old, need=replace(old.need, is_pool=is_pool))}, room(4))
    assert plan.downtime == ["old is not in the file, so it will be removed"] * losses


@pytest.mark.parametrize(
    ("env", "is_amd", "named"),
    [
        ({masks.HIP: "0,1,2"}, True, []),
        ({masks.CUDA: "0,1"}, False, []),
        ({masks.ROCR: "0,1"}, True, [masks.ROCR]),
        ({masks.HIP: "0,1", masks.CUDA: "0,1", masks.ROCR: "2,3"}, True, [masks.CUDA, masks.ROCR]),
        ({masks.HIP: "0,1, 1"}, True, [masks.HIP]),
    ],
)
def test_a_host_may_set_only_rays_own_mask(env, is_amd, named):
    assert [text.partition("=")[0] for text in masks.on_host(env, is_amd)] == named


@pytest.mark.parametrize("name", [*masks.MASKS, "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES"])
def test_a_fleet_file_may_set_no_mask(tmp_path, name):
    (problem,) = check(tmp_path, accelerator="MI355X", env={name: "1"}).problems
    assert f"env.{name}: Ray gives each replica GPUs of its own" in problem
