"""One fleet for a company: a model with two adapters, an embedder, a reranker, keys, and two gateways."""

import json

import pytest

from tests.endpoint import ONE_THREAD, serving
from tests.models import EMBEDDER, RERANKER, adapters_for
from tests.parity import ENGINE
from tests.serve.failover.checkpoint import build_chatty

KEYS = [
    {"name": "ops", "may": "generate, metrics, steer"},
    {"name": "app"},
    {"name": "-metered", "requests_per_minute": 2},
]


@pytest.fixture(scope="package")
def tuned(tiny, tmp_path_factory):
    root = build_chatty(tiny, tmp_path_factory.mktemp("tuned"))
    return {
        "name": "chat",
        "model": str(root / "target"),
        "engine": ENGINE | adapters_for(root / "target"),
        "env": ONE_THREAD,
        "speculation": {"drafter": str(root / "drafter"), "k": 3, "max_k": 3},
    }


@pytest.fixture(scope="package")
def fleet(tuned, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys.write_text(json.dumps({"keys": [each | {"key": f"sk{each['name']}"} for each in KEYS]}))
    small = {"engine": {"dtype": "float32", "kv_cache_memory_bytes": "16M"}, "env": ONE_THREAD}
    encoders = [{"name": "embed", "model": EMBEDDER} | small, {"name": "rank", "model": RERANKER} | small]
    with serving(tuned, *encoders, flags=("--keys", str(keys), "--gateways", "2")) as endpoint:
        endpoint.http.headers["x-api-key"] = "skops"
        yield endpoint
