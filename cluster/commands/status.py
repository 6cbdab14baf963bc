"""`specfleet status`: each replica's K, acceptance, latency and load."""

import time
from typing import Annotated

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from cluster.commands.arguments import Json, Port, Url, fleet_client
from cluster.common.client import FleetClient
from cluster.common.console import out, print_json
from configs.errors import UserError
from serve.protocol.reports import (
    FleetReport,
    LearningState,
    LinkState,
    ModelReport,
    PoolReport,
    ReplicaReport,
    SpeculationState,
)

WATCH_PERIOD_S = 1.0


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh every second.")] = False,
    url: Url = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Show each replica's K, acceptance, latency and load."""
    client = fleet_client(url, port)
    if as_json:
        print_json(client.report(), one_line=watch)
        while watch:
            time.sleep(WATCH_PERIOD_S)
            print_json(client.report(), one_line=True)
    elif watch:
        _watch(client)
    else:
        out.print(render(client.report()), soft_wrap=False)


def _watch(client: FleetClient) -> None:
    view = render(client.report())  # A wrong address should fail at once.
    with Live(console=out, auto_refresh=False) as live:
        while True:
            if out.is_terminal:
                live.update(view, refresh=True)
            else:
                out.print(view, soft_wrap=False)
            time.sleep(WATCH_PERIOD_S)
            try:
                view = render(client.report())
            except UserError as error:
                view = Text(str(error), "red")


def render(report: FleetReport) -> RenderableType:
    parts: list[RenderableType] = []
    for model in report.models:
        parts.append(Text(_heading(model), "bold"))
        parts += (
            map(_replica, model.replicas) if model.replicas else [Text("  no replica answers yet", "yellow")]
        )
        if scaling := model.scaling:
            count = f"{len(model.replicas)} running, {scaling.wanted} wanted: {scaling.reason}"
            parts.append(Text.assemble(("  replicas  ", "dim"), count))
        if model.pool is not None:
            parts += map(_pool, model.pool) if model.pool else [Text("  no pool replica answers", "yellow")]
    return Group(*parts)


def _heading(model: ModelReport) -> str:
    if model.method is None:
        return f"{model.name}: no speculation"
    mode = f"K adaptive, up to {model.max_k}" if model.k == "adaptive" else f"K pinned at {model.k}"
    return f"{model.name}: drafted by {model.drafter or model.method}; {mode}"


def _replica(replica: ReplicaReport) -> Table:
    traffic = replica.traffic
    rows = [
        ("replica", f"{replica.replica}{replica.node and f' on {replica.node}'} (runner {replica.runner})"),
        ("load", f"{traffic.running} running, {traffic.waiting} queued, KV cache {traffic.kv_use:.0%} used"),
        (
            "latency",
            f"first token {_ms(traffic.time_to_first_token_s)}, per token {_ms(traffic.time_per_token_s)}",
        ),
        *(_speculation(replica.speculation) if replica.speculation else ()),
        *(_link(replica.speculation.link) if replica.speculation else ()),
        *(_learning(replica.learning) if replica.learning else ()),
        *(("warning", warning) for warning in replica.warnings),
    ]
    table = Table.grid(padding=(0, 2))
    for label, value in rows:
        table.add_row(Text(f"  {label}", "dim"), Text(value, "yellow" if label == "warning" else ""))
    return table


def _learning(state: LearningState) -> list[tuple[str, str]]:
    drafter = f"round {state.round}, {100 * state.gain:+.1f} points" if state.round else "not tuned yet"
    running = [f"round {each.number}: {each.note}" for each in state.rounds if each.outcome == "running"]
    return [("learning", "; ".join([drafter, f"{state.samples:,} requests kept", *running]))]


def _speculation(state: SpeculationState) -> list[tuple[str, str]]:
    positions = zip(state.accepted_tokens, state.drafted_tokens, strict=True)
    return [
        ("K", f"{state.k}. {state.reason}"),
        ("gain", _gain(state)),
        ("saved", _saved(state.saved_s)),
        (
            "predicted tokens/s",
            "  ".join(f"K={k}: {rate:.1f}" for k, rate in sorted(state.tokens_per_s.items())) or "-",
        ),
        ("accepted length", f"{state.accepted_length:.2f} tokens a step" if state.accepted_length else "-"),
        ("accepted/drafted", "  ".join(f"{hits}/{drafts}" for hits, drafts in positions if drafts) or "-"),
        (
            "copied drafts",
            f"{state.lookup_accepted_tokens}/{state.lookup_tokens}" if state.lookup_tokens else "-",
        ),
        *([] if state.remembered_tokens is None else [("memory", f"{state.remembered_tokens:,} tokens")]),
        *(
            (f"adapter {name}", f"{chances[0]:.0%} of first draft tokens accepted")
            for name, chances in state.acceptance_by_adapter.items()
        ),
    ]


def _gain(state: SpeculationState) -> str:
    if state.estimated_gain is not None:
        return f"{state.estimated_gain:.2f}x over K=0, lately"
    if state.link and not state.link.connected:
        return "unknown without the pool"
    advice = "" if state.mode == "adaptive" else "; K is pinned, so free it or pin 0 for a while"
    return f"unknown until K=0 has been timed at this load{advice}"


def _saved(seconds: float) -> str:
    amount = f"{abs(seconds) / 3600:,.1f} h" if abs(seconds) >= 3600 else f"{abs(seconds):.1f} s"
    return (
        f"{amount} of the engine's time {'saved' if seconds > 0 else 'lost'} since it started"
        if seconds
        else "-"
    )


def _link(link: LinkState | None) -> list[tuple[str, str]]:
    if not (link and link.answers):
        return []
    ahead = f"{link.prepared_drafts / max(link.drafts, 1):.0%} drafted ahead"
    round_trip = f"round trip {link.round_trip_s / link.answers * 1000:.1f} ms"
    return [("pool link", f"{round_trip}, {ahead}, {link.deadline_misses} late")]


def _pool(report: PoolReport) -> Text:
    load = report.load
    holds = f"{load.targets} target(s), {load.requests} request(s), KV cache {load.kv_use:.0%} used"
    return Text.assemble(("  pool  ", "dim"), f"{report.replica}: {holds}")


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.0f} ms"
