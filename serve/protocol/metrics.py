"""Prometheus metrics: our own metric families, and the merging of all replicas' metrics into one page."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from serve.protocol.reports import (
    GatewayReport,
    LearningState,
    LinkState,
    PoolReport,
    SpeculationState,
    Traffic,
    UsageRow,
)

_RUNNING, _WAITING, _KV_USE = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
)
_FIRST_TOKEN, _PER_TOKEN = "vllm:time_to_first_token_seconds", "vllm:request_time_per_output_token_seconds"
_POOL_LOAD = (
    (GaugeMetricFamily, "targets", "targets", "Target replicas linked to it."),
    (GaugeMetricFamily, "requests", "requests", "Requests that it holds."),
    (GaugeMetricFamily, "kv_use", "kv_use", "The share of its KV cache in use."),
    (CounterMetricFamily, "passes", "passes", "Passes of its drafter."),
    (CounterMetricFamily, "answering_seconds", "answering_s", "Time on passes that a target waited for."),
    (CounterMetricFamily, "preparing_seconds", "preparing_s", "Time on reading prompts and drafting ahead."),
)
_MODEL_GAUGES = {
    "replicas": "Replicas that answer.",
    "replicas_wanted": "Replicas that the policy asks for.",
    "replicas_granted": "Those for which the cluster has room.",
    "replicas_min": "The policy's minimum.",
    "replicas_max": "The policy's maximum.",
    "replica_gpus": "GPUs that one replica takes.",
    "replica_capacity_per_second": "Requests that one replica can take within the latency targets.",
    "engine_crashes": "Engines that died or froze in the last 30 minutes.",
    "first_token_target_seconds": "The policy's target for the time to a first token.",
    "per_token_target_seconds": "The policy's target for the time between tokens.",
}


@dataclass(frozen=True)
class _Families:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def exposition(families: Iterable[Metric]) -> bytes:
    return generate_latest(_Families(families))


def joined(pages: Iterable[tuple[Mapping[str, str], bytes]]) -> list[Metric]:
    """One family for each name, with every page's samples under that page's labels."""
    families: dict[str, Metric] = {}
    for labels, page in pages:
        for family in text_string_to_metric_families(page.decode()):
            whole = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            whole.samples += [
                sample._replace(labels={**sample.labels, **labels}) for sample in family.samples
            ]
    return list(families.values())


def _predicted_gain(state: SpeculationState) -> float | None:
    """A pinned K never times K=0, so only this can show that it loses."""
    rates = state.tokens_per_s
    return rates[state.k] / rates[0] if state.k in rates and rates.get(0) else None


def speculation_families(state: SpeculationState) -> Iterator[Metric]:
    gauges = {
        "k": (state.k, "Draft tokens per step, as settled on or pinned."),
        "k_pinned": (state.mode != "adaptive", "1 while K is pinned."),
        "accepted_length": (state.accepted_length, "Tokens that a request gains in a step, lately."),
        "estimated_gain": (state.estimated_gain, "Recent throughput over that at K=0, once it is known."),
        "predicted_gain": (_predicted_gain(state), "The same, as the cost model predicts it."),
        "saved_seconds": (state.saved_s, "How much longer the engine would have taken at K=0."),
        "remembered_tokens": (state.remembered_tokens, "Tokens in the memory of earlier answers."),
        "drafter_useless": (state.drafter_useless, "1 while almost no draft is accepted."),
    }
    for name, (value, meaning) in gauges.items():
        if value is not None:
            yield GaugeMetricFamily(f"specfleet_{name}", meaning, float(value))
    yield CounterMetricFamily("specfleet_lookup_tokens", "Looked-up tokens verified.", state.lookup_tokens)
    yield CounterMetricFamily(
        "specfleet_lookup_accepted_tokens", "And accepted.", state.lookup_accepted_tokens
    )
    counters = (
        ("drafted_tokens", "Draft tokens verified.", "position", enumerate(state.drafted_tokens, 1)),
        ("accepted_tokens", "Draft tokens accepted.", "position", enumerate(state.accepted_tokens, 1)),
        ("steps", "Decoding steps, by the K chosen.", "k", enumerate(state.steps_by_k)),
        ("launches", "Steps, by how they were launched.", "launch", state.steps_by_launch.items()),
    )
    for name, meaning, label, counts in counters:
        family = CounterMetricFamily(f"specfleet_{name}", meaning, labels=[label])
        for index, count in counts:
            family.add_metric([str(index)], count)
        yield family
    if state.link:
        yield from _link_families(state.link)


def learning_families(state: LearningState) -> Iterator[Metric]:
    for name, meaning, value in (
        ("round", "The round whose drafter is in use. 0 is the fleet file's own.", state.round),
        ("gain", "What its rounds added to the acceptance on held-out text.", state.gain),
        ("samples", "Requests that are kept to learn from.", state.samples),
    ):
        yield GaugeMetricFamily(f"specfleet_learning_{name}", meaning, value)


def _link_families(link: LinkState) -> Iterator[Metric]:
    yield GaugeMetricFamily("specfleet_pool_connected", "1 while linked to the pool.", link.connected)
    for name, meaning, seconds in (
        ("round_trip", "From asking for drafts to having them.", link.round_trip_s),
        ("link", "The part of that outside the pool's own work.", link.link_s),
    ):
        yield SummaryMetricFamily(f"specfleet_pool_{name}_seconds", meaning, link.answers, seconds)
    for name, meaning, count in (
        ("deadline_misses", "Steps that went on without the drafts they waited for.", link.deadline_misses),
        ("drafts", "Drafts received.", link.drafts),
        ("run_ahead_hits", "Those that were ready before they were asked for.", link.prepared_drafts),
    ):
        yield CounterMetricFamily(f"specfleet_pool_{name}", meaning, count)


def model_families(gauges: Mapping[str, Mapping[str, float | None]]) -> Iterator[Metric]:
    for name, meaning in _MODEL_GAUGES.items():
        family = GaugeMetricFamily(f"specfleet_{name}", meaning, labels=["model"])
        for model, values in gauges.items():
            if (value := values[name]) is not None:
                family.add_metric([model], value)
        yield family


def gateway_families(reports: Iterable[GatewayReport]) -> list[Metric]:
    requests = CounterMetricFamily(
        "specfleet_requests",
        "Requests that have ended.",
        labels=["model", "key", "status", "gateway", "throttled"],
    )
    failovers = CounterMetricFamily(
        "specfleet_failovers", "Requests that lost a replica.", labels=["model", "outcome", "gateway"]
    )
    waiting = GaugeMetricFamily(
        "specfleet_gateway_waiting", "Requests that wait for a replica.", labels=["model", "gateway"]
    )
    for report in reports:
        for (model, key, status, is_throttled), count in report.requests.items():
            requests.add_metric(
                [model, key, str(status), report.gateway, "true" if is_throttled else ""], count
            )
        for model, outcomes in report.failovers.items():
            waiting.add_metric([model, report.gateway], report.waiting[model])
            for outcome, count in outcomes.items():
                failovers.add_metric([model, outcome, report.gateway], count)
    return [requests, failovers, waiting]


def usage_families(rows: Sequence[UsageRow]) -> Iterator[Metric]:
    """`rows` has one for each key and model."""
    for name, meaning in (
        ("prompt_tokens", "Tokens in prompts."),
        ("cached_tokens", "Those that were found in the prefix cache."),
        ("generated_tokens", "Tokens in answers."),
    ):
        family = CounterMetricFamily(f"specfleet_{name}", meaning, labels=["model", "key"])
        for row in rows:
            family.add_metric([row.model, row.key], getattr(row, name))
        yield family


def pool_families(
    pools: Mapping[str, list[PoolReport] | None], sizes: Mapping[str, int] | None = None
) -> Iterator[Metric]:
    """A shared pool's metrics are repeated for each model. Pass `sizes` if the reports cover one node."""
    if not pools:
        return
    replicas = GaugeMetricFamily("specfleet_pool_replicas", "Pool replicas that answer.", labels=["model"])
    for model, reports in pools.items():
        replicas.add_metric([model], sizes[model] if sizes else len(reports or ()))
    yield replicas
    for kind, name, field, meaning in _POOL_LOAD:
        family = kind(f"specfleet_pool_{name}", meaning, labels=["model", "replica"])
        for model, reports in pools.items():
            for report in reports or ():
                family.add_metric([model, report.replica], getattr(report.load, field))
        yield family


class TrafficMeter:
    """Reads load and latency from vLLM's metrics. Latency is the mean over the last readings that saw any."""

    def __init__(self, registry: CollectorRegistry, readings: int) -> None:
        names = [_RUNNING, _WAITING, _KV_USE, f"{_FIRST_TOKEN}_sum", f"{_PER_TOKEN}_sum"]
        self._registry = registry.restricted_registry(
            [*names, f"{_FIRST_TOKEN}_count", f"{_PER_TOKEN}_count"]
        )
        self._totals = {name: deque([(0.0, 0.0)], maxlen=readings) for name in (_FIRST_TOKEN, _PER_TOKEN)}

    def read(self) -> Traffic:
        values = {
            sample.name: sample.value for family in self._registry.collect() for sample in family.samples
        }
        means = []
        for name, totals in self._totals.items():
            seconds, count = values.get(f"{name}_sum", 0.0), values.get(f"{name}_count", 0.0)
            if count > totals[-1][1]:
                totals.append((seconds, count))
            means.append((seconds - totals[0][0]) / (count - totals[0][1]) if count else None)
        return Traffic(
            int(values.get(_RUNNING, 0)), int(values.get(_WAITING, 0)), values.get(_KV_USE, 0.0), *means
        )
