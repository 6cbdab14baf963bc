"""`specfleet usage`: tokens by day, key and model."""

import csv
import sys
from datetime import datetime
from typing import Annotated, Any

import typer
from msgspec.structs import astuple

from cluster.commands.arguments import Json, Port, Url, fleet_client
from cluster.common.console import out, print_columns, print_json
from configs.errors import UserError
from serve.protocol.reports import UsageReport, UsageRow

_HEADINGS = ("day (UTC)", "key", "model", "requests", "prompt", "cached", "generated")


def usage(
    since: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m-%d"], help="The first day, in UTC.")
    ] = None,
    until: Annotated[datetime | None, typer.Option(formats=["%Y-%m-%d"], help="The last day.")] = None,
    key: Annotated[str | None, typer.Option(metavar="NAME", help="Only the key with this name.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model or adapter.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    url: Url = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Show prompt, cached and generated tokens, by day, key and model."""
    if as_csv and as_json:
        raise UserError("give --csv or --json, not both")
    if since and until and since > until:
        raise UserError("--since is after --until")
    report = fleet_client(url, port).usage(since and since.date(), until and until.date())
    rows = [row for row in report.usage if key in (None, row.key) and model in (None, row.model)]
    if as_json:
        print_json(UsageReport(rows))
    elif as_csv:
        csv.writer(sys.stdout).writerows([UsageRow.__struct_fields__, *map(_as_cells, rows)])
    elif rows:
        total = ("total", "", "", *map(sum, zip(*(astuple(row)[3:] for row in rows), strict=True)))
        lines: list[tuple[Any, ...]] = [
            *((row.day, row.key or "-", *astuple(row)[2:]) for row in rows),
            total,
        ]
        print_columns([_HEADINGS, *((*line[:3], *(f"{count:,}" for count in line[3:])) for line in lines)], 3)
    else:
        out.print("No usage has been recorded for that.")


def _as_cells(row: UsageRow) -> list[object]:
    """A spreadsheet would run a name that begins like a formula."""
    return [
        f"'{cell}" if str(cell).startswith(("=", "+", "-", "@", "\t", "\r")) else cell
        for cell in astuple(row)
    ]
