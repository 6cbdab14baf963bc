"""What a folder already holds of a run, and whether this command may go on with it."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Set
from pathlib import Path

from filelock import FileLock, Timeout

from cluster.common.private import IGNORE_FILE, private_folder
from cluster.train.prompts import Split, json_lines
from cluster.train.run import (
    Folder,
    TrainingOutcome,
    TrainingPlan,
    TrainingRecipe,
    read_if_there,
    replacing,
    write,
)
from configs.errors import UserError

_ANSWERS_DEPEND_ON = ("target", "revision", "prompts", "taps", "max_tokens", "temperature", "batch_tokens")
_BEFORE_THE_PLAN = {IGNORE_FILE, "work", "work/command.lock", "work/.plan.json.partial"}
_IN_WORDS = {
    "target": "the target {}",
    "revision": "the revision {}",
    "prompts": "other prompts",
    "taps": "the layers {} tapped",
    "parent": "--from {}",
}


def check_folder(folder: Folder, plan: TrainingPlan) -> None:
    """An option may change for as long as nothing that depends on it has been stored."""
    if os.path.ismount(folder.root):
        raise UserError(
            f"--out {folder.root} is a whole disk or volume, and a run keeps its prompts beside its folder; "
            f"name a folder in it, such as {folder.root / 'head'}, and move an earlier run's files there"
        )
    earlier = read_if_there(folder.plan, TrainingPlan) or read_if_there(folder.outcome, TrainingOutcome)
    if earlier is None:
        for place in (folder.root, folder.private):
            if _contents(place) - _BEFORE_THE_PLAN:
                raise UserError(f"{place} holds other files; name a new or empty folder as --out")
        return
    if not folder.root.exists():
        raise UserError(
            f"{folder.private} is left from a run whose folder is gone; delete it, move it beside that "
            f"run's head, or make {folder.root} again to resume"
        )
    trained = folder.state.exists() or folder.outcome.exists()
    answered = any(folder.samples.glob("*.safetensors"))
    fixed = TrainingRecipe.__struct_fields__ if trained else _ANSWERS_DEPEND_ON if answered else ()
    if difference := _difference(earlier.recipe, plan.recipe, fixed):
        raise UserError(f"{folder.root} holds a run with {difference}; repeat its options, or change --out")
    if not folder.plan.exists() and not finished(folder, plan):
        raise UserError(f"{folder.work} is gone, so this run cannot go on; fine-tune its head with --from")


def _contents(place: Path) -> set[str]:
    return {path.relative_to(place).as_posix() for pattern in ("*", "work/*") for path in place.glob(pattern)}


def check_donor(donor: Folder, recipe: TrainingRecipe) -> None:
    theirs = read_if_there(donor.plan, TrainingPlan)
    if theirs is None or not donor.answers.exists():
        raise UserError(f"--reuse {donor.root} holds no finished answers; name the --out of an earlier run")
    if difference := _difference(theirs.recipe, recipe, _ANSWERS_DEPEND_ON):
        raise UserError(f"--reuse {donor.root} was answered with {difference}; repeat its options")


def _difference(earlier: TrainingRecipe, now: TrainingRecipe, names: Iterable[str]) -> str | None:
    for name in names:
        if (value := getattr(earlier, name)) != getattr(now, name):
            return _IN_WORDS.get(name, f"--{name.replace('_', '-')} {{}}").format(value)
    return None


def finished(folder: Folder, plan: TrainingPlan) -> TrainingOutcome | None:
    outcome = read_if_there(folder.outcome, TrainingOutcome)
    if outcome is None or not all(
        (folder.root / name).exists() for name in ("config.json", "model.safetensors")
    ):
        return None
    taken = len(outcome.losses)
    if plan.steps is not None and plan.steps < taken:
        raise UserError(f"{folder.root} has already taken {taken} steps; ask for more, or use a new --out")
    # Without `--steps`, only the trainer knows how many are due.
    return outcome if plan.steps == taken or (plan.steps is None and not folder.plan.exists()) else None


@contextlib.contextmanager
def claimed(
    folder: Folder, plan: TrainingPlan, prompts: Split, seen: Set[str], donor: Folder | None
) -> Iterator[None]:
    """Lock the folder against other commands, and write into it all that the stages need."""
    with contextlib.ExitStack() as stack:
        with storing(folder):
            folder.root.mkdir(parents=True, exist_ok=True)
            private_folder(folder.private)
            folder.work.mkdir(exist_ok=True)
            try:
                stack.enter_context(FileLock(folder.work / "command.lock", timeout=0))
            except Timeout:
                raise UserError(f"another `specfleet train` is at work in {folder.root}") from None
            write(folder.plan, plan)
            write(folder.trained_on, "\n".join(sorted({*seen, *prompts.training})).encode())
            if not any(folder.samples.glob("*.safetensors")):
                _store_prompts(folder, prompts)
            if donor and not folder.answers.exists():
                _borrow_answers(donor, folder)
        yield


def _store_prompts(folder: Folder, prompts: Split) -> None:
    write(folder.prompts, json_lines(prompts.training.values()))
    folder.held_out.mkdir(exist_ok=True)
    for stale in folder.held_out.glob("*.jsonl"):
        stale.unlink()
    for name, held_out in prompts.held_out.items():
        write(folder.held_out / f"{name.lstrip('.')}.jsonl", json_lines(held_out.values()))


def _borrow_answers(donor: Folder, folder: Folder) -> None:
    """Hard-link the donor's answers, or else copy them, so that either folder may be deleted later."""
    folder.samples.mkdir(exist_ok=True)
    for sample in donor.samples.glob("*.safetensors"):
        (folder.samples / sample.name).unlink(missing_ok=True)
        try:
            os.link(sample, folder.samples / sample.name)
        except OSError:
            with replacing(folder.samples / sample.name) as partial:
                shutil.copyfile(sample, partial)
    write(folder.answers, donor.answers.read_bytes())


@contextlib.contextmanager
def storing(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"--out: {error.filename or folder.root}: {error.strerror}") from None
