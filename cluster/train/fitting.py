"""The second stage: Speculators' trainer, with saves that survive a kill at any moment."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from speculators.models.eagle3.data import shift_batch
from speculators.train.dataloader import _setup_dataloader
from speculators.train.trainer import Trainer, TrainerConfig

from autoscale.speculation.trial import Tally
from cluster.train import heads
from cluster.train.run import (
    Answers,
    Folder,
    Judgement,
    StageProgress,
    TrainingOutcome,
    TrainingPlan,
    read,
    replacing,
    write,
)
from cluster.train.samples import Samples
from configs.errors import UserError
from configs.models.checkpoints import renamed
from configs.schema.fleet import Model
from configs.schema.methods import METHODS

DEFAULT_PASSES = 4
WARM_UP_SHARE = 0.05
LONGEST_UNSAVED_S = 300
_WORK_PER_SAVE = 30
_GPU_LOADERS = 4
_FIRST_POSITION = ("full_acc_0", "position_0_acc", "position_1_acc")  # Each method has its own name for it.


def fit(plan: TrainingPlan, folder: Folder, report: Callable[[StageProgress], None]) -> None:
    report(StageProgress("Building the head"))
    recipe, model = plan.recipe, Model.model_validate(plan.model)
    # The trainer cannot read weights in Mistral's own format, which vLLM prefers.
    model = renamed(model, lambda checkpoint: str(replace(checkpoint, reads_consolidated=False).fetch()))
    answers = read(folder.answers, Answers)
    answered = [sample for sample in answers.samples if sample.tokens > sample.prompt_tokens]
    if not answered:
        raise UserError("the target's answers are all empty; check its chat template")
    # Without bfloat16 arithmetic a CPU is many times faster in float32, and Muon works only in bfloat16.
    narrow = not model.on_cpu or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    dtype = torch.bfloat16 if narrow else torch.float32
    answered, held_out = (
        (answered[: -plan.held_out], answered[-plan.held_out :]) if plan.held_out else (answered, [])
    )
    samples = Samples(folder, answered, len(recipe.taps), recipe.batch_tokens, dtype)
    args = heads.settings(recipe, model)
    torch.manual_seed(0)
    if recipe.parent:
        head = heads.loaded_head(args, recipe.parent)
    else:
        head = heads.new_head(args, recipe.vocabulary, samples.frequencies())
    batches_of = partial(
        _setup_dataloader,
        hidden_size=head.hidden_size,
        num_workers=0 if model.on_cpu else _GPU_LOADERS,
        num_target_layers=len(recipe.taps),
        preprocess=None if METHODS[recipe.method].attends_to_block else shift_batch,
    )
    loader = batches_of(samples, recipe.batch_tokens)
    judged = [Samples(folder, [each], len(recipe.taps), recipe.batch_tokens, dtype) for each in held_out]
    steps = DEFAULT_PASSES * len(loader) if plan.steps is None else plan.steps
    config = TrainerConfig(
        lr=recipe.lr,
        muon_lr=recipe.lr,
        optimizer="muon" if narrow else "adamw",
        num_epochs=steps,
        max_steps=steps,
        scheduler_warmup_ratio=WARM_UP_SHARE,
        hidden_states_dtype=dtype,
        train_call_kwargs=head.get_trainer_kwargs(**vars(args))[0],
        save_path=str(folder.work),
        log_freq=100,
    )
    trainer = ResumableTrainer(head, config, loader, folder, model.on_cpu)
    resumed_at = trainer.global_step
    before = [trainer.tally(batches_of(each, recipe.batch_tokens, num_workers=0)) for each in judged]
    trainer.run(report)
    if judged:
        after = [trainer.tally(batches_of(each, recipe.batch_tokens, num_workers=0)) for each in judged]
        write(folder.judgement, Judgement(before, after))
    heads.export(head, recipe.target, folder)
    tokens = sum(sample.tokens - sample.prompt_tokens for sample in answered)
    write(
        folder.outcome,
        TrainingOutcome(recipe, len(answered), answers.too_long, tokens, trainer.losses, resumed_at),
    )


class ResumableTrainer(Trainer):
    """Speculators' own saves overwrite the last one in place, round the weights, and keep every epoch's."""

    def __init__(self, head: Any, config: TrainerConfig, loader: Any, folder: Folder, on_cpu: bool) -> None:
        self._folder, self._on_cpu = folder, on_cpu
        super().__init__(head, config, loader)
        self.losses: list[float] = []
        self._steps_in_epoch = 0
        head.register_forward_hook(lambda _head, _inputs, output: self.losses.append(output[1].item()))
        if folder.state.exists():
            self._restore()

    def setup_model(self) -> None:
        if self._on_cpu:  # Speculators takes a GPU for granted.
            self.local_rank = self.device_type = "cpu"
            torch.accelerator.synchronize = lambda: None
        super().setup_model()

    def run(self, report: Callable[[StageProgress], None]) -> None:
        steps, began = self.config.max_steps, time.monotonic()
        if self.global_step > steps:
            raise UserError(f"this run has already taken {self.global_step} steps; ask for at least as many")
        due = began

        def after_step() -> None:
            nonlocal due
            if not math.isfinite(self.losses[-1]):
                raise UserError("the loss overflowed; try a lower --lr, in a new --out with --reuse")
            self._steps_in_epoch += 1
            if (now := time.monotonic()) >= due or self.global_step == steps:
                self._save()
                saving_s = time.monotonic() - now
                due = now + max(_WORK_PER_SAVE * saving_s, min((now - began) / 10, LONGEST_UNSAVED_S))
            report(StageProgress("Training", self.global_step, steps, statistics.fmean(self.losses[-10:])))

        report(StageProgress("Training", self.global_step, steps))
        while self.global_step < steps:
            self._resume_local_step = self._steps_in_epoch
            self.train_epoch(self.current_epoch, step_callback=after_step)
            self.current_epoch += 1
            self._steps_in_epoch = 0

    @torch.no_grad()
    def tally(self, loader: Any) -> Tally:
        """How many of one text's drafts would have a first token that the target accepts."""
        (batch,) = loader
        batch = {name: each.to(self.local_rank) for name, each in batch.items() if torch.is_tensor(each)}
        torch.manual_seed(0)  # A block drafter is tried at random places.
        with torch.autocast(self.device_type, self.config.hidden_states_dtype):
            *_, metrics = self.model.eval()(**batch, **self.config.train_call_kwargs)
        self.losses.pop()
        first = next(name for name in _FIRST_POSITION if metrics.get(f"{name}_total"))
        return Tally(int(metrics[f"{first}_sum"]), int(metrics[f"{first}_total"]))

    def _save(self) -> None:
        state = {
            "weights": {name: each for name, each in self.model.named_parameters() if each.requires_grad},
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "place": (self.current_epoch, self._steps_in_epoch),
            "losses": self.losses,
        }
        with replacing(self._folder.state) as unfinished:
            torch.save(state, unfinished)

    def _restore(self) -> None:
        state = torch.load(self._folder.state, map_location="cpu", weights_only=True)
        self.model.load_state_dict(state["weights"], strict=False)
        self.losses, (self.current_epoch, self._steps_in_epoch) = state["losses"], state["place"]
        self.global_step = len(self.losses)
        torch.manual_seed(self.global_step)
        for optimizer, saved, schedule in zip(
            self.optimizers, state["optimizers"], self.schedulers, strict=True
        ):
            optimizer.load_state_dict(saved)
            schedule.last_epoch = self.global_step - 1  # Not the saved rate: `--steps` may have changed.
            schedule.step()
