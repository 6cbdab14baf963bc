"""The `specfleet` command. Each command imports what it needs, so that the quick ones stay quick."""

import sys
import time
from typing import Annotated

import typer

from cluster.commands import cluster as launch_commands
from cluster.commands import files
from cluster.commands import simulate as scaling_commands
from cluster.commands import train as train_commands
from cluster.commands.arguments import Json, KeysFile, Source, TlsCert, TlsKey
from cluster.commands.bench import bench
from cluster.commands.check import check
from cluster.commands.dashboards import dashboards
from cluster.commands.deploy import deploy
from cluster.commands.verify import verify
from cluster.common.client import DEFAULT_PORT, FleetClient
from cluster.common.console import err, out, print_json
from configs.errors import UserError
from configs.load.loading import DEFAULT_RECIPE
from configs.schema.fleet import parse_k

app = typer.Typer(
    help="Serve LLMs with speculative decoding that tunes itself.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Url = Annotated[
    str | None, typer.Option(envvar="SPECFLEET_URL", help="The endpoint, if it is on another host.")
]
Port = Annotated[int | None, typer.Option(min=1, max=65535, help=f"Its port on this host ({DEFAULT_PORT}).")]


@app.command()
def serve(
    source: Source = DEFAULT_RECIPE,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = DEFAULT_PORT,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    gateways: Annotated[int | None, typer.Option(min=1, max=64, help="By default, one for each GPU.")] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Listen beyond loopback without a key.")
    ] = False,
    keys: KeysFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Serve a fleet on this host, in the foreground."""
    from cluster.local import foreground

    foreground.serve(source, host, port, gateways, allow_anonymous, keys, tls_cert, tls_key)


@app.command()
def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh every second.")] = False,
    url: Url = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Show each replica's K, acceptance, latency and load."""
    from cluster.commands import status

    client = _client(url, port)
    if as_json:
        print_json(client.report(), one_line=watch)
        while watch:
            time.sleep(status.WATCH_PERIOD_S)
            print_json(client.report(), one_line=True)
    elif watch:
        status.watch(client)
    else:
        out.print(status.render(client.report()), soft_wrap=False)


@app.command(context_settings={"ignore_unknown_options": True})  # So that `k -1` gets our own message.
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
    if len(names) + bool(model) > 1:
        raise UserError(f"expected `specfleet k [MODEL] K`, found {' '.join(words)!r}")
    try:
        wanted = parse_k(value)
    except ValueError as error:
        raise UserError(str(error)) from None
    name = names[0] if names else model
    report = _client(url, port).set_k(name, wanted)
    if as_json:
        print_json(report)
    else:
        state = {"adaptive": "K is adaptive", 0: "speculation is off"}.get(wanted, f"K is pinned at {wanted}")
        out.print(f"{name or report.models[0].name}: {state}")


app.command()(check)
app.add_typer(files.app)
app.add_typer(scaling_commands.app)
app.add_typer(train_commands.app)
app.command()(bench)
app.command()(verify)
app.command()(dashboards)
app.command()(deploy)
app.add_typer(launch_commands.app)


def _client(url: str | None, port: int | None) -> FleetClient:
    return FleetClient(url if url and not port else f"http://127.0.0.1:{port or DEFAULT_PORT}")


def main() -> None:
    try:
        app()
    except UserError as error:
        for problem in error.problems:
            err.print(f"error: {problem}", style="red")
        sys.exit(2)
