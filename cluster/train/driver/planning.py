"""Turning the command's options into a recipe, and refusing mistakes before any weights load."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from cluster.train.algorithms import ALGORITHMS
from cluster.train.prompts import Split
from cluster.train.run import TrainingRecipe
from configs.errors import UserError
from configs.models.checkpoints import Checkpoint, checkpoints_of
from configs.models.drafters import longest_draft, method_of, tapped_layers
from configs.models.model_config import ModelConfig
from configs.schema.fleet import Model
from configs.schema.methods import WHOLE_MODEL

FEWEST_LAYERS = 4
FINE_TUNING_LR = 2e-4


@dataclass(frozen=True)
class Sizes:
    max_tokens: int
    vocabulary: int
    batch_tokens: int
    lr: float


ON_CPU = Sizes(max_tokens=160, vocabulary=4096, batch_tokens=1024, lr=2e-3)
ON_GPU = Sizes(max_tokens=1024, vocabulary=32000, batch_tokens=8192, lr=1e-3)


@dataclass(frozen=True)
class Choices:
    """The options as given. None is the default."""

    method: str | None = None
    parent: str | None = None
    reuse: Path | None = None
    steps: int | None = None
    max_tokens: int | None = None
    temperature: float = 0.0
    depth: int | None = None
    layers: int | None = None
    vocabulary: int | None = None
    batch_tokens: int | None = None
    lr: float | None = None


def recipe_for(model: Model, parent: str | None, prompts: Split, choices: Choices) -> TrainingRecipe:
    checkpoint = checkpoints_of(model)[0]
    target, sizes = checkpoint.model_config(), ON_CPU if model.on_cpu else ON_GPU
    _check_target(model, checkpoint, target)
    if choices.lr is not None and not 0 < choices.lr <= 1:
        raise UserError(f"--lr is {choices.lr}; give a number above 0 and up to 1, such as {sizes.lr}")
    head = Checkpoint(parent, has_tokenizer=False).model_config() if parent else None
    method = _method(choices.method, head)
    algorithm, taps = ALGORITHMS[method], _default_taps(target.layers)
    depth, layers = choices.depth or algorithm.depth, choices.layers or algorithm.layers
    vocabulary = min(choices.vocabulary or sizes.vocabulary, target.vocabulary)
    if head:
        block = longest_draft(method, head)
        fixed = {"layers": choices.layers, "vocabulary": choices.vocabulary, "depth": block and choices.depth}
        if given := [option for option, value in fixed.items() if value]:
            raise UserError(f"a head keeps its shape when it is fine-tuned; drop --{given[0]}")
        taps, depth = sorted(tapped_layers(head)[0]) or taps, block or depth
        layers, vocabulary = head.layers, head.count("draft_vocab_size") or target.vocabulary
    return TrainingRecipe(
        target=model.model,
        revision=checkpoint.revision,
        method=method,
        parent=parent,
        prompts=hashlib.sha256(json.dumps(list(prompts.training)).encode()).hexdigest()[:16],
        taps=taps,
        max_tokens=choices.max_tokens or sizes.max_tokens,
        temperature=choices.temperature,
        depth=depth,
        layers=layers,
        vocabulary=vocabulary,
        batch_tokens=choices.batch_tokens or sizes.batch_tokens,
        lr=choices.lr or (FINE_TUNING_LR if head else sizes.lr),
    )


def recipe_for_draft_model(model: Model, parent: str) -> TrainingRecipe:
    """For a round of learning. The fields that give a head its shape are empty."""
    sizes, shape = (
        ON_CPU if model.on_cpu else ON_GPU,
        dict.fromkeys(("max_tokens", "depth", "layers", "vocabulary"), 0),
    )
    return TrainingRecipe(
        model.model,
        None,
        WHOLE_MODEL,
        parent,
        "",
        [],
        temperature=0,
        batch_tokens=sizes.batch_tokens,
        lr=FINE_TUNING_LR,
        **shape,
    )


def _check_target(model: Model, checkpoint: Checkpoint, target: ModelConfig) -> None:
    if target.layers < FEWEST_LAYERS or not target.hidden or not target.vocabulary:
        raise UserError(
            f"a head reads three of its target's inner layers, and {model.model} has {target.layers} in all"
        )
    for option in ("pipeline_parallel_size", "data_parallel_size"):
        if model.degree(option) > 1:
            raise UserError(f"hidden states cannot be recorded with {option}; remove it while training")
    if (folder := replace(checkpoint, reads_consolidated=False).on_disk()) and not any(
        folder.glob("model*.safetensors")
    ):
        raise UserError(f"the trainer reads only safetensors, and {model.model} has none; save it again so")


def _method(given: str | None, head: ModelConfig | None) -> str:
    known = ", ".join(ALGORITHMS)
    method = given and re.sub(r"[-_ ]", "", given.lower())
    if method is not None and method not in ALGORITHMS:
        raise UserError(f"--method {given!r} cannot be trained; use one of {known}")
    if head is None:
        if method is None:
            raise UserError(f"give --method ({known}), or --from with a head to fine-tune")
        return method
    its_own = method_of(head)
    if its_own not in ALGORITHMS:
        raise UserError(f"--from {head.name} is a drafter for {its_own}; only {known} can be trained")
    if head.text("speculators_model_type") != its_own:
        raise UserError(f"--from {head.name} is not in the Speculators format; try `speculators convert`")
    if method not in (None, its_own):
        raise UserError(f"--from {head.name} is a head for {its_own}, not {method}; drop --method")
    return its_own


def _default_taps(layers: int) -> list[int]:
    """EAGLE-3's low, middle and high layers, which vLLM also assumes of a head that names none."""
    return [2, layers // 2, layers - 3] if layers >= 7 else [1, layers // 2, layers - 1]
