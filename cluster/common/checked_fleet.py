"""From a fleet file to the fleet that this host's engines run."""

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


def resolved_fleet(fleet: Fleet) -> Fleet:
    """Fills in what the file leaves out: this host's accelerator, and each drafter's method and `max_k`."""
    models = fleet.defaulting_to(host.default_accelerator()).models
    return fleet.model_copy(update={"models": [resolved(model) for model in models]})
