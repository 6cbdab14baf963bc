"""`specfleet cluster verify`: the hosts as they are, against the file that lists them and the fleet."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cluster.deploy import running, staging, survey
from cluster.deploy.fit import Need
from cluster.deploy.nodes import Node, Visit, live_nodes, outcomes, visiting
from cluster.launch import records
from cluster.launch.host_list import Host
from cluster.launch.maintenance import links
from configs.models.checkpoints import Checkpoint

T = TypeVar("T")


@dataclass
class HostReport:
    address: str
    state: str
    """`head`, `worker`, `draining`, `drained` or `missing`."""
    for_drafters: bool = False
    accelerator: str | None = None
    gpus: int = 0
    free_gpus: int = 0
    specfleet: str | None = None
    vllm: str | None = None
    cache: staging.Cache | None = None
    round_trip_ms: dict[str, float | None] = field(default_factory=dict)
    replicas: list[str] = field(default_factory=list)


@dataclass
class Report:
    hosts: list[HostReport]
    problems: list[str]


def verify() -> Report:
    nodes, listed = live_nodes(), records.HOSTS.read() or []
    deployed = running.deployed()
    reports = {node: _report(node, deployed) for node in nodes}
    report = Report(list(reports.values()), [])
    by_address = {node.address: node for node in nodes}
    for host in listed:
        if node := by_address.get(host.address):
            report.problems += _unexpected(host, node)
        elif records.drained(host.address).read():
            report.hosts.append(HostReport(host.address, "drained"))
        else:
            report.hosts.append(HostReport(host.address, "missing"))
            cause = records.refusal(host.address).read() or "check the host, and run `ray up` again"
            report.problems.append(f"{host.address} is listed, but is not in the cluster; {cause}")
    for address in sorted(by_address.keys() - {host.address for host in listed}) if listed else ():
        report.problems.append(f"{address} is in the cluster, but is no longer listed; drain it")
    usable = {node: each for node, each in reports.items() if not node.is_draining}
    with visiting(usable) as visit:
        report.problems += _inspect_hosts(visit, usable, staging.STAGED.read() or [])
    report.problems += [
        f"{each.name} has {each.running} of its {each.wanted} replica(s) running"
        for each in deployed.values()
        if each.running < each.wanted
    ]
    report.problems = list(dict.fromkeys(report.problems))
    return report


def _report(node: Node, deployed: Mapping[str, running.Deployed]) -> HostReport:
    state = "draining" if node.is_draining else "head" if node.is_head else "worker"
    replicas = [name for name, each in deployed.items() for _ in each.on(node.id)]
    facts = node.for_drafters, node.accelerator, node.gpus, node.free_gpus
    return HostReport(node.address, state, *facts, replicas=sorted(replicas))


def _unexpected(host: Host, node: Node) -> Iterator[str]:
    if host.accelerator == "cpu" or (host.accelerator is None and host.gpus is None):
        return
    wrong_count = node.gpus != host.gpus if host.gpus is not None else not node.gpus
    if wrong_count or (node.gpus and host.accelerator not in (None, "gpu", node.accelerator)):
        listed = f"{'' if host.gpus is None else host.gpus} {host.accelerator or 'GPU(s)'}".strip()
        found = f"{node.gpus} {node.accelerator or 'GPU(s)'}"
        yield f"{host.address} is listed with {listed}, but Ray sees {found}; check `amd-smi list` there"


def _inspect_hosts(
    visit: Visit, reports: Mapping[Node, HostReport], staged: Sequence[tuple[Need, list[Checkpoint]]]
) -> list[str]:
    problems: list[str] = []

    def ask(function: Callable[..., T], arguments: Mapping[Node, tuple[Any, ...]]) -> dict[Node, T]:
        answers, failures = outcomes(visit.start(function, arguments))
        problems.extend(failures)
        return answers

    facts = ask(survey.facts, {node: (node,) for node in reports})
    for node, fact in facts.items():
        reports[node].specfleet, reports[node].vllm = fact.specfleet, fact.vllm
        problems += [f"{node.address}: {text}" for text in fact.problems]
    problems += survey.differences(facts)
    wanted = {node: ([c for need, some in staged if need.may_use(node) for c in some],) for node in facts}
    for node, cache in ask(staging.inspect, wanted).items():
        reports[node].cache = cache
        problems += [f"{node.address} lacks {name}; deploy again to stage it" for name in cache.missing_bytes]
    ports = ask(links.open_echo, {node: (node.address,) for node in facts})
    peers = {node: ({n.address: port for n, port in ports.items() if n != node},) for node in ports}
    for node, times in ask(links.round_trips_ms, peers).items():
        reports[node].round_trip_ms = times
        if cut_off := ", ".join(address for address, ms in times.items() if ms is None):
            problems.append(f"{node.address} cannot reach {cut_off}; open all TCP ports between the hosts")
    return problems


def table(report: Report) -> str:
    """Plain columns, so that no address is ever wrapped or cut."""
    rows = [("host", "state", "GPUs", "specfleet", "vLLM", "disk free", "slowest link", "replicas")]
    for host in report.hosts:
        slowest = max(filter(None, host.round_trip_ms.values()), default=None)
        replicas = (
            name if count == 1 else f"{count} {name}" for name, count in Counter(host.replicas).items()
        )
        row = (
            host.address,
            host.state + (", drafters" if host.for_drafters else ""),
            f"{host.gpus} {host.accelerator or 'GPU'}, {host.free_gpus} free" if host.gpus else "-",
            host.specfleet or "-",
            host.vllm or "-",
            f"{host.cache.free_bytes / 1e9:.0f} GB" if host.cache else "-",
            f"{slowest:.2f} ms" if slowest else "-",
            ", ".join(replicas) or "-",
        )
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
