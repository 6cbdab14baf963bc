"""Mistakes that can be seen in `config.json` files, before any weights are loaded."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from configs.checkpoints import HubUnreachable, checkpoints_of
from configs.errors import UserError
from configs.fleet import Model
from configs.loading import FleetFile, load_fleet
from configs.memory import cpu_kv_bytes
from configs.yaml_file import Key

Config = dict[str, Any]
_TARGET, _DRAFTER = ("model",), ("speculation", "drafter")


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check_file(file_or_recipe: str | Path) -> Findings:
    try:
        return preflight(load_fleet(file_or_recipe))
    except UserError as error:
        return Findings(problems=list(error.problems))


def preflight(file: FleetFile) -> Findings:
    findings = Findings()
    for index, model in enumerate(file.fleet.models):
        configs: dict[Key, Config] = {}
        for key, checkpoint in zip((_TARGET, _DRAFTER), checkpoints_of(model), strict=False):
            try:
                configs[key] = checkpoint.config()
            except UserError as error:
                found = findings.unchecked if isinstance(error, HubUnreachable) else findings.problems
                found.append(f"{file.source.where(('models', index, *key))}: {error}")
        findings.problems += [
            f"{file.source.where(('models', index, *key))}: {problem}"
            for key, problem in _problems(model, configs)
        ]
    return findings


def _problems(model: Model, configs: dict[Key, Config]) -> Iterator[tuple[Key, str]]:
    for key, config in configs.items():
        heads = config.get("num_attention_heads")
        if isinstance(heads, int) and heads % model.tensor_parallel:
            role = "target" if key == _TARGET else "drafter"
            fits = ", ".join(str(n) for n in range(1, 9) if heads % n == 0)
            yield (
                ("tensor_parallel",),
                f"the {role}'s {heads} attention heads cannot be split {model.tensor_parallel} ways; "
                f"they allow {fits}",
            )
    if _TARGET in configs and _DRAFTER in configs:
        ours, theirs = configs[_TARGET].get("vocab_size"), configs[_DRAFTER].get("vocab_size")
        if ours != theirs:
            yield (
                _DRAFTER,
                f"its vocabulary has {theirs} tokens, the target's {ours}; use the target's family",
            )
    if _DRAFTER in configs and _is_head(configs[_DRAFTER]):
        yield (
            _DRAFTER,
            "this is a head that reads its target's hidden states; draft_model needs a whole model",
        )
    if model.on_cpu:
        try:
            cpu_kv_bytes(model)
        except UserError as error:
            yield ("engine", "kv_cache_memory_bytes"), str(error)


def _is_head(config: Config) -> bool:
    keys = (
        "speculators_config",
        "draft_vocab_size",
        "dflash_config",
        "target_layer_ids",
        "backbone_hidden_size",
    )
    return any(key in config for key in keys) or "eagle" in str(config.get("architectures")).lower()
