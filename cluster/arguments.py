"""Arguments that several commands take."""

from typing import Annotated

import typer

Source = Annotated[str, typer.Argument(metavar="FILE", help="A fleet file, or the name of a recipe.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
