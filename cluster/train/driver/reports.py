"""What `specfleet train` prints."""

import shlex
import statistics
from collections.abc import Sequence
from dataclasses import asdict

from cluster.common.console import out, print_json
from cluster.train.driver.disk import size_of, spoken
from cluster.train.driver.training import Training
from cluster.train.run import Folder, TrainingOutcome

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


def show_outcome(outcome: TrainingOutcome, folder: Folder, subject: Sequence[str], as_json: bool) -> None:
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
