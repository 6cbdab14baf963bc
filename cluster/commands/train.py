"""The options of `specfleet train` and `specfleet evaluate`. `docs/train.md` explains them."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from cluster.commands.arguments import Json, Source
from cluster.common.console import err
from configs.schema.fleet import K_LIMIT

app = typer.Typer()


def _temperature(value: float) -> float:
    if not 0 <= value <= 2:  # Typer's own range lets `nan` through.
        raise typer.BadParameter("give a number from 0 to 2")
    return value


ModelName = Annotated[str | None, typer.Option(help="Needed if there are several.")]
Temperature = Annotated[float, typer.Option(callback=_temperature, help="Of the answers, from 0 to 2.")]


@app.command()
def train(
    source: Source,
    prompts: Annotated[
        list[str],
        typer.Option(help="A JSONL or CSV file, a folder of them, or `starter`. Repeat it for more."),
    ],
    out: Annotated[Path, typer.Option(help="The head's folder. Name it again to resume.")],
    method: Annotated[str | None, typer.Option(help="eagle3, peagle, dflash or dspark.")] = None,
    parent: Annotated[str | None, typer.Option("--from", help="A head to fine-tune.")] = None,
    steps: Annotated[
        int | None, typer.Option(min=0, max=10**8, help="By default, four passes over the answers.")
    ] = None,
    reuse: Annotated[Path | None, typer.Option(help="An earlier --out, whose answers to use.")] = None,
    model: ModelName = None,
    max_tokens: Annotated[int | None, typer.Option(min=2, help="For each answer.")] = None,
    temperature: Temperature = 0.0,
    depth: Annotated[int | None, typer.Option(min=1, max=K_LIMIT, help="Draft positions to learn.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, max=8, help="Of the head.")] = None,
    vocabulary: Annotated[int | None, typer.Option(min=2, help="How many tokens it can draft.")] = None,
    batch_tokens: Annotated[
        int | None, typer.Option(min=64, max=1 << 20, help="In a step, and so in a prompt with its answer.")
    ] = None,
    lr: Annotated[float | None, typer.Option(help="The peak learning rate.")] = None,
    address: Annotated[
        str | None, typer.Option(envvar="RAY_ADDRESS", help="Run on this cluster: its head's HOST:PORT.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, estimate the disk, and stop.")] = False,
    as_json: Json = False,
) -> None:
    """Train a head on the target's own answers, or fine-tune one."""
    from cluster.train import reports, training
    from cluster.train.planning import Choices
    from cluster.train.subject import Subject

    choices = Choices(
        method, parent, reuse, steps, max_tokens, temperature, depth, layers, vocabulary, batch_tokens, lr
    )
    prepared = training.prepare(Subject.load(source, model), prompts, out, choices)
    if dry_run:
        reports.show_plan(prepared, as_json)
        return
    err.print(reports.plan_in_words(prepared))
    try:
        outcome = training.train(prepared, address)
    except KeyboardInterrupt:
        err.print("Stopped. The same command resumes.")
        raise typer.Exit(130) from None
    reports.show_outcome(outcome, prepared.folder, [source, *(["--model", model] if model else [])], as_json)


@app.command()
def evaluate(
    source: Source,
    drafter: Annotated[
        list[str] | None, typer.Option(help="A folder, a hub name, `ngram` or `mtp`. Repeat it for more.")
    ] = None,
    prompts: Annotated[
        list[str] | None, typer.Option(help="As for `train`. By default, what the drafters held out.")
    ] = None,
    model: ModelName = None,
    only: Annotated[Literal["acceptance", "speed"] | None, typer.Option(help="Skip the other.")] = None,
    k: Annotated[int, typer.Option(min=1, max=K_LIMIT, help="Draft positions, for acceptance.")] = 3,
    max_tokens: Annotated[int, typer.Option(min=8, help="For each answer.")] = 128,
    temperature: Temperature = 0.0,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Streams at once, for speed.")] = 1,
    repeats: Annotated[int, typer.Option(min=3, max=1000, help="Pairs of runs, for speed.")] = 5,
    as_json: Json = False,
) -> None:
    """Compare drafters on held-out prompts, and recommend one."""
    from cluster.train import evaluation, reports
    from cluster.train.subject import Subject

    work = evaluation.Work(only, k, max_tokens, temperature, concurrency, repeats)
    contest = evaluation.prepare(Subject.load(source, model), drafter or [], prompts or [], work)
    scores: list[evaluation.Score] = []
    try:
        evaluation.evaluate(contest, scores)
    finally:
        if scores:
            reports.show_evaluation(contest, scores, as_json)
