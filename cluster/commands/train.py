"""The options of `specfleet train`. `docs/train.md` explains them."""

from pathlib import Path
from typing import Annotated

import typer

from cluster.commands.arguments import Json, ModelName, Source, Temperature
from cluster.common.console import err
from configs.schema.fleet import K_LIMIT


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
    from cluster.train.driver import reports, training
    from cluster.train.driver.planning import Choices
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
