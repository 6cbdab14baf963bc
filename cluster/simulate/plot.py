"""A simulation as a picture: a column for each trace, and a colour for each model."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from autoscale.simulation.outcome import SimulationResult
from autoscale.simulation.traces import HOUR_S, TICK_S, Floats
from configs.errors import UserError

PANELS = ("requests/s", "replicas ready\n(dotted: held)", "K", "ms per token", "attainment, %")


def plot(runs: Mapping[str, Sequence[SimulationResult]], path: Path) -> None:
    figure = Figure(figsize=(2 + 5 * len(runs), 8), layout="constrained")
    figure.suptitle("Simulated, not measured")
    grid = figure.subplots(len(PANELS), len(runs), sharex="col", squeeze=False)
    for column, (trace, outcomes) in zip(grid.T, runs.items(), strict=True):
        for index, outcome in enumerate(outcomes):
            hours = np.arange(len(outcome.arrived)) * TICK_S / HOUR_S
            style = {"color": f"C{index}", "linewidth": 0.9}
            for axes, values in zip(column, _series(outcome), strict=True):
                axes.plot(hours, values, label=outcome.service.name.replace("$", r"\$"), **style)
            column[1].plot(hours, outcome.held, linestyle=":", **style)
        for axes, label in zip(column, PANELS, strict=True):
            axes.set(ylabel=label, ylim=(0, 1.05 * axes.get_ylim()[1]))
            axes.spines[["top", "right"]].set_visible(False)
        column[0].set_title(trace.replace("$", r"\$"))
        column[0].legend(frameon=False)
        column[-1].set_xlabel("hours")
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise UserError(f"--plot {path}: {error.strerror}") from None


def _series(outcome: SimulationResult) -> tuple[Floats, ...]:
    per_token_ms = 1000 * outcome.latencies.per_token.mean_s
    return outcome.service.trace.requests_per_s, outcome.ready, outcome.k, per_token_ms, 100 * outcome.met
