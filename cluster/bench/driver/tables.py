"""Benchmark results as tables in a terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from cluster.bench.comparison.pairs import Comparison
from cluster.bench.components.controller_time import REQUESTS, ControllerTime
from cluster.bench.components.gateway import GatewayLoad
from cluster.bench.components.link_time import LinkTime
from cluster.bench.components.memory_time import MemoryTime
from cluster.bench.components.neighbours import Neighbours
from cluster.bench.components.overload import Overload
from cluster.bench.components.priority import Priority
from cluster.bench.components.reuse import Reuse
from cluster.bench.components.routing import Routing
from cluster.bench.figures import Percentiles
from cluster.bench.single import Measurement
from cluster.common.console import out
from configs.models.memory import GIB


def show_measurements(measurements: Sequence[Measurement]) -> None:
    _show(
        (
            "work",
            "tokens/s",
            "goodput",
            "first token, ms\np50 p90 p99",
            "per token, ms\np50 p90 p99",
            "acceptance",
        ),
        (
            (
                each.scenario,
                f"{each.figures.tokens_per_s:.1f}",
                f"{each.figures.goodput_tokens_per_s:.1f}",
                _percentiles(each.figures.first_token_s),
                _percentiles(each.figures.per_token_s),
                " ".join(f"{share:.2f}" for share in each.acceptance) or "-",
            )
            for each in measurements
        ),
    )
    for each in measurements:
        if each.figures.failures:
            count = f"{each.figures.failures} of {each.figures.requests}"
            out.print(
                f"{each.scenario}: {count} requests failed, the first with: {each.figures.first_failure}"
            )


def show_overload(result: Overload) -> None:
    _show(
        ("at ten times capacity", ""),
        (
            ("throughput, to the peak's", f"{result.ratio:.2f}"),
            ("peak, tokens/s", f"{result.peak_tokens_per_s:.1f}"),
            ("answered, refused, failed", f"{result.answered}, {result.refused}, {result.failed}"),
            ("refused after, ms: p50 p90 p99", _percentiles(result.refused_after_s)),
            (
                "GiB before, and after each flood",
                " ".join(f"{each / GIB:.2f}" for each in result.memory_bytes),
            ),
        ),
    )


def show_priority(result: Priority) -> None:
    _show(
        ("a batch key at ten times capacity", ""),
        (
            ("interactive first token, to idle", f"{result.first_token_ratio:.2f}"),
            ("idle first token, ms", f"{result.idle_first_token_s.times(1000):.0f}"),
            ("throughput, to the peak's", f"{result.throughput_ratio:.2f}"),
            ("interactive: answered, failed", f"{result.interactive_answered}, {result.interactive_failed}"),
            ("batch: answered, refused", f"{result.batch_answered}, {result.batch_refused}"),
        ),
    )


def show_neighbours(result: Neighbours) -> None:
    usual_s = result.alone_s.median
    rows = (
        (
            each.request,
            " ".join(map(str, each.statuses)),
            f"{each.stream_s:.2f}",
            f"{each.stream_s.high / usual_s:.1f}",
            f"{each.growth_bytes / GIB:.2f}",
            f"{each.replica_growth_bytes / GIB:.2f}",
        )
        for each in result.disturbances
    )
    _show(
        (
            "another key sends",
            "status",
            "a short stream, s\nmedian (range)",
            "slowest,\nto usual",
            "host grows,\nGiB",
            "replica,\nGiB",
        ),
        (("nothing", "", f"{result.alone_s:.2f}", "", "", ""), *rows),
    )


def show_routing(result: Routing) -> None:
    _show(
        ("first token of later turns", ""),
        (
            ("routed, ms", f"{result.routed_s.times(1000):.0f}"),
            ("at random, ms", f"{result.random_s.times(1000):.0f}"),
            ("times as fast", f"{result.ratio:.2f}"),
        ),
    )


def show_comparison(comparison: Comparison) -> None:
    _show(
        ("work", "rival", "tokens/s\nours, rival", "ratio\nmedian (range)", "first token\nlater by, ms"),
        (
            (
                each.scenario,
                each.rival,
                f"{each.our_tokens_per_s:.1f}, {each.rival_tokens_per_s:.1f}",
                f"{each.ratio:.2f}",
                f"{each.first_token_later_s.times(1000):.0f}",
            )
            for each in comparison.outcomes
        ),
    )
    _show(
        ("server", "start, s", "memory, GiB"),
        (
            (name, f"{each.start_s:.0f}", f"{each.memory_bytes / GIB:.1f}")
            for name, each in comparison.footprints.items()
        ),
    )
    if "table" in comparison.footprints:
        out.print(
            "The table: " + ", ".join(f"K={k} at {batch}" for batch, k in sorted(comparison.table.items()))
        )


def show_gateway(loads: Sequence[GatewayLoad]) -> None:
    out.print("One real gateway, relaying a simulated target. Medians, with their range.")
    _show(
        ("streams", "tokens/s each", "late by, ms", "tokens per core-second"),
        (
            (
                str(each.streams),
                str(each.tokens_per_s_each),
                f"{each.late_s.times(1000):.1f}",
                f"{each.tokens_per_core_s:.0f}",
            )
            for each in loads
        ),
    )


def show_controller(times: Sequence[ControllerTime]) -> None:
    out.print("The real controller, fed by a simulated engine. Medians, with their range.")
    _show(
        ("batch", "requests", "µs a step"),
        ((each.batch, str(each.requests), f"{each.step_s.times(1e6):.0f}") for each in times),
    )


def show_reuse(results: Sequence[Reuse]) -> None:
    _show(
        ("work", "with", "tokens/s", "over without\nmedian (range)"),
        ((each.work, each.helped_by, f"{each.tokens_per_s:.1f}", f"{each.ratio:.2f}") for each in results),
    )


def show_memory(time: MemoryTime) -> None:
    out.print("The real memory, with simulated text. Medians, with their range.")
    row = f"{time.tokens:,}", f"{time.bytes >> 20}", str(REQUESTS), f"{time.step_s.times(1e6):.0f}"
    _show(("remembered tokens", "MiB", "requests", "µs a step"), [row])


def show_link(times: LinkTime) -> None:
    out.print("The real link on loopback, to a pool with a simulated drafter. Medians, with their range.")
    row = str(times.requests), f"{times.link_s.times(1000):.2f}", f"{times.wait_s.times(1000):.2f}"
    _show(("requests", "link, ms a step", "with the pool's bookkeeping"), [row])


def _show(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    out.print(table, soft_wrap=False)


def _percentiles(seconds: Percentiles | None) -> str:
    return (
        " ".join(f"{value * 1000:.0f}" for value in (seconds.p50, seconds.p90, seconds.p99))
        if seconds
        else "-"
    )
