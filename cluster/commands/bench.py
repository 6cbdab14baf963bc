"""The options of `specfleet bench`. `docs/bench.md` explains them."""

from pathlib import Path
from typing import Annotated

import typer

from cluster.bench.comparison.rivals import DEFAULT_RIVALS, Rival
from cluster.bench.comparison.suite import BUILT_IN_SUITE, POOL_SUITE, Contest, load_suite
from cluster.bench.scenario import BUILT_IN_TRACE, Scales, scenarios_for
from cluster.commands.arguments import Json, ModelName
from configs.errors import UserError
from configs.load.loading import DEFAULT_RECIPE


def bench(
    target: Annotated[
        str, typer.Argument(help="An OpenAI-compatible URL, a fleet file or a recipe.")
    ] = DEFAULT_RECIPE,
    model: ModelName = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(help="chat (the default), maths, code, code-edit, multi-turn, agent, or a file."),
    ] = None,
    concurrency: Annotated[
        str | None, typer.Option(help="Streams at once, such as 1,8,32. By default 1.")
    ] = None,
    rate: Annotated[str | None, typer.Option(help="Poisson arrivals a second, such as 0.5,2.")] = None,
    trace: Annotated[
        str | None, typer.Option(help=f"A file of phases or of requests, or `{BUILT_IN_TRACE}`.")
    ] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, help="For each run. By default, twice the streams.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="For each answer. By default 64.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, max=2, help="By default 0.")] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000)] = 3,
    first_token_ms: Annotated[float, typer.Option(min=0, help="The latency target, for goodput.")] = 2000,
    per_token_ms: Annotated[float, typer.Option(min=0, help="The latency target, for goodput.")] = 200,
    k: Annotated[str | None, typer.Option(help="Run the fleet file at this K.")] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help=f"Short for --against {DEFAULT_RIVALS}.")
    ] = False,
    against: Annotated[
        str | None,
        typer.Option(help="Rivals: none, vllm:K, ngram:K, table, pinned:K, colocated, colocated:all."),
    ] = None,
    suite: Annotated[
        str | None, typer.Option(help=f"A file of comparisons, `{BUILT_IN_SUITE}` or `{POOL_SUITE}`.")
    ] = None,
    gateway: Annotated[
        bool, typer.Option("--gateway", help="Measure the gateway alone, without a model.")
    ] = False,
    controller: Annotated[
        bool, typer.Option("--controller", help="Measure the K controller's own time, without a model.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw the results in this PNG or SVG file.")
    ] = None,
    as_json: Json = False,
    link: Annotated[
        bool, typer.Option("--link", help="Measure the link to a pool, without a model.")
    ] = False,
    no_lookup: Annotated[
        bool, typer.Option("--no-lookup", help="Run the fleet file without prompt lookup.")
    ] = False,
    overload: Annotated[
        bool, typer.Option("--overload", help="Send ten times what the fleet file can serve.")
    ] = False,
    routing: Annotated[
        bool, typer.Option("--routing", help="Hold conversations with two replicas, routed and at random.")
    ] = False,
    neighbours: Annotated[
        bool, typer.Option("--neighbours", help="Time one key's stream while another sends costly requests.")
    ] = False,
    priority: Annotated[
        bool,
        typer.Option("--priority", help="Time an interactive key while a batch key floods the fleet file."),
    ] = False,
    scale_rate: Annotated[
        float | None, typer.Option(min=1e-6, max=1e6, help="Multiplies a trace's rate of requests.")
    ] = None,
    scale_lengths: Annotated[
        float | None, typer.Option(min=1e-6, max=100, help="Multiplies their lengths.")
    ] = None,
    earlier: Annotated[
        list[str] | None,
        typer.Option(help="Serve this workload first, and time the gain of `memory` and `learn`."),
    ] = None,
    prediction: Annotated[
        bool, typer.Option("--prediction", help="Time answers with right and wrong predictions.")
    ] = False,
    memory: Annotated[
        bool, typer.Option("--memory", help="Measure the memory's own time, without a model.")
    ] = False,
) -> None:
    """Measure throughput and latency, alone or beside plain vLLM."""
    from cluster.bench.driver import runs
    from cluster.bench.driver.subject import BenchSubject
    from cluster.bench.figures import LatencyTarget

    output = runs.Output(as_json, plot)
    parts = {runs.gateway: gateway, runs.controller: controller, runs.link: link, runs.memory: memory}
    if part := next((run for run, is_chosen in parts.items() if is_chosen), None):
        part(repeats, output)
        return
    sizes = {"requests": requests, "max_tokens": max_tokens, "temperature": temperature}
    subject = BenchSubject(target, model, k, not no_lookup)
    solos = {
        runs.overload: overload,
        runs.routing: routing,
        runs.neighbours: neighbours,
        runs.priority: priority,
    }
    chosen = [run for run, is_chosen in solos.items() if is_chosen]
    modes = len(chosen) + bool(earlier) + prediction
    if modes > 1 or (modes and (suite or trace or rate or compare or against or plot)):
        raise UserError(
            "--overload, --routing, --neighbours, --priority, --earlier and --prediction each run alone: "
            "no suite, trace, rate, rival or plot"
        )
    if earlier or prediction:
        work = [each.phases[0] for each in scenarios_for(workload or [], concurrency, None, None, sizes)]
        runs.reuse(subject, earlier or [], work, repeats, output)
        return
    if chosen:
        phases = scenarios_for(workload or [], concurrency or "8", None, None, sizes)
        if len(phases) > 1:
            raise UserError("give one workload and one concurrency")
        chosen[0](subject, phases[0].phases[0], repeats, output)
        return
    if suite:
        given = sizes | {"workload": workload, "concurrency": concurrency, "rate": rate, "trace": trace}
        for option, value in (given | {"against": against, "compare": compare or None}).items():
            if value is not None:
                raise UserError(f"a suite states its own work and rivals; drop --{option.replace('_', '-')}")
        runs.comparison(subject, load_suite(suite, repeats), output)
        return
    scales = Scales(scale_rate or 1, scale_lengths or 1) if scale_rate or scale_lengths else None
    scenarios = scenarios_for(workload or [], concurrency, rate, trace, sizes, scales)
    if compare or against:
        rivals = Rival.parse_all((against or DEFAULT_RIVALS).split(","))
        runs.comparison(subject, [Contest(scenario, rivals, repeats) for scenario in scenarios], output)
    else:
        latency = LatencyTarget(first_token_ms / 1000, per_token_ms / 1000)
        runs.single(subject, scenarios, repeats, latency, output)
