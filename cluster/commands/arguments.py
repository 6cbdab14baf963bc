"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from cluster.common.client import DEFAULT_PORT, FleetClient

Source = Annotated[str, typer.Argument(metavar="FILE", help="A fleet file, or the name of a recipe.")]
KeysFile = Annotated[
    Path | None, typer.Option("--keys", metavar="FILE", help="Named API keys, with their rights.")
]
TlsCert = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A PEM certificate chain, to serve HTTPS.")
]
TlsKey = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Its private key, if in a file of its own.")
]
AllowOrigin = Annotated[
    list[str] | None, typer.Option(metavar="URL", help="Let this site's pages call the endpoint. Repeatable.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModelName = Annotated[str | None, typer.Option(help="Needed if there are several.")]
Url = Annotated[
    str | None, typer.Option(envvar="SPECFLEET_URL", help="The endpoint, if it is on another host.")
]
Port = Annotated[int | None, typer.Option(min=1, max=65535, help=f"Its port on this host ({DEFAULT_PORT}).")]


def _temperature(value: float) -> float:
    if not 0 <= value <= 2:  # Typer's own range lets `nan` through.
        raise typer.BadParameter("give a number from 0 to 2")
    return value


Temperature = Annotated[float, typer.Option(callback=_temperature, help="Of the answers, from 0 to 2.")]


def fleet_client(url: str | None, port: int | None) -> FleetClient:
    """`--port` wins over `--url`, which may only have come from the environment."""
    return FleetClient(url if url and not port else f"http://127.0.0.1:{port or DEFAULT_PORT}")
