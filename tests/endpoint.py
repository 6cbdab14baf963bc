"""Real servers for tests, and short ways to ask them things."""

import contextlib
import json
import time
from dataclasses import dataclass

import httpx
from prometheus_client.parser import text_string_to_metric_families

from cluster.bench.servers import ServerProcess, fleet_server, vllm_server
from configs.models.checkpoints import fetched
from configs.schema.fleet import Fleet, Model

ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # Where cores are shared, an engine's threads only wait for each other.


@dataclass(frozen=True, eq=False)
class Endpoint:
    """One model on one server."""

    server: ServerProcess
    model: str
    http: httpx.Client

    def named(self, model):
        return Endpoint(self.server, model, self.http)

    def post(self, path, **body):
        return self.http.post(path, json={"model": self.model, **body})

    def ask(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    @contextlib.contextmanager
    def stream(self, path, **body):
        with self.http.stream("POST", path, json={"model": self.model, "stream": True, **body}) as response:
            assert response.status_code == 200, response.read()
            yield (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))

    def set_k(self, k):
        self.http.put("/speculation", json={"model": self.model, "k": k}).raise_for_status()

    def replica(self):
        models = self.http.get("/speculation").json()["models"]
        return next((r for model in models if model["name"] == self.model for r in model["replicas"]), None)

    def pool(self):
        models = self.http.get("/speculation").json()["models"]
        return next(model["pool"] for model in models if model["name"] == self.model)

    def link(self):
        return self.speculation()["link"]

    def speculation(self):
        return self.replica()["speculation"]

    @contextlib.contextmanager
    def counting(self):
        """Yields a dict that gets, at the end, how much each of the engine's counts grew inside."""
        before, grown = self.speculation(), {}
        yield grown
        after = self.speculation()
        for key in ("drafted_tokens", "accepted_tokens", "steps_by_k"):
            grown[key] = [new - old for new, old in zip(after[key], before[key], strict=True)]
        for key in ("lookup_tokens", "lookup_accepted_tokens"):
            grown[key] = after[key] - before[key]

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [
            sample for family in families for sample in family.samples if sample.labels["model"] == self.model
        ]

    def metric(self, name):
        return sum(sample.value for sample in self.samples() if sample.name == name)


def endpoint_of(server, model):
    return Endpoint(server, model, httpx.Client(base_url=server.url, timeout=600, trust_env=False))


@contextlib.contextmanager
def serving(*models, flags=()):
    with fleet_server(Fleet.model_validate({"models": models}), *flags) as server:
        yield endpoint_of(server, models[0]["name"])


@contextlib.contextmanager
def plain_vllm(checkpoint, env=(), **options):
    """Stock `vllm serve` in float32: no speculation, and none of our code."""
    model = fetched(Model(name="plain", model=str(checkpoint), accelerator="cpu", env=ONE_THREAD | dict(env)))
    stock = {
        "served_model_name": "plain",
        "dtype": "float32",
        "enforce_eager": True,
        "kv_cache_memory_bytes": "512M",
    }
    with vllm_server(model, stock | options) as server:
        yield endpoint_of(server, "plain")


def runs_long_tests(request):
    """Whether this run has any of the module's `long` tests, which need more engines."""
    return any(item.get_closest_marker("long") for item in request.session.items if item.path == request.path)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.2)
    return outcome
