"""Mistakes that can be seen in a fleet file and its `config.json` files, before any weights are loaded."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from configs.checks import (
    capacity,
    files,
    identity,
    lengths,
    masks,
    options,
    parallelism,
    runtime,
    separation,
    shapes,
)
from configs.checks.salvage import Salvage, salvaged
from configs.checks.setup import DRAFTER, TARGET, Finding, Key, Setup, nested
from configs.errors import UserError
from configs.files.yaml_file import YamlFile
from configs.load.catalogue import find
from configs.load.extending import read_extended
from configs.load.loading import FleetFile, validated
from configs.models.checkpoints import HUB_TIMEOUT_S, Checkpoint, HubUnreachable, checkpoints_of, read_configs
from configs.models.model_config import ModelConfig
from configs.schema.fleet import Fleet, repeated_names

QUICK_HUB_TIMEOUT_S = 0.8  # With Python's start, `check --quick` then ends within 2 s.
SLOW_CHECKS_AT_ONCE = 4  # Each may hold a gigabyte.

Check = Callable[[Setup], Iterable[Finding]]

_CHECKS: tuple[Check, ...] = (
    *(options.names, options.listener, options.values),
    *(files.checkpoints, files.adapters),
    *(identity.sizes, identity.target, identity.method, identity.misleading_name, identity.trained_for),
    *(shapes.vocabulary, shapes.hidden_size, shapes.layers),
    *(lengths.draft, lengths.context),
    *(parallelism.heads, parallelism.pipeline),
    *(runtime.runner, runtime.linear_attention, runtime.exactness, runtime.backends),
    capacity.memory,
    masks.in_file,
    *(separation.target, separation.pool),
)


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """What may cost speed, or could not be told for certain."""

    def add(self, kind: str, line: str) -> None:
        lines = getattr(self, kind)
        if line not in lines:
            lines.append(line)


def preflight(file: FleetFile) -> Findings:
    return _examine(file.source, dict(enumerate(map(Salvage, file.fleet.models))), Findings())


def findings_of(setup: Setup) -> Iterator[Finding]:
    return (finding for check in _CHECKS for finding in check(setup))


def check_file(
    file_or_recipe: str | Path, serving_on: str | None = None, slow_check: Check | None = None
) -> Findings:
    """Everything that is wrong with a file, however much of it the schema refuses.

    A host that is about to serve it passes its accelerator, which stands in where a model names none.
    It needs every checkpoint, so it waits for a slow hub, and one that it cannot reach is a problem.
    `slow_check` is put to each model, once nothing else is wrong with the file.
    """
    findings = Findings()
    try:
        source = read_extended(find(str(file_or_recipe)))
    except UserError as error:
        return Findings(problems=list(error.problems))
    try:
        models = dict(enumerate(map(Salvage, validated(Fleet, source).models)))
    except UserError as error:
        findings.problems += error.problems
        models = _salvage(source, findings)
    return _examine(source, models, findings, serving_on, slow_check)


def _salvage(source: YamlFile, findings: Findings) -> dict[int, Salvage]:
    entries = source.data.get("models") if isinstance(source.data, dict) else None
    found = (salvaged(entry, source.path.parent) for entry in (entries if isinstance(entries, list) else []))
    models = {index: each for index, each in enumerate(found) if each}
    for text in repeated_names([each.model for each in models.values() if ("name",) not in each.set_aside]):
        findings.add("problems", f"{source.where(['models'])}: {text}")
    return models


def _examine(
    source: YamlFile,
    models: Mapping[int, Salvage],
    findings: Findings,
    serving_on: str | None = None,
    slow_check: Check | None = None,
) -> Findings:
    def note(index: int, found: Iterable[Finding]) -> None:
        for finding in found:
            findings.add(finding.kind, f"{source.where(('models', index, *finding.key))}: {finding.text}")

    setups: dict[int, Setup] = {}
    wanted = {index: _checkpoints(each) for index, each in models.items()}
    timeout_s = HUB_TIMEOUT_S if serving_on else _quick_timeout_s()
    read = read_configs({each for by_key in wanted.values() for each in by_key.values()}, timeout_s)
    for index, each in models.items():
        found = [Finding(key, text) for key, text in each.mistakes]
        configs: dict[Key, ModelConfig] = {}
        for key, checkpoint in wanted[index].items():
            outcome = read[checkpoint]
            if isinstance(outcome, ModelConfig):
                configs[key] = outcome
            elif isinstance(outcome, HubUnreachable) and not serving_on:
                found.append(Finding(key, f"{outcome}; {_left_unchecked(key)}", "unchecked"))
            else:
                found.append(Finding(key, str(outcome)))
        model = each.model.model_copy(update={"accelerator": each.model.accelerator or serving_on})
        if ("accelerator",) in each.set_aside:
            model = each.model
        target = configs.get(TARGET)
        if target:
            overrides = ModelConfig.of(nested(model.engine).section("hf_overrides").values)
            target = replace(target, values={**target.values, **overrides.values})
        setups[index] = Setup(model, target, configs.get(DRAFTER), each.set_aside)
        note(index, (*found, *findings_of(setups[index])))
    if slow_check and not findings.problems:
        with ThreadPoolExecutor(SLOW_CHECKS_AT_ONCE) as threads:
            answers = threads.map(lambda setup: list(slow_check(setup)), setups.values())
            for index, answer in zip(setups, answers, strict=True):
                note(index, answer)
    return findings


def _checkpoints(salvage: Salvage) -> dict[Key, Checkpoint]:
    named = zip((TARGET, DRAFTER), checkpoints_of(salvage.model), strict=False)
    return {key: checkpoint for key, checkpoint in named if key != TARGET or key not in salvage.set_aside}


def _left_unchecked(key: Key) -> str:
    if key == TARGET:
        return "its heads, context and memory are unknown"
    return "its method, block size and fit to the target are unknown"


def _quick_timeout_s() -> float:
    """The hub client's own variables are not read: hosts that download large models set them to minutes."""
    given = os.environ.get("SPECFLEET_HUB_TIMEOUT", "")
    return min(int(given), 600) if given.isdecimal() and int(given) else QUICK_HUB_TIMEOUT_S
