"""The commands that read or write fleet files, and start nothing."""

import shlex
import sys
from enum import StrEnum
from typing import Annotated

import typer

from cluster.commands.arguments import Json, Source
from cluster.common.console import err, print_json

app = typer.Typer()


class Format(StrEnum):
    FLEET = "fleet"
    POLICY = "policy"


@app.command()
def recipes(
    name: Annotated[str | None, typer.Argument(help="Print this one, as a fleet file.")] = None,
    as_json: Json = False,
) -> None:
    """List the recipes, or print one."""
    from cluster.commands.recipes import listing, print_listing, written_out
    from configs.files.yaml_file import dump_yaml

    if as_json:
        print_json(written_out(name) if name else {"recipes": listing()})
    elif name:
        print(dump_yaml(written_out(name)), end="")
    else:
        print_listing()


@app.command()
def resolve(source: Source, as_json: Json = False) -> None:
    """Print the `vllm serve` options and the environment that each model gets."""
    from cluster.commands.resolve import launches, shell_command

    found = launches(source)
    if as_json:
        print_json({"models": found})
    else:
        print("\n\n".join(map(shell_command, found)))


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def convert(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND", help="By default, read from standard input.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Turn a `vllm serve` command line into a fleet file."""
    from cluster.convert.conversion import converted
    from cluster.convert.shell import MAX_BYTES
    from configs.files.text_file import decoded
    from configs.files.yaml_file import dump_yaml

    if words and words[1:] == ["--json"]:
        words, as_json = words[:1], True
    if words and words != ["-"]:
        text = words[0] if len(words) == 1 else shlex.join(["env", *words])
    else:
        if sys.stdin.isatty():
            err.print("Paste the command, then press Ctrl-D.")
        text = decoded(sys.stdin.buffer.read(MAX_BYTES + 1), "standard input", MAX_BYTES)
    conversion = converted(text)
    for note in conversion.notes:
        err.print(f"note: {note}", style="yellow")
    if as_json:
        print_json(conversion)
    else:
        print(dump_yaml(conversion.fleet), end="")


@app.command()
def schema(
    kind: Annotated[Format, typer.Argument(case_sensitive=False)] = Format.FLEET,
    as_json: Annotated[bool, typer.Option("--json", help="It is JSON either way.")] = False,
) -> None:
    """Print the JSON Schema of the fleet or policy file, for an editor."""
    from configs.load.json_schemas import fleet_schema, policy_schema

    print_json(fleet_schema() if kind == Format.FLEET else policy_schema())
