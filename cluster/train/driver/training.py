"""`specfleet train`: from a fleet file and prompts to a head in a folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cluster.common import host
from cluster.common.console import err
from cluster.common.processes import interrupt_on_stop_signals
from cluster.deploy import connection
from cluster.local.embedded import embedded_cluster
from cluster.local.foreground import download
from cluster.train.driver import disk, resuming
from cluster.train.driver.display import following
from cluster.train.driver.planning import Choices, recipe_for
from cluster.train.job import run_stages
from cluster.train.migration import migrate
from cluster.train.prompts import Split, read_workloads, split
from cluster.train.run import Folder, TrainingOutcome, TrainingPlan, read
from cluster.train.stage import require_speculators
from cluster.train.subject import Subject
from configs.errors import UserError
from configs.models.checkpoints import Checkpoint, checkpoints_of
from configs.schema.fleet import Fleet, Model


@dataclass(frozen=True)
class Training:
    model: Model
    plan: TrainingPlan
    prompts: Split
    seen: set[str]
    """Fingerprints of the prompts that the head being fine-tuned was already trained on."""
    folder: Folder
    donor: Folder | None
    """An earlier run, whose answers are used again."""
    disk: disk.Estimate


def prepare(subject: Subject, sources: Sequence[str], out: Path, choices: Choices) -> Training:
    """Check the options and plan the run. Nothing is written yet."""
    model, folder = subject.drafted_by(None), Folder.at(out)
    parent = None if choices.parent is None else subject.parent(choices.parent)
    seen = Folder.at(Path(parent)).fingerprints() if parent else set()
    prompts = split(read_workloads(sources), seen)
    if len(prompts.training) < 2:
        raise UserError("--prompts holds too few different prompts to train on some and hold others out")
    recipe = recipe_for(model, parent, prompts, choices)
    # An entry's `env` may hold secrets. It stays in the private folder.
    plan = TrainingPlan(recipe, choices.steps, model.model_dump(mode="json", exclude_none=True))
    with resuming.storing(folder):
        resuming.check_folder(folder, plan)
        donor = Folder.at(choices.reuse) if choices.reuse and not folder.answers.exists() else None
        if donor:
            resuming.check_donor(donor, recipe)
        target = checkpoints_of(model)[0].model_config()
        estimate = disk.estimate(recipe, target, prompts.training.values(), folder, donor)
    return Training(model, plan, prompts, seen, folder, donor, estimate)


def train(training: Training, address: str | None) -> TrainingOutcome:
    folder, model, plan, estimate = training.folder, training.model, training.plan, training.disk
    migrate(folder)
    if outcome := resuming.finished(folder, plan):
        err.print("This run has already finished.")
        return outcome
    if estimate.needed > estimate.free:
        raise UserError(
            f"not enough disk: it needs up to {disk.spoken(estimate.needed)} more, and {folder.root} has "
            f"{disk.spoken(estimate.free)} free; use fewer prompts, a lower --max-tokens or another --out"
        )
    raylet = connection.find(address) if address else None
    interrupt_on_stop_signals()
    if raylet is None:
        _ready_this_host(model, plan.recipe.parent)
    with (
        resuming.claimed(folder, plan, training.prompts, training.seen, training.donor),
        connection.connected(raylet) if raylet else embedded_cluster(),
        following(folder) as tick,
    ):
        interrupt_on_stop_signals()  # Ray has put in a handler of its own.
        run_stages(model, folder, tick)
    return read(folder.outcome, TrainingOutcome)


def _ready_this_host(model: Model, parent: str | None) -> None:
    host.require_pinned_vllm()
    require_speculators()
    host.require_memory(Fleet(models=[model]))
    download(model)
    if parent:
        Checkpoint(parent, has_tokenizer=False, reads_consolidated=False).fetch()
