"""What `train` and `evaluate` print."""

import shlex
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import yaml
from rich import box
from rich.table import Column, Table
from rich.text import Text

from cluster.common.console import out, print_json
from cluster.train.disk import size_of, spoken
from cluster.train.evaluation import Contest
from cluster.train.run import Folder, Outcome
from cluster.train.training import Training
from cluster.train.verdict import Score, recommended

FORMAT_VERSION = 1


def plan_in_words(training: Training) -> str:
    recipe, disk = training.plan.recipe, training.disk
    held_out = sum(map(len, training.prompts.held_out.values()))
    return (
        f"{recipe.method} for {recipe.target}: {len(training.prompts.training):,} prompts to train on, "
        f"{held_out:,} held out.\nDisk: up to {spoken(disk.hidden_states)} of hidden states and "
        f"{spoken(disk.head)} for the head; {spoken(disk.free)} is free."
    )


def show_plan(training: Training, as_json: bool) -> None:
    if not as_json:
        out.print(plan_in_words(training))
        return
    print_json(
        {
            "version": FORMAT_VERSION,
            "recipe": training.plan.recipe,
            "prompts": len(training.prompts.training),
            "held_out": {name: len(prompts) for name, prompts in training.prompts.held_out.items()},
            "disk": asdict(training.disk) | {"needed": training.disk.needed},
        }
    )


def show_outcome(outcome: Outcome, folder: Folder, subject: Sequence[str], as_json: bool) -> None:
    if as_json:
        print_json({"version": FORMAT_VERSION, "drafter": str(folder.root), "training": outcome})
        return
    losses, tenth = outcome.losses, max(1, len(outcome.losses) // 10)
    out.print(f"{len(losses):,} steps on {outcome.answer_tokens:,} tokens of {outcome.prompts:,} answers.")
    if losses:
        out.print(f"The loss went from {losses[0]:.2f} to {statistics.fmean(losses[-tenth:]):.2f}.")
    if outcome.too_long:
        out.print(f"{outcome.too_long:,} prompts were too long for --batch-tokens or the target's context.")
    if folder.work.exists():
        out.print(f"Delete {folder.work} ({spoken(size_of(folder.work))}) unless you want more --steps.")
    if folder.private.exists():
        out.print(f"Your prompts are in {folder.private}. Keep it beside the head, and do not publish it.")
    out.print(f"The head is in {folder.root}. See whether it is faster:\n", style="bold green")
    out.print(f"  {shlex.join(['specfleet', 'evaluate', *subject, '--drafter', str(folder.root)])}")


def show_evaluation(contest: Contest, scores: Sequence[Score], as_json: bool) -> None:
    best, counts = recommended(scores), {name: len(prompts) for name, prompts in contest.workloads.items()}
    if as_json:
        print_json(
            {
                "version": FORMAT_VERSION,
                "prompts": counts,
                "left_out_as_trained_on": contest.trained_on,
                "drafters": [asdict(score) | {"verdict": score.verdict} for score in scores],
                "recommended": best and best.name,
            }
        )
        return
    if contest.trained_on:
        out.print(f"Left out: {contest.trained_on:,} prompts that a drafter was trained on.")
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
    out.print(_advice(best, contest.present.name))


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
