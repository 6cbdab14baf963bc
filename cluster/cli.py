"""The list of `specfleet` commands. Each imports its heavy modules only when it runs, to start quickly."""

import io
import sys
from importlib import metadata
from typing import Annotated

import typer

from cluster.commands import cluster as launch_commands
from cluster.commands import files
from cluster.commands import simulate as scaling_commands
from cluster.commands.bench import bench
from cluster.commands.check import check
from cluster.commands.dashboards import dashboards
from cluster.commands.deploy import deploy
from cluster.commands.evaluate import evaluate
from cluster.commands.k import k
from cluster.commands.learn import learn
from cluster.commands.logs import logs
from cluster.commands.serve import serve
from cluster.commands.status import status
from cluster.commands.train import train
from cluster.commands.usage import usage
from cluster.commands.verify import verify
from cluster.common.console import err
from configs.errors import UserError

app = typer.Typer(
    help="Serve LLMs with speculative decoding that tunes itself.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

app.command()(serve)
app.command()(status)
app.command(context_settings={"ignore_unknown_options": True})(k)  # So that `k -1` gets our own message.
app.command()(usage)
app.command()(logs)
app.command()(check)
app.add_typer(files.app)
app.add_typer(scaling_commands.app)
app.command()(train)
app.command()(evaluate)
app.command()(learn)
app.command()(bench)
app.command()(verify)
app.command()(dashboards)
app.command()(deploy)
app.add_typer(launch_commands.app)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"specfleet {metadata.version('specfleet')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Options that come before a command."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Under an ASCII locale, a name with an accent would fail.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app()
    except UserError as error:
        for problem in error.problems:
            err.print(f"error: {problem}", style="red")
        sys.exit(2)
