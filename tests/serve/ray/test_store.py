import asyncio

import msgspec
import pytest
from ray.exceptions import RayError

from serve.ray.store import CLUSTER, Entry
from serve.state import live_state
from tests.serve.ray import fake_store


@pytest.fixture
def gcs(monkeypatch):
    return fake_store.install(monkeypatch)


def test_one_key_in_two_namespaces_has_two_values(gcs):
    live, cluster = Entry("n", msgspec.json.Decoder(int)), Entry("n", msgspec.json.Decoder(int), CLUSTER)
    live.write(1)
    cluster.write(2)
    assert gcs.values == {(b"specfleet", b"n"): b"1", (b"specfleet-launch", b"n"): b"2"}
    live.erase()
    assert (live.read(), cluster.read()) == (None, 2)


def test_without_the_head_the_last_value_stands_and_a_write_says_that_it_failed(gcs):
    def fail(*_):
        raise RayError

    entry = Entry("n", msgspec.json.Decoder(int))
    entry.write(1)
    entry.read()
    gcs.internal_kv_get = gcs.internal_kv_put = fail
    assert not asyncio.run(entry.try_put(2))
    assert asyncio.run(entry.last_known()) == 1


def test_everyone_gets_the_first_link_secret(gcs):
    assert asyncio.run(live_state.link_secret()) == asyncio.run(live_state.link_secret())
