"""The options of `specfleet simulate` and `specfleet plan`. `docs/scaling.md` explains them."""

import math
from pathlib import Path
from typing import Annotated

import typer

from cluster.commands.arguments import Json, Source
from cluster.common.console import err, print_json
from configs.schema.policy import MAX_REPLICAS

MAX_TOKENS = 10_000_000

app = typer.Typer()


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1e7:
        raise typer.BadParameter(f"should be above 0, and at most 10,000,000; found {value:g}")
    return value


def _finite(value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise typer.BadParameter("should be a number")
    return value


ModelName = Annotated[str | None, typer.Option("--model", help="Only this one of the fleet's.")]
Tokens = Annotated[int | None, typer.Option(min=1, max=MAX_TOKENS, help="In a mean request.")]
Target = Annotated[float | None, typer.Option(callback=_positive, help="In place of the policy's target.")]
Acceptance = Annotated[
    float | None,
    typer.Option(min=0, max=1, callback=_finite, help="A draft token's chance. By default, as published."),
]


@app.command()
def simulate(
    source: Source,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            help="latency, throughput, cost or a file, in place of the fleet's. Or MODEL=POLICY, for one."
        ),
    ] = None,
    trace: Annotated[
        list[str] | None, typer.Option(help="daily (the default), bursty, shifting, steady, or a file.")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(callback=_positive, help="A built-in trace's peak, in requests a second.")
    ] = None,
    model: ModelName = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="The cluster's. By default, no limit.")] = None,
    max_replicas: Annotated[
        int | None, typer.Option(min=1, max=MAX_REPLICAS, help="In place of the policy's.")
    ] = None,
    first_token_ms: Target = None,
    per_token_ms: Target = None,
    prompt_tokens: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_TOKENS, help="By default 1000. --calibrate keeps the benchmark's."),
    ] = None,
    answer_tokens: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_TOKENS, help="By default 300, or the benchmark's with --calibrate."),
    ] = None,
    acceptance: Acceptance = None,
    calibrate: Annotated[Path | None, typer.Option(help="The output of `specfleet bench --json`.")] = None,
    against_ray: Annotated[
        bool, typer.Option("--against-ray", help="Tune the policy and Ray Serve's default, and compare.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="A PNG, SVG or PDF file.")] = None,
    as_json: Json = False,
) -> None:
    """Predict latency and GPU-hours for a fleet, a policy and a traffic trace."""
    from cluster.simulate import simulation, tables
    from cluster.simulate.subjects import DEFAULT_POLICY, chosen_models, policies_for

    models = chosen_models(source, model)
    changes = {"max_replicas": max_replicas, "first_token_ms": first_token_ms, "per_token_ms": per_token_ms}
    options = simulation.SimulationOptions(
        models=models,
        policies=policies_for(models, policy or [], changes),
        traces=trace or ["daily"],
        rate=rate,
        gpus=gpus,
        prompt_tokens=prompt_tokens,
        answer_tokens=answer_tokens,
        acceptance=acceptance,
        bench_result=calibrate,
        against_ray=against_ray,
        seed=seed,
        plot=plot,
    )
    found = simulation.run_simulation(options)
    if calibrate and prompt_tokens:
        _note("a calibrated engine keeps the benchmark's prompts, whatever --prompt-tokens says")
    for each in models:
        if not (policy or each.autoscale):
            _note(f"this is {each.name} with `autoscale: {DEFAULT_POLICY}`; without it, it keeps one replica")
    (print_json if as_json else tables.show_simulation)(found)


@app.command()
def plan(
    source: Source,
    rate: Annotated[
        float | None, typer.Option(callback=_positive, help="The load, in requests a second.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(help="Or a file of traffic, to plan for its busiest minutes.")
    ] = None,
    policy: Annotated[
        str, typer.Option(help="Its targets and headroom: a name or a file, in place of the fleet file's.")
    ] = "",
    model: ModelName = None,
    first_token_ms: Target = None,
    per_token_ms: Target = None,
    prompt_tokens: Tokens = None,
    answer_tokens: Tokens = None,
    acceptance: Acceptance = None,
    runners_up: Annotated[int, typer.Option(min=0, help="How many to show.")] = 5,
    as_json: Json = False,
) -> None:
    """Choose the TP, drafter, placement and replica count that carry a load on the fewest GPUs."""
    from cluster.simulate import planning, tables
    from cluster.simulate.subjects import chosen_models, only, policies_for

    subject = only(chosen_models(source, model), "a plan")
    (rules,) = policies_for(
        [subject], [policy], {"first_token_ms": first_token_ms, "per_token_ms": per_token_ms}
    )
    load = planning.load_to_carry(subject, rate, trace, prompt_tokens, answer_tokens)
    found = planning.plan(subject, rules, *load, acceptance, runners_up)
    if (policy or subject.autoscale) and (count := found.best.replicas) > rules.max_replicas:
        _note(f"the plan needs {count} replicas; raise the policy's max_replicas of {rules.max_replicas}")
    (print_json if as_json else tables.show_plan)(found)


def _note(text: str) -> None:
    err.print(f"note: {text}", style="yellow")
