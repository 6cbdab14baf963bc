"""What `specfleet evaluate` prints."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

import yaml
from rich import box
from rich.table import Column, Table
from rich.text import Text

from cluster.common.console import out, print_json
from cluster.train.evaluation.scoring import Evaluation
from cluster.train.evaluation.verdict import Score, recommended

FORMAT_VERSION = 1


def show_evaluation(evaluation: Evaluation, scores: Sequence[Score], as_json: bool) -> None:
    best, counts = recommended(scores), {name: len(prompts) for name, prompts in evaluation.workloads.items()}
    if as_json:
        print_json(
            {
                "version": FORMAT_VERSION,
                "prompts": counts,
                "left_out_as_trained_on": evaluation.trained_on,
                "drafters": [asdict(score) | {"verdict": score.verdict} for score in scores],
                "recommended": best and best.name,
            }
        )
        return
    if evaluation.trained_on:
        out.print(f"Left out: {evaluation.trained_on:,} prompts that a drafter was trained on.")
    _table(
        ("drafter", "workload", "prompts", "accepted, by position"),
        [
            (score.name, name, str(counts[name]), " ".join(f"{share:.2f}" for share in shares) or "-")
            for score in scores
            for name, shares in score.acceptance.items()
        ],
    )
    _table(
        ("drafter", "tokens/s", "over the present\nmedian (range)", "verdict"),
        [
            (
                score.name,
                f"{score.tokens_per_s:.1f}",
                f"{score.ratio:.2f}" if score.ratio else "",
                score.verdict or "",
            )
            for score in scores
            if score.tokens_per_s
        ],
    )
    out.print(_advice(best, evaluation.present.name))


def _advice(best: Score | None, model: str) -> str:
    if best is None:
        return "Speed was not measured, so nothing is recommended."
    if best.present:
        return f"Nothing beat the present setup in every pair of runs. Keep it: {best.name}."
    if best.speculation is None:
        return f"Recommended: {best.name}. Remove `speculation` from the model {model}."
    lines = yaml.safe_dump({"speculation": best.speculation}, sort_keys=False, allow_unicode=True, width=4096)
    indented = "".join(f"    {line}\n" for line in lines.splitlines())
    return f"Recommended: {best.name}. Give the model {model} these lines:\n\n{indented}"


def _table(headings: Iterable[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*(Column(each, overflow="fold") for each in headings), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    if rows:
        out.print(table, soft_wrap=False)
