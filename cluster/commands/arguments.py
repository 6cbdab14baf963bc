"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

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
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
