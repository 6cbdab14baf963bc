"""`specfleet check`: looks for mistakes in a fleet file, and starts nothing."""

import typer

from cluster.arguments import Json, Source
from cluster.console import err, out, print_json
from configs.errors import UserError


def check(source: Source, as_json: Json = False) -> None:
    """Look for mistakes in a fleet file, without loading weights. Exits 2 if there are any."""
    from configs.preflight import check_file

    findings = check_file(source)
    if as_json:
        print_json({"ok": not findings.problems, **vars(findings)})
        raise typer.Exit(2 if findings.problems else 0)
    for label, lines in (("not checked", findings.unchecked), ("warning", findings.warnings)):
        for line in lines:
            err.print(f"{label}: {line}", style="yellow")
    if findings.problems:
        raise UserError(*findings.problems)
    out.print(f"{source}: no problems found")
