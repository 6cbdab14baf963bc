"""Made-up histories for `promtool test rules`: one model, with a replica on each of two nodes."""

from dataclasses import dataclass, replace
from itertools import accumulate

MODEL = "org/a.b+c v1:x@y_-"
NODES = ("head", "worker")
BUCKETS = {  # Some of vLLM's.
    "time_to_first_token_seconds": (0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, float("inf")),
    "request_time_per_output_token_seconds": (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, float("inf")),
}


@dataclass(frozen=True)
class Minute:
    """How things stand for a minute. Counts are one node's; the defaults are a healthy fleet under load."""

    requests: float = 60
    errors: tuple[tuple[int, float], ...] = ()
    """Further requests, by status."""
    waiting: int = 0
    failovers: tuple[int, int] = (0, 0)
    """Resumed, and failed."""
    first_token_s: float = 0.2
    per_token_s: float = 0.02
    slow: tuple[float, float, float] = (0, 0, 0)
    """A share of the requests, with their own two latencies."""
    first_token_target_s: float = 1.0
    k: int = 3
    pinned: bool = False
    gain: float = 1.6
    drafted: float = 3000
    acceptance: float = 0.8
    useless: bool = False
    disabled: bool = False
    linked: bool = True
    late: int = 0
    crashes: int = 0
    replicas: int = 2
    wanted: int = 2
    granted: int = 2
    max: int = 4
    capacity_per_s: float = 2
    down: tuple[str, ...] = ()
    """Nodes that are listed, but do not answer."""
    gone: tuple[str, ...] = ()


def history(*phases):
    """Each phase is a number of minutes, and how they differ from the defaults."""
    minutes = [replace(Minute(), **changes) for length, changes in phases for _ in range(length)]
    samples = [dict(each for node in NODES for each in _node(minute, node)) for minute in minutes]
    return [
        {"series": series, "values": _values(series, [each.get(series) for each in samples])}
        for series in dict.fromkeys(series for each in samples for series in each)
    ]


def _values(series, samples):
    is_counter = series.partition("{")[0].endswith(("_total", "_sum", "_count", "_bucket"))
    values = accumulate(each or 0 for each in samples) if is_counter else samples
    pairs = zip(samples, values, strict=True)
    return " ".join("stale" if sample is None else f"{value:f}" for sample, value in pairs)


def _node(now, node):
    def series(name, **labels):
        labels |= {"job": "specfleet", "node": node, "instance": f"{node}:8000"}
        return name + "{" + ",".join(f'{label}="{value}"' for label, value in labels.items()) + "}"

    if node not in now.gone:
        yield series("up"), node not in now.down
    if node in now.gone or node in now.down:
        return
    for name, value in _by_model(now).items():
        yield series(f"specfleet_{name}", model=MODEL), value
    for name, labels, value in _gateway(now):
        yield series(f"specfleet_{name}", model=MODEL, gateway=node, **labels), value
    for name, labels, value in _replica(now) if NODES.index(node) < now.replicas else ():
        yield series(name, model=MODEL, replica=node, **labels), value


def _by_model(now):
    return {
        "replicas": now.replicas,
        "replicas_wanted": now.wanted,
        "replicas_granted": now.granted,
        "replicas_max": now.max,
        "replica_gpus": 4,
        "engine_crashes": now.crashes,
        "first_token_target_seconds": now.first_token_target_s,
        "per_token_target_seconds": 0.05,
        "replica_capacity_per_second": now.capacity_per_s,
    }


def _gateway(now):
    yield "gateway_waiting", {}, now.waiting
    for status, count in ((200, now.requests), *now.errors):
        yield "requests_total", {"status": status, "key": "app"}, count
    for outcome, count in zip(("resumed", "failed"), now.failovers, strict=True):
        yield "failovers_total", {"outcome": outcome}, count


def _replica(now):
    share, *slow = now.slow
    for (name, bounds), *latencies in zip(
        BUCKETS.items(), (now.first_token_s, now.per_token_s), slow, strict=True
    ):
        parts = list(zip((now.requests * (1 - share), now.requests * share), latencies, strict=True))
        yield f"vllm:{name}_count", {}, now.requests
        yield f"vllm:{name}_sum", {}, sum(count * seconds for count, seconds in parts)
        for bound in bounds:
            within = sum(count for count, seconds in parts if seconds <= bound)
            yield f"vllm:{name}_bucket", {"le": str(bound).replace("inf", "+Inf")}, within
    yield "vllm:request_success_total", {}, now.requests
    yield "vllm:generation_tokens_total", {}, 100 * now.requests
    yield "specfleet_drafter_disabled", {}, now.disabled
    if now.disabled:
        return
    yield "specfleet_drafted_tokens_total", {"position": 1}, now.drafted
    yield "specfleet_accepted_tokens_total", {"position": 1}, now.drafted * now.acceptance
    for name, value in {
        "k": now.k,
        "k_pinned": now.pinned,
        "predicted_gain" if now.pinned else "estimated_gain": now.gain,
        "drafter_useless": now.useless,
        "pool_connected": now.linked,
        "pool_deadline_misses_total": now.late,
        "pool_round_trip_seconds_count": now.drafted / 10,
    }.items():
        yield f"specfleet_{name}", {}, value
