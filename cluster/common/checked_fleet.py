"""From a fleet file to the fleet that engines run, on this host or on others."""

import os
from pathlib import Path

from cluster.common import host
from cluster.common.console import err
from configs.checks.preflight import preflight
from configs.errors import UserError
from configs.load.loading import load_fleet
from configs.models.resolution import resolved
from configs.schema.fleet import Fleet


def checked_fleet(source: str) -> Fleet:
    """Loads a file or recipe, raises the preflight's problems, prints its warnings, and resolves it."""
    file = load_fleet(source)
    findings = preflight(file, serving_on=host.default_accelerator())
    if findings.problems:
        raise UserError(*findings.problems)
    for warning in findings.warnings:
        err.print(f"warning: {warning}", style="yellow")
    return resolved_fleet(file.fleet)


def fleet_for_other_hosts(source: str) -> Fleet:
    """Checked as far as this machine can. It stays unresolved, since the hosts' accelerator may differ."""
    file = load_fleet(source)
    absent = [folder for folder in folders_of(file.fleet) if not os.access(folder, os.R_OK)]
    findings = preflight(file, is_to_serve=True)
    if problems := [text for text in findings.problems if not any(each in text for each in absent)]:
        raise UserError(*problems)
    for warning in findings.warnings:
        err.print(f"warning: {warning}", style="yellow")
    return file.fleet


def printable_fleet(source: str) -> Fleet:
    """For a config that other hosts will run, so nothing is taken from this machine's vLLM."""
    fleet, models = fleet_for_other_hosts(source), []
    for name in (model.name for model in fleet.models if not model.accelerator):
        err.print(f"note: {name} names no `accelerator`, so it gets `gpu`", style="yellow")
    for model in fleet.defaulting_to("gpu").models:
        try:
            models.append(resolved(model))
        except UserError as error:
            advice = f"if only the hosts have that checkpoint, give {model.name} a `method` and a `max_k`"
            raise UserError(*error.problems, advice) from None
    return fleet.model_copy(update={"models": models})


def folders_of(fleet: Fleet) -> list[str]:
    """The checkpoints and adapters that the hosts must have already."""
    names = (
        name
        for model in fleet.models
        for name in (*model.checkpoints, *model.adapters.values(), model.engine.get("tokenizer"))
    )
    return sorted({str(Path(name)) for name in names if isinstance(name, str) and name.startswith("/")})


def learning_folders_of(fleet: Fleet) -> list[str]:
    return sorted({m.speculation.learn.dir for m in fleet.models if m.speculation and m.speculation.learn})


def resolved_fleet(fleet: Fleet) -> Fleet:
    """Fills in what the file leaves out: this host's accelerator, and each drafter's method and `max_k`."""
    models = fleet.defaulting_to(host.default_accelerator()).models
    return fleet.model_copy(update={"models": [resolved(model) for model in models]})
