"""`specfleet deploy`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from cluster.commands.arguments import AllowOrigin, Json, KeysFile, Source, TlsCert, TlsKey
from cluster.common.console import err, out, print_json
from configs.errors import UserError
from configs.schema.keys import METRICS_KEY_NAME, Key

if TYPE_CHECKING:
    from cluster.deploy.update import Outcome

TIMEOUT_S = 3600

Address = Annotated[
    str | None,
    typer.Option(envvar="RAY_ADDRESS", help="The head's HOST:PORT, if this host is in several clusters."),
]
Bind = Annotated[str | None, typer.Option("--host", help="The address that each host listens on.")]
Port = Annotated[int | None, typer.Option(min=1, max=65535, help="The endpoint's port on each host.")]
Gateways = Annotated[
    int | None, typer.Option(min=1, max=64, help="On each host. By default, one for each GPU.")
]
Anonymous = Annotated[
    bool | None,
    typer.Option("--allow-anonymous/--no-anonymous", help="Listen beyond loopback without a key."),
]
Yes = Annotated[
    bool, typer.Option("--yes", "-y", help="Accept downtime, and the removal of models, without being asked.")
]
Timeout = Annotated[int, typer.Option(min=1, help="Seconds that one replica may take to start or to drain.")]


def deploy(
    source: Source,
    address: Address = None,
    bind: Bind = None,
    port: Port = None,
    gateways: Gateways = None,
    keys_file: KeysFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    allow_anonymous: Anonymous = None,
    allow_origin: AllowOrigin = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, and say what would change.")] = False,
    yes: Yes = False,
    print_config: Annotated[
        bool, typer.Option("--print-config", help="Only print a config for plain `serve deploy`.")
    ] = False,
    timeout: Timeout = TIMEOUT_S,
    as_json: Json = False,
) -> None:
    """Deploy a fleet to a running cluster, or update it one replica at a time."""
    from cluster.common.checked_fleet import checked_fleet, printable_fleet
    from cluster.common.processes import interrupt_on_stop_signals
    from cluster.deploy import connection, listening

    options = listening.Options(
        bind, port, gateways, tls_cert, tls_key, allow_anonymous, allow_origin or None
    )
    if print_config:
        from cluster.deploy import plain

        plain.print_config(printable_fleet(source).models, options, keys_file, as_json)
        return
    raylet = connection.find(address, port)
    if raylet.serving_port and keys_file:
        raise UserError("`specfleet serve` follows the keys file that it was started with; edit that one")
    connection.adopt_settings(raylet)
    from cluster.common import keys

    models, given = checked_fleet(source).models, keys.read(keys_file)

    def confirm(outcome: "Outcome") -> bool:
        outcome.show()
        return not dry_run and (yes or is_accepted(outcome))

    with connection.alone(raylet), connection.connected(raylet):
        from cluster.deploy.update import Update

        interrupt_on_stop_signals()
        present = keys.published()
        if keys_file:
            new_keys = given + [key for key in present if key.name == METRICS_KEY_NAME]
        else:
            new_keys = adopted(given, present, bool(raylet.serving_port))
        outcome = Update(raylet, models, options, timeout).run(new_keys, confirm)
    if as_json:
        print_json(outcome)
    else:
        out.print(f"Serving at {outcome.url}/v1" if outcome.applied else "Nothing was changed.")
    if not (outcome.applied or dry_run):
        raise typer.Exit(1)


def adopted(exported: list[Key], present: list[Key], is_foreground: bool) -> list[Key]:
    """The keys to publish without `--keys`. A key may be exported just for `status`, so it replaces none."""
    if not (present or is_foreground):
        return exported
    if {key.sha256 for key in exported} - {key.sha256 for key in present}:
        state = "keeps the keys that it has" if present else "stays open to anyone"
        advice = "restart `specfleet serve` with it" if is_foreground else "pass --keys to replace them"
        err.print(
            f"warning: the exported API key is not added, so the fleet {state}; {advice}", style="yellow"
        )
    return []


def is_accepted(outcome: "Outcome") -> bool:
    if not outcome.downtime:
        return True
    if not (sys.stdin and sys.stdin.isatty()):
        raise UserError("nothing was changed, as there is no terminal to ask on; to accept this, add --yes")
    return typer.confirm("Go on?", err=True)
