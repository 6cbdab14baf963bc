"""`specfleet logs`: the fleet's requests as they end, or one of them."""

import time
from typing import Annotated

import typer

from cluster.commands.arguments import Json, Port, Url, fleet_client
from cluster.common.client import FleetClient
from cluster.common.console import err, out, print_json
from configs.errors import UserError
from serve.protocol.reports import LoggedRequest, LogPage

FOLLOW_PERIOD_S = 1.0


def logs(
    request: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A response's x-request-id, or a completion's id.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until Ctrl-C.")] = False,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=1, max=4096, help="How many to begin with.")
    ] = 20,
    url: Url = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Show the latest requests of every gateway, or find one."""
    if request and follow:
        raise UserError("give an id or --follow, not both")
    client = fleet_client(url, port)
    page = client.logs(id=request.strip()) if request else client.logs(lines=lines)
    if request and not page.requests:
        err.print(
            f"No request with the id {request} is in the logs. One that has not ended is not there yet."
        )
        raise typer.Exit(1)
    _show(page, as_json)
    if follow:
        _follow(client, page.cursor, as_json)
    elif not page.requests:
        err.print("No request has ended yet.")


def _follow(client: FleetClient, cursor: str, as_json: bool) -> None:
    problem = None
    while True:
        time.sleep(FOLLOW_PERIOD_S)
        try:
            page = client.logs(after=cursor)
        except UserError as error:
            if problem != (problem := str(error)):
                err.print(f"warning: {problem}", style="yellow")
        else:
            _show(page, as_json)
            cursor, problem = page.cursor, None


def _show(page: LogPage, as_json: bool) -> None:
    if page.skipped:
        err.print(f"warning: {page.skipped:,} requests came too fast to be shown", style="yellow")
    for line in page.requests:
        if as_json:
            print_json(line, one_line=True)
        else:
            out.print(describe(line), style="" if line.status < 400 else "yellow")


def describe(line: LoggedRequest) -> str:
    parts = [
        f"{line.time[:19]}Z",
        line.id,
        str(line.status),
        line.key,
        line.model,
        line.route,
        f"{line.seconds:.2f} s",
    ]
    if line.first_token_s is not None:
        parts += [
            f"queued {line.queue_s or 0:.2f} s",
            f"first token {line.first_token_s:.2f} s",
            f"{line.prompt_tokens} in ({line.cached_tokens} cached)",
            f"{line.generated_tokens} out ({line.accepted_tokens} from drafts)",
        ]
    if line.replicas:
        parts.append(f"on {', then '.join(line.replicas)}")
    return "  ".join(filter(None, parts))
