"""A head in Speculators' own classes: new, or loaded to be fine-tuned, and written out for vLLM."""

import json
import shutil
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import torch
from speculators import SpeculatorModel, SpeculatorModelConfig, VerifierConfig
from speculators.models.utils import resolve_verifier_norm_class
from speculators.train.cli import build_draft_model
from speculators.train.config import TrainConfig
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution

from cluster.train.algorithms import ALGORITHMS
from cluster.train.run import Folder, TrainingRecipe, replacing
from configs.models.checkpoints import Checkpoint
from configs.schema.fleet import Model, is_true
from configs.schema.methods import METHODS

# Both need Triton, and flex attention has no backward pass on a CPU.
_ON_CPU = {"loss_implementation": "eager", "draft_attn_impl": "sdpa"}
_TOKENS_PER_ANCHOR = 16
_FIRST_LOGIT_SPREAD = 2.0


def settings(recipe: TrainingRecipe, model: Model) -> Namespace:
    """Speculators' default options for the algorithm, overridden by the recipe's."""
    algorithm = ALGORITHMS[recipe.method]
    options = {
        "speculator_type": recipe.method,
        "verifier_name_or_path": model.model,
        "trust_remote_code": is_true(model.engine.get("trust_remote_code")),
        "target_layer_ids": recipe.taps,
        "num_layers": recipe.layers,
        "full_attention_indices": [] if algorithm.slides else list(range(recipe.layers)),
        algorithm.depth_option: recipe.depth + algorithm.anchor,
        "max_anchors": max(8, recipe.batch_tokens // _TOKENS_PER_ANCHOR),
        "lr": recipe.lr,
    }
    flat = options | algorithm.options | (_ON_CPU if model.on_cpu else {})
    return Namespace(**TrainConfig.from_flat(flat).flatten())


def new_head(args: Namespace, vocabulary: int, frequencies: Mapping[int, int]) -> Any:
    """It drafts only the `vocabulary` commonest tokens, with the target's own embeddings and output layer."""
    whole = Checkpoint(args.verifier_name_or_path).model_config().vocabulary
    d2t, t2d = build_vocab_mappings_from_distribution(dict(frequencies), vocabulary, whole)
    head = build_draft_model(args, SpeculatorModel.registry[args.speculator_type], t2d, d2t, vocabulary)
    _use_the_targets_norm(head)
    with torch.no_grad():
        _begin_unsure(head)
        if not METHODS[args.speculator_type].attends_to_block:
            _attend_to_self(head.layers[0].self_attn)
    return head


def _begin_unsure(head: Any) -> None:
    """Start from the target's final norm, scaled down, so that early predictions are not overconfident."""
    gains = head.verifier_norm(torch.ones_like(head.norm.weight))
    spread = (head.lm_head.weight * gains).norm(dim=1).mean().item()
    head.norm.weight.copy_(gains * min(1.0, _FIRST_LOGIT_SPREAD / spread))


def _attend_to_self(attention: Any) -> None:
    """An EAGLE head sees the newest token only through attention. Queries equal to keys find it at once."""
    keys = attention.k_proj.weight.unflatten(0, (-1, attention.head_dim))
    attention.q_proj.weight.copy_(keys.repeat_interleave(attention.num_key_value_groups, 0).flatten(0, 1))


def loaded_head(args: Namespace, parent: str) -> Any:
    """Load a head to fine-tune for our target, whichever target its `config.json` names."""
    folder = Checkpoint(parent, has_tokenizer=False, reads_consolidated=False).fetch()
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.speculators_config.verifier = VerifierConfig.from_pretrained(args.verifier_name_or_path)
    config.transformer_layer_config._attn_implementation = args.draft_attn_impl
    head = SpeculatorModel.from_pretrained(folder, config=config).float()
    _use_the_targets_norm(head)
    return head


def _use_the_targets_norm(head: Any) -> None:
    """Speculators allows for a final norm that adds 1 to its gains (Gemma 3, Qwen3.5) only in block heads."""
    eps = head.config.transformer_layer_config.rms_norm_eps
    norm = resolve_verifier_norm_class(head.config)(head.hidden_size, eps=eps)
    norm.load_state_dict(head.verifier_norm.state_dict())
    head.verifier_norm = norm.requires_grad_(False)


def export(head: Any, target: str, folder: Folder) -> None:
    """Write the head for vLLM. `config.json` comes last, so a half-written folder is never a checkpoint."""
    staging = folder.work / "export"
    shutil.rmtree(staging, ignore_errors=True)
    weights = {
        name: weight.bfloat16() if weight.is_floating_point() else weight
        for name, weight in head.state_dict().items()
    }
    head.save_pretrained(staging, state_dict=weights, max_shard_size="1000GB")
    config = json.loads((staging / "config.json").read_bytes()) | {"dtype": "bfloat16"}
    config["speculators_config"]["verifier"]["name_or_path"] = target  # Not this host's copy of it.
    config.pop("auto_map", None)  # The folder holds no code.
    with replacing(folder.root / "model.safetensors") as partial:
        (staging / "model.safetensors").replace(partial)
        partial.chmod(folder.plan.stat().st_mode)  # Safetensors leaves it to its owner alone.
    with replacing(folder.root / "config.json") as partial:
        partial.write_text(json.dumps(config, indent=2) + "\n")
    shutil.rmtree(staging)
