"""Plots of benchmark results."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cluster.bench.comparison.pairs import Comparison
from cluster.bench.figures import Percentiles
from cluster.bench.single import Measurement

OURS, THEIRS = "#d1495b", "#8d99ae"


def plot_measurements(measurements: Sequence[Measurement], path: Path) -> None:
    """Throughput and latency by load, and K over time if the endpoint reported it."""
    followed = [each for each in measurements if each.k_over_time]
    figure = Figure(figsize=(11, 7), layout="constrained")
    speed, first_token, per_token = (figure.add_subplot(2, 2, place) for place in (1, 3, 4))
    names = [_literal(each.scenario) for each in measurements]
    speed.bar_label(
        speed.barh(names, [each.figures.tokens_per_s for each in measurements], color=OURS), fmt="%.1f"
    )
    speed.set(xlabel="tokens a second")
    speed.invert_yaxis()
    _plot_latency(
        first_token, "to the first token", names, [each.figures.first_token_s for each in measurements]
    )
    _plot_latency(
        per_token, "for each further token", names, [each.figures.per_token_s for each in measurements]
    )
    if followed:
        over_time = figure.add_subplot(2, 2, 2)
        for each in followed:
            seconds, ks = zip(*each.k_over_time, strict=True)
            over_time.step(seconds, ks, where="post", label=_literal(each.scenario))
        over_time.set(xlabel="seconds", ylabel="K", ylim=(-0.2, None))
        over_time.legend()
    figure.savefig(path, dpi=120)


def _plot_latency(axes: Axes, what: str, names: Sequence[str], times: Sequence[Percentiles | None]) -> None:
    medians = [1000 * each.p50 if each else 0 for each in times]
    tails = [1000 * (each.p99 - each.p50) if each else 0 for each in times]
    axes.barh(names, medians, xerr=[[0] * len(names), tails], color=THEIRS)
    axes.set(xlabel=f"ms {what}: median, and a line to p99")
    axes.invert_yaxis()


def plot_comparison(comparison: Comparison, path: Path) -> None:
    """A panel for each load: each rival's throughput as a share of ours, with the range over the pairs."""
    scenarios = list(dict.fromkeys(outcome.scenario for outcome in comparison.outcomes))
    rows = math.ceil(len(scenarios) / 3)
    columns = math.ceil(len(scenarios) / rows)
    height = 0.9 + 0.3 * (1 + len(comparison.outcomes) / len(scenarios))
    figure = Figure(figsize=(3.6 * columns + 0.6, height * rows + 0.4), layout="constrained")
    for place, scenario in enumerate(scenarios, 1):
        outcomes = [outcome for outcome in comparison.outcomes if outcome.scenario == scenario]
        axes = figure.add_subplot(rows, columns, place)
        axes.barh("specfleet", 1, color=OURS)
        for outcome in outcomes:
            share, low, high = 1 / outcome.ratio.median, 1 / outcome.ratio.high, 1 / outcome.ratio.low
            axes.barh(outcome.rival, share, xerr=[[share - low], [high - share]], color=THEIRS)
        axes.axvline(1, color=OURS, linewidth=0.8)
        axes.set_title(_literal(scenario), fontsize=10)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("throughput, with specfleet's as 1 (longer is faster)", fontsize=10)
    figure.savefig(path, dpi=110)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")
