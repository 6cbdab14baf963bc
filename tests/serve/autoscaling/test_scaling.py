"""A policy on real Ray with real engines: from one replica to two, to none, and back."""

import itertools
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.endpoint import ONE_THREAD, eventually, serving

pytestmark = [pytest.mark.engine, pytest.mark.timeout(2400)]

COMPLETIONS = "/v1/completions"
START_S, STREAM_S = 600, 90
CONTEXT = 1 << 17  # So that a stream outlasts STREAM_S on any machine.
POLICY = {"version": 1, "min_replicas": 0, "max_replicas": 2, "first_token_ms": 5000, "per_token_ms": 5000}
POLICY |= {"scale_up_delay_s": 5, "scale_down_delay_s": 30, "replica_start_s": 30}
MODEL = {
    "name": "chat",
    "engine": {"max_num_seqs": 4, "dtype": "float32", "kv_cache_memory_bytes": "512M"},
    "env": ONE_THREAD,
    "speculation": {"method": "ngram", "k": 0},
    "autoscale": POLICY,
}


@pytest.fixture
def model(tiny, tmp_path):
    config = shutil.copytree(tiny / "target", tmp_path / "target") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": CONTEXT}))
    return MODEL | {"model": str(config.parent)}


def test_load_adds_a_replica_which_drains_before_it_goes_and_a_request_wakes_the_model(model):
    with serving(model) as fleet, ThreadPoolExecutor(16) as pool:
        granted, busy, streaming = [], threading.Event(), threading.Event()

        def replicas():
            (model,) = fleet.http.get("/speculation").json()["models"]
            granted.append(model["scaling"]["granted"])
            time.sleep(1)
            return model["replicas"]

        def client():
            while busy.is_set():
                fleet.ask(COMPLETIONS, prompt="Once", max_tokens=40, ignore_eos=True)

        def stream():
            with fleet.stream(COMPLETIONS, prompt="Once", max_tokens=CONTEXT - 8, ignore_eos=True) as chunks:
                assert all(
                    "error" not in each for each in itertools.takewhile(lambda _: streaming.is_set(), chunks)
                )

        fleet.ask(COMPLETIONS, prompt="Once", max_tokens=4)
        busy.set()
        streaming.set()
        try:
            clients = [pool.submit(client) for _ in range(12)]
            eventually(lambda: len(replicas()) == 2, START_S)
            busy.clear()
            for each in clients:
                each.result()
            streams, began = [pool.submit(stream) for _ in range(2)], time.monotonic()
            eventually(lambda: [each["traffic"]["running"] for each in replicas()] == [1, 1])
            eventually(lambda: len(replicas()) == 1, START_S)
            time.sleep(max(10, began + STREAM_S - time.monotonic()))
            assert not any(each.done() for each in streams)
        finally:
            busy.clear()
            streaming.clear()
        for each in streams:
            each.result()
        eventually(lambda: not replicas(), START_S)
        assert fleet.http.get("/health").status_code == 200
        assert [card["id"] for card in fleet.http.get("/v1/models").json()["data"]] == ["chat"]
        assert fleet.ask(COMPLETIONS, prompt="Once", max_tokens=4)["choices"]
        replicas()
        assert [count for count, _ in itertools.groupby(granted)][-4:] == [2, 1, 0, 1]
        assert granted.count(2) == len(granted) - granted[::-1].index(2) - granted.index(2), "it flapped"
        assert fleet.metric("specfleet_failovers_total") == 0
