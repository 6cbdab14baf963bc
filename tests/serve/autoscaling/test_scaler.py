"""The policy as Serve's controller calls it, with stand-ins for Ray's nodes, store and metrics."""

from types import SimpleNamespace

import pytest

from autoscale.replicas import LoadReport, PoolUse
from configs.schema.policy import Policy
from serve.autoscaling import board
from serve.autoscaling.scaler import Scaler, Terms
from serve.state import live_state
from tests.serve.ray import fake_store

SWAMPED = LoadReport(50, 8, 40, 8, 100, 0.2, 5, 0.01)


@pytest.fixture(autouse=True)
def eight_gpus(monkeypatch):
    fake_store.install(monkeypatch)
    monkeypatch.setattr(board, "nodes", lambda _: [{"GPU": 8}])
    monkeypatch.setattr(board, "_claims", {})


class Deployment:
    """Its replicas start and stop at once."""

    def __init__(self, name, count, report, is_pool=False, in_pods=False, **policy):
        self.name, self.count, self.report, self.age_s = name, count, report, 0
        policy = Policy.model_validate({"version": 1, "min_replicas": 1, "max_replicas": 8} | policy)
        fixed = None if in_pods else {}
        terms = Terms(policy=policy, is_pool=is_pool, version="1", accelerator="gpu", units=2, fixed=fixed)
        self._scaler = Scaler(terms)

    def step(self, now_s):
        metrics = {
            field: {
                n: [SimpleNamespace(timestamp=now_s - self.age_s, value=value)] for n in range(self.count)
            }
            for field, value in self.report._asdict().items()
        }
        counts = {"target_num_replicas": self.count, "current_num_replicas": self.count}
        context = SimpleNamespace(app_name=self.name, current_time=now_s, raw_metrics=metrics, **counts)
        self.count = self._scaler.replicas(context)


def run(*deployments, seconds=range(1000, 1600, 5)):
    for now_s in seconds:
        for each in deployments:
            each.step(now_s)
    return [each.count for each in deployments]


def test_a_model_that_misses_its_target_takes_gpus_from_a_lower_one_down_to_its_minimum():
    assert run(Deployment("batch", 3, SWAMPED), Deployment("chat", 1, SWAMPED, priority=1)) == [1, 3]
    assert "no room" in live_state.scaling("batch").read().reason


def test_in_pods_a_model_asks_for_more_gpus_than_the_cluster_has():
    assert run(Deployment("on-hosts", 1, SWAMPED), Deployment("in-pods", 1, SWAMPED, in_pods=True)) == [4, 8]


def test_stale_metrics_hold_the_count():
    chat = Deployment("chat", 2, SWAMPED)
    chat.age_s = 100
    assert run(chat) == [2]


@pytest.mark.parametrize(("busy", "count"), [(1.0, 4), (0.0, 1)])
def test_a_pool_follows_its_own_load(busy, count):
    use = PoolUse(*[busy] * len(PoolUse._fields))
    assert run(Deployment("pool", 2, use, is_pool=True)) == [count]


def test_an_idle_model_sleeps_until_a_gateway_wakes_it():
    chat = Deployment("chat", 1, LoadReport(0, 0, 0, 8, 0, 0, 0, 0), min_replicas=0)
    assert run(chat) == [0]
    live_state.wake_signal("model").write("for another")
    assert run(chat, seconds=[1700]) == [0]
    live_state.wake_signal("chat").write("now")
    assert run(chat, seconds=[1705]) == [1]
