"""One round: choose samples, run `train`'s stages on spare devices, and promote the result if it wins."""

import contextlib
import os
import shutil
import time
from dataclasses import replace

import msgspec
from filelock import Timeout

from autoscale.speculation.trial import total, wins
from cluster.common.host import available_memory
from cluster.deploy import connection, running
from cluster.learn.selection import select
from cluster.train.driver.planning import Choices, recipe_for, recipe_for_draft_model
from cluster.train.job import run_stages
from cluster.train.prompts import Split
from cluster.train.run import (
    Folder,
    Judgement,
    StageProgress,
    TrainingPlan,
    TrainingRecipe,
    read,
    read_if_there,
    write,
)
from configs.errors import UserError
from configs.models.checkpoints import Checkpoint
from configs.models.memory import cpu_bytes
from configs.schema.fleet import Model
from configs.schema.methods import WHOLE_MODEL
from serve.learning.folder import LearningFolder, serving
from serve.learning.samples import SPARED_BYTES
from serve.protocol.reports import LearningRound

TRAINING_S = 20 * 60
LONGEST_ROUND_S = 3 * 3600
LOOK_PERIOD_S = 3.0
LOCK_TIMEOUT_S = 3  # A replica may hold it for a moment, to tidy.
CPU_TOKENS, GPU_TOKENS = 300_000, 4_000_000
_MEMORY_PER_WEIGHT_BYTE = 16  # Float32 weights, gradients, two moments, and as much again for activations.


def run_round(model: Model, head: str, replica: int) -> None:
    """Does nothing if a round is already running."""
    learning = LearningFolder.of(model)
    with contextlib.suppress(Timeout), learning.lock("round", LOCK_TIMEOUT_S):
        learning.tidy()
        with learning.editing() as rounds:
            number = rounds[-1].number + 1 if rounds else 1
            rounds.append(LearningRound(number, time.time(), "running", note="Starting"))
        try:
            judgement = _train(model, learning, number, head, replica)
        except (UserError, OSError) as error:
            learning.update(number, outcome="failed", note=str(error))
        else:
            shares = total(judgement.before).share, total(judgement.after).share
            outcome, note = (
                ("promoted", "")
                if wins(judgement.before, judgement.after)
                else ("refused", "it was not clearly better")
            )
            learning.update(number, outcome=outcome, note=note, held_out=shares)
        finally:
            learning.tidy()


def _train(model: Model, learning: LearningFolder, number: int, head: str, replica: int) -> Judgement:
    assert model.speculation
    current, folder = serving(learning.rounds()), Folder(learning.drafter(number))
    parent = str(learning.drafter(current.number)) if current else model.checkpoints[-1]
    target = model.model_copy(update={"speculation": None})
    if model.speculation.method == WHOLE_MODEL:
        recipe = recipe_for_draft_model(target, parent)
    else:
        recipe = recipe_for(target, parent, Split({}, {}), Choices())
    training, held_out = select(
        learning.samples.newest_first(),
        current.began_s if current else 0.0,
        recipe.batch_tokens,
        _token_budget(target, recipe, learning),
    )
    learning.update(number, samples=len(training))
    for each in (folder.root, folder.private, folder.work):
        each.mkdir(mode=0o700)
    write(folder.prompts, msgspec.json.Encoder().encode_lines([*training, *held_out]))
    plan = TrainingPlan(recipe, None, target.model_dump(mode="json", exclude_none=True))
    write(folder.plan, msgspec.structs.replace(plan, held_out=len(held_out), seconds=TRAINING_S))
    watch = _Watch(learning, number, replica)
    raylet = next(each for each in connection.raylets() if each.head == head)
    with connection.connected(replace(raylet, serving_port=None)):
        run_stages(target, folder, watch.look, needs_answers=recipe.method != WHOLE_MODEL)
    return read(folder.judgement, Judgement)


def _token_budget(target: Model, recipe: TrainingRecipe, learning: LearningFolder) -> int:
    """Raises if the round would take memory or disk that serving may need."""
    weights = Checkpoint(recipe.parent or "", has_tokenizer=False).weight_bytes()
    if target.on_cpu:
        needed = max(_MEMORY_PER_WEIGHT_BYTE * weights, cpu_bytes(target) if recipe.taps else 0)
        if available_memory() < needed + SPARED_BYTES:
            raise UserError(f"it needs {(needed + SPARED_BYTES) / 1e9:.1f} GB of free memory")
    spare = shutil.disk_usage(learning.root).free - SPARED_BYTES - _MEMORY_PER_WEIGHT_BYTE * weights
    if spare <= 0:
        raise UserError(f"the disk of {learning.root.parent} is too full")
    state_bytes = (
        2 * (len(recipe.taps) + 1) * Checkpoint(target.model).model_config().hidden if recipe.taps else 8
    )
    return min(CPU_TOKENS if target.on_cpu else GPU_TOKENS, spare // 2 // state_bytes)


class _Watch:
    """Reports the stages' progress, and ends the round when it should give way."""

    def __init__(self, learning: LearningFolder, number: int, replica: int) -> None:
        self._learning, self._number, self._replica = learning, number, replica
        self._began_s = self._looked_s = time.monotonic()
        self._was_wanted = False

    def look(self) -> None:
        if time.monotonic() < self._looked_s + LOOK_PERIOD_S:
            return
        self._looked_s = time.monotonic()
        if os.getppid() != self._replica:
            raise UserError("the replica that began it has stopped")
        if self._looked_s > self._began_s + LONGEST_ROUND_S:
            raise UserError(f"it found too little spare time in {LONGEST_ROUND_S // 3600} hours")
        is_wanted = any(map(running.Deployed.awaits_gpus, running.deployed().values()))
        if is_wanted and self._was_wanted:  # A replica that has room also takes a moment to be placed.
            raise UserError("it gave way to a replica that needed GPUs")
        self._was_wanted = is_wanted
        if progress := read_if_there(Folder(self._learning.drafter(self._number)).progress, StageProgress):
            count = f" ({progress.done} of {progress.total})" if progress.total else ""
            self._learning.update(self._number, note=progress.activity + count)
