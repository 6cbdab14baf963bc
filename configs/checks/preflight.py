"""Mistakes that can be seen in a fleet file and its `config.json` files, before any weights are loaded."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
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
    server_options,
    shapes,
)
from configs.checks.setup import DRAFTER, TARGET, Finding, Key, Setup, with_hf_overrides
from configs.errors import UserError
from configs.files.yaml_file import YamlFile
from configs.load.loading import FleetFile, load_fleet
from configs.models.checkpoints import HUB_TIMEOUT_S, checkpoints_of, read_configs
from configs.models.hub_client import HubUnreachable
from configs.models.model_config import ModelConfig
from configs.schema.fleet import Model

QUICK_HUB_TIMEOUT_S = 0.8  # With Python's start, `check --quick` then ends within 2 s.
SLOW_CHECKS_AT_ONCE = 4  # Each may hold a gigabyte.

Check = Callable[[Setup], Iterable[Finding]]

_CHECKS: tuple[Check, ...] = (
    *(options.names, options.values),
    *(server_options.options, server_options.variables, server_options.routes),
    *(files.checkpoints, files.adapters),
    *(identity.sizes, identity.target, identity.method, identity.misleading_name, identity.trained_for),
    identity.learnable,
    *(shapes.vocabulary, shapes.hidden_size, shapes.layers),
    *(lengths.draft, lengths.context),
    *(parallelism.heads, parallelism.pipeline),
    *(runtime.runner, runtime.linear_attention, runtime.draft_model_graphs, runtime.backends),
    capacity.memory,
    masks.in_file,
    *(separation.target, separation.pool),
)


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Settings that may cost speed, and problems that are suspected but not certain."""

    def add(self, kind: str, line: str) -> None:
        lines = getattr(self, kind)
        if line not in lines:
            lines.append(line)


def check_file(
    file_or_recipe: str | Path, serving_on: str | None = None, slow_check: Check | None = None
) -> Findings:
    """The schema's mistakes, all at once, or the preflight's findings if there are none."""
    try:
        file = load_fleet(file_or_recipe)
    except UserError as error:
        return Findings(problems=list(error.problems))
    return preflight(file, serving_on, slow_check)


def preflight(
    file: FleetFile, serving_on: str | None = None, slow_check: Check | None = None, is_to_serve: bool = False
) -> Findings:
    """Checks every model of a file.

    A host that is about to serve the file passes its accelerator as `serving_on`, the default for models
    that name none. It needs every checkpoint, so it waits for a slow hub, and an unreachable one is a
    problem. `slow_check` runs on each model, but only if no other check has found a problem. `is_to_serve` is
    for a file that other hosts will serve.
    """
    fleet = file.fleet.defaulting_to(serving_on) if serving_on else file.fleet
    return check_models(
        file.source, dict(enumerate(fleet.models)), serving_on is not None, slow_check, is_to_serve
    )


def check_models(
    source: YamlFile,
    models: Mapping[int, Model],
    needs_hub: bool = False,
    slow_check: Check | None = None,
    is_to_serve: bool = False,
) -> Findings:
    """Each model's key is its index in `source`, which gives its findings their line numbers."""
    findings, unused = Findings(), "warnings" if needs_hub or is_to_serve else "problems"

    def note(index: int, found: Iterable[Finding]) -> None:
        for finding in found:
            kind = finding.kind if finding.kind != "unused" else unused
            findings.add(kind, f"{source.where(('models', index, *finding.key))}: {finding.text}")

    setups: dict[int, Setup] = {}
    wanted = {checkpoint for model in models.values() for checkpoint in checkpoints_of(model)}
    read = read_configs(wanted, HUB_TIMEOUT_S if needs_hub else _quick_timeout_s())
    for index, model in models.items():
        configs: dict[Key, ModelConfig] = {}
        for key, checkpoint in zip((TARGET, DRAFTER), checkpoints_of(model), strict=False):
            outcome = read[checkpoint]
            if isinstance(outcome, ModelConfig):
                configs[key] = outcome
            elif isinstance(outcome, HubUnreachable) and not needs_hub:
                note(index, [Finding(key, f"{outcome}; {_left_unchecked(key)}", "unchecked")])
            else:
                note(index, [Finding(key, str(outcome))])
        target = configs.get(TARGET)
        setups[index] = Setup(model, target and with_hf_overrides(target, model), configs.get(DRAFTER))
        note(index, findings_of(setups[index]))
        note(index, files.adapter_names(model, [other for at, other in models.items() if at != index]))
    if slow_check and not findings.problems:
        with ThreadPoolExecutor(SLOW_CHECKS_AT_ONCE) as threads:
            answers = threads.map(lambda setup: list(slow_check(setup)), setups.values())
            for index, answer in zip(setups, answers, strict=True):
                note(index, answer)
    return findings


def findings_of(setup: Setup) -> Iterator[Finding]:
    return (finding for check in _CHECKS for finding in check(setup))


def _left_unchecked(key: Key) -> str:
    if key == TARGET:
        return "its heads, context and memory are unknown"
    return "its method, block size and fit to the target are unknown"


def _quick_timeout_s() -> float:
    """The hub client's own variables are not read: hosts that download large models set them to minutes."""
    given = os.environ.get("SPECFLEET_HUB_TIMEOUT", "")
    return min(int(given), 600) if given.isdecimal() and int(given) else QUICK_HUB_TIMEOUT_S
