"""The options of `specfleet evaluate`. `docs/train.md` explains them."""

from typing import Annotated, Literal

import typer

from cluster.commands.arguments import Json, ModelName, Source, Temperature
from configs.schema.fleet import K_LIMIT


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
    from cluster.train.evaluation import reports, scoring
    from cluster.train.evaluation.verdict import Score
    from cluster.train.subject import Subject

    options = scoring.EvaluationOptions(only, k, max_tokens, temperature, concurrency, repeats)
    evaluation = scoring.prepare(Subject.load(source, model), drafter or [], prompts or [], options)
    scores: list[Score] = []
    try:
        scoring.evaluate(evaluation, scores)
    finally:
        if scores:
            reports.show_evaluation(evaluation, scores, as_json)
