"""Simulations and plans, for a terminal."""

import math
from collections.abc import Iterable

from autoscale.simulation.latency import GOAL
from autoscale.simulation.outcome import NEVER_S
from autoscale.simulation.planner import Layout
from cluster.bench.figures import Percentiles
from cluster.common.console import out, print_columns
from cluster.simulate.figures import ModelFigures, RayComparison, Simulation
from cluster.simulate.planning import LayoutRanking


def show_simulation(simulation: Simulation) -> None:
    out.print(
        f"SIMULATED, with an engine {simulation.engine} and answers of {simulation.lengths.answer} tokens."
    )
    for run in simulation.runs:
        for figures in run.models:
            out.print(f"\n{figures.model} on {run.trace}", style="bold")
            print_columns(_lines(figures))
        if run.against_ray:
            _show_comparison(run.against_ray)
    if simulation.calibration_checks:
        rows = [
            (
                each.scenario,
                each.figure,
                f"{each.measured:.1f}",
                f"{each.predicted:.1f}",
                f"{each.error:+.0%}",
            )
            for each in simulation.calibration_checks
        ]
        out.print()
        print_columns([("left out of the fit", "", "measured", "simulated", "error"), *rows])


def show_plan(plan: LayoutRanking) -> None:
    out.print(
        f"SIMULATED, with engines estimated for {plan.accelerator}.\n"
        f"{plan.model}: {plan.requests_per_s:g} requests a second, of {plan.lengths.prompt} tokens in and "
        f"{plan.lengths.answer} out.\n{GOAL:.0%} get a first token in {plan.first_token_ms:g} ms, "
        f"and the rest in {plan.per_token_ms:g} ms each.\n"
    )
    header = ("", "GPUs", "TP", "replicas", "method", "placement", "K", "first, ms", "per token, ms")
    rows = [("best", plan.best), *(("", each) for each in plan.runners_up)]
    if plan.best.method and plan.no_drafter:
        rows.append(("no drafter", plan.no_drafter))
    print_columns([header, *((label, *_cells(layout)) for label, layout in rows)])
    if plan.best.drafter:
        out.print(f"\nThe best drafts with {plan.best.drafter}.")
    if plan.best.method:
        out.print(_saving(plan.best, plan.no_drafter))


def _saving(best: Layout, plain: Layout | None) -> str:
    if plain is None:
        return "Without a drafter, no layout meets the targets."
    per_token = f"a token takes {best.per_token_ms:.1f} ms in place of {plain.per_token_ms:.1f}"
    return f"Speculation saves {plain.gpus - best.gpus} of {plain.gpus} GPUs, and {per_token}."


def _lines(figures: ModelFigures) -> Iterable[tuple[str, str]]:
    peak = f"{figures.peak_requests_per_s:,.2f}"
    targets = (
        f"{figures.first_token_target_ms:g} ms to a first token and {figures.per_token_target_ms:g} per token"
    )
    yield "requests", f"{figures.requests:,} in {figures.hours:.3g} h, at up to {peak} a second"
    if figures.refused:
        yield "refused", f"{figures.refused:,}, with a 429"
    if figures.first_token_s or figures.refused:
        yield "attainment", f"{_floored(figures.attainment)} within {targets}"
    if (later := figures.attainment_after_start) and later > figures.attainment + 0.001:
        yield (
            "once started",
            f"{_floored(later)}, without the cold start of the first {figures.start_s / 60:g} minutes",
        )
    yield "first token", _milliseconds(figures.first_token_s)
    yield "per token", _milliseconds(figures.per_token_s)
    yield "replicas", f"{figures.fewest_replicas} to {figures.most_replicas}"
    if figures.pool_hours:
        yield "drafter pool", f"{figures.pool_hours:,.1f} replica-hours"
    yield "cost", f"{figures.gpu_hours:,.1f} GPU-hours, {figures.replica_hours:,.1f} replica-hours"


def _show_comparison(comparison: RayComparison) -> None:
    sides = {"specfleet": comparison.ours, "Ray's default": comparison.ray_default}
    sides["Ray's default, target only"] = comparison.ray_default_target_only
    rows = [(name, _floored(side.attainment), f"{side.replica_hours:,.1f}") for name, side in sides.items()]
    if comparison.ideal_replica_hours:
        rows.append(("ideal", _floored(GOAL), f"{comparison.ideal_replica_hours:,.1f}"))
    out.print()
    print_columns([("tuned for this trace", "attainment", "replica-hours"), *rows])
    if comparison.saving is None:
        out.print(f"They cannot be compared, because one does not reach {GOAL:.0%}.")
    else:
        fewer = "fewer" if comparison.saving >= 0 else "more"
        out.print(f"specfleet takes {abs(comparison.saving):.1%} {fewer} hours than Ray's default.")
    for name, side in sides.items():
        out.print(
            f"{name}: {', '.join(f'{key}={value}' for key, value in side.settings.items())}", style="dim"
        )


def _cells(layout: Layout) -> tuple[str, ...]:
    return (
        str(layout.gpus),
        str(layout.tensor_parallel),
        f"{layout.replicas} + {layout.pool_replicas} pool" if layout.pool_replicas else str(layout.replicas),
        layout.method or "none",
        layout.placement or "",
        f"{layout.k:g}",
        f"{layout.first_token_ms:.0f}",
        f"{layout.per_token_ms:.1f}",
    )


def _milliseconds(times: Percentiles | None) -> str:
    if times is None:
        return "no requests"
    return ", ".join(
        f"{name} never" if seconds > NEVER_S / 2 else f"{name} {1000 * seconds:,.1f} ms"
        for name, seconds in vars(times).items()
    )


def _floored(share: float) -> str:
    """So that a near miss is not shown as 99.00%."""
    return f"{math.floor(share * 10_000 + 1e-9) / 10_000:.2%}"
