"""`specfleet k`: setting a running fleet's K."""

from typing import Annotated

import typer

from cluster.commands.arguments import Json, Port, Url, fleet_client
from cluster.common.console import out, print_json
from configs.errors import UserError
from configs.schema.fleet import parse_k


def k(
    words: Annotated[
        list[str], typer.Argument(metavar="[MODEL] K", help="K is a number, `off` or `adaptive`.")
    ],
    model: Annotated[str | None, typer.Option(help="Needed if the fleet has several.")] = None,
    url: Url = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Pin K, turn speculation off or return to adaptive, while streams run."""
    *names, value = words
    if len(names) > 1 or (names and model):
        raise UserError(f"expected `specfleet k [MODEL] K`, found {' '.join(words)!r}")
    try:
        wanted = parse_k(value)
    except ValueError as error:
        raise UserError(str(error)) from None
    name = names[0] if names else model
    report = fleet_client(url, port).set_k(name, wanted)
    if as_json:
        print_json(report)
    else:
        state = {"adaptive": "K is adaptive", 0: "speculation is off"}.get(wanted, f"K is pinned at {wanted}")
        out.print(f"{name or report.models[0].name}: {state}")
