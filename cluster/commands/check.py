"""`specfleet check`: looks for mistakes in a fleet file, and loads no weights."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from cluster.commands.arguments import Json, Source
from cluster.common.console import err, out, print_json
from configs.errors import UserError

if TYPE_CHECKING:
    from configs.checks.setup import Finding, Setup


def check(
    source: Source,
    quick: Annotated[
        bool, typer.Option("--quick", help="Do not ask the installed vLLM, which takes many seconds.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Look for mistakes in a fleet file, without loading weights. Exits 2 if there are any."""
    from configs.checks.preflight import check_file

    findings = check_file(source, slow_check=partial(_ask_vllm, quick=quick))
    if as_json:
        print_json({"ok": not findings.problems, **vars(findings)})
        raise typer.Exit(2 if findings.problems else 0)
    for label, lines in (("not checked", findings.unchecked), ("warning", findings.warnings)):
        for line in lines:
            err.print(f"{label}: {line}", style="yellow")
    if findings.problems:
        raise UserError(*findings.problems)
    if findings.unchecked:
        out.print(f"{source}: nothing was refused, but not everything could be checked")
    else:
        out.print(f"{source}: no problems found")


def _ask_vllm(setup: "Setup", quick: bool) -> Iterable["Finding"]:
    from cluster.common import host
    from configs.checks.setup import Finding

    if quick:
        return [Finding((), "vLLM was not asked; leave out --quick to ask it", "unchecked")]
    try:
        host.require_pinned_vllm()
    except UserError as error:
        return [Finding((), f"vLLM was not asked: {error}", "unchecked")]
    from serve.engine.offline.validation_process import vllm_findings

    if err.is_terminal:
        err.print(f"Asking vLLM about {setup.model.name}, which may take a minute ...")
    return vllm_findings(setup, host.default_accelerator())
