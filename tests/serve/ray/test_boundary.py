"""What leaves a replica. A module made here stands in for vLLM, and is gone when its objects are read."""

import asyncio
import inspect
import pickle
import sys
from types import ModuleType

import pytest

from cluster.common.failures import last_error
from configs.schema import vllm_names
from configs.schema.credentials import PRIVATE_OPTIONS
from configs.schema.fleet import Model
from serve.pool.deployment import PoolReplica
from serve.protocol.reports import ReplicaReport, Traffic
from serve.ray import boundary as boundaries
from serve.ray.boundary import ReplicaError, boundary
from serve.replica.deployment import Target


@pytest.fixture
def heavy(monkeypatch):
    module = ModuleType("heavy")
    module.DeadError = type("DeadError", (Exception,), {"__module__": "heavy"})
    module.Number = type("Number", (float,), {"__module__": "heavy"})
    monkeypatch.setitem(sys.modules, "heavy", module)
    return module


@boundary
class Replica:
    async def __init__(self, act=lambda: None):
        act()

    async def ask(self, act):
        return act()

    async def stream(self, act, on_end=lambda: None):
        try:
            yield b"first"
            yield act()
        finally:
            on_end()


def call(method, act, model=None):
    async def run():
        replica = Replica.__new__(Replica)
        replica._model = model
        called = getattr(replica, method)(act)
        return [item async for item in called][-1] if method == "stream" else await called

    return asyncio.run(run())


def raising(error, cause=None):
    def act():
        raise error from cause

    return act


@pytest.mark.parametrize("method", ["__init__", "ask", "stream"])
@pytest.mark.parametrize("wrapping", ["none", "cause", "argument", "group"])
def test_an_engines_error_leaves_only_as_text(heavy, method, wrapping):
    dead = heavy.DeadError("the core died")
    acts = {
        "none": raising(dead),
        "cause": raising(ValueError("no answer"), dead),
        "argument": raising(RuntimeError(dead)),
        "group": raising(ExceptionGroup("several", [dead])),
    }
    with pytest.raises(ReplicaError, match="the core died") as raised:
        call(method, acts[wrapping])
    assert (raised.value.__cause__, raised.value.__context__) == (None, None)
    pickled = pickle.dumps(raised.value)
    del sys.modules["heavy"]
    assert str(pickle.loads(pickled)) == str(raised.value)


@pytest.mark.parametrize("method", ["ask", "stream"])
def test_plain_data_leaves_and_an_engines_object_does_not_however_deep_it_lies(heavy, method):
    def report(kv_use):
        return "id", [ReplicaReport("id", "V1", Traffic(kv_use=kv_use), None, [])]

    assert call(method, lambda: report(0.5)) == report(0.5)
    with pytest.raises(ReplicaError, match=r"heavy\.Number must not leave"):
        call(method, lambda: report(heavy.Number(0.5)))


def test_the_operator_is_told_the_cause_without_the_models_secrets():
    engine = {"hf_token": "open", "kv_transfer_config.extra": {"login": "it's\\me"}, "dtype": "float16"}
    model = Model(name="m", model="a/b", env={"DB": "open sesame", "ON": "1"}, engine=engine)
    error = ValueError("1 float16: open sesame, open, " + repr("it's\\me"))
    with pytest.raises(ReplicaError) as raised:
        call("ask", raising(error), model)
    assert last_error(f"RuntimeError: {raised.value}") == '1 float16: <hidden>, <hidden>, "<hidden>"'


def test_the_private_options_are_vllms_own():
    assert PRIVATE_OPTIONS <= vllm_names.OPTIONS | vllm_names.SPECULATIVE_KEYS


def test_a_stream_that_is_closed_early_cleans_up_at_once_and_a_cancelled_call_stays_cancelled():
    async def run():
        ended, replica = [], Replica.__new__(Replica)
        stream = replica.stream(lambda: b"second", lambda: ended.append(True))
        await anext(stream)
        await stream.aclose()
        assert ended
        with pytest.raises(asyncio.CancelledError):
            await replica.ask(raising(asyncio.CancelledError()))

    asyncio.run(run())


@pytest.mark.parametrize("replica", [Target, PoolReplica])
def test_everything_that_ray_can_call_on_a_replica_is_guarded(replica):
    methods = dict(inspect.getmembers(replica, inspect.isfunction))
    called = [method for name, method in methods.items() if name == "__init__" or not name.startswith("_")]
    assert {method.__code__.co_filename for method in called} == {boundaries.__file__}
