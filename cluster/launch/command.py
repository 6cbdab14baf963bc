"""`specfleet cluster`. The hidden commands are the steps that a `ray up` file runs on the hosts."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from cluster.arguments import Json, KeysFile, Source, TlsCert, TlsKey
from cluster.console import out, print_json
from cluster.deploy import command as deploying
from configs.errors import UserError

app = typer.Typer(
    name="cluster", help="Write a `ray up` file; verify or drain its hosts.", no_args_is_help=True
)

ModelCache = Annotated[str | None, typer.Option(help="The hosts' HF_HOME, such as a shared folder.")]


@app.command()
def write(
    hosts: Annotated[
        str, typer.Argument(metavar="HOSTS", help="A list of hosts, head first; `-` reads the input.")
    ],
    source: Source,
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("cluster.yaml"),
    name: Annotated[str, typer.Option(help="The cluster's name.")] = "specfleet",
    user: Annotated[str | None, typer.Option(help="For SSH. By default, the list's or your own.")] = None,
    ssh_key: Annotated[Path | None, typer.Option(help="A private key without a passphrase.")] = None,
    image: Annotated[str | None, typer.Option(help="An image to pull, in place of building one.")] = None,
    venv: Annotated[str | None, typer.Option(help="Where the hosts have specfleet, without Docker.")] = None,
    model_cache: ModelCache = None,
    port: deploying.Port = None,
    gateways: deploying.Gateways = None,
    keys_file: KeysFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    allow_anonymous: Annotated[bool, typer.Option("--allow-anonymous", help="Serve without a key.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace files that have been edited.")] = False,
    as_json: Json = False,
) -> None:
    """Write a file with which `ray up` serves a fleet on these hosts."""
    from cluster import keys
    from cluster.launch import writing
    from cluster.listening import certificate

    certificate(tls_cert, tls_key)
    keys.read(keys_file)
    options = [f"--{flag}={value}" for flag, value in (("port", port), ("gateways", gateways)) if value]
    options += ["--allow-anonymous"] if allow_anonymous else []
    named = {"--keys": keys_file, "--tls-cert": tls_cert, "--tls-key": tls_key}
    files = {option: path for option, path in named.items() if path}
    launch = writing.write(
        writing.Request(
            hosts, source, output, name, user, ssh_key, image, venv, model_cache, options, files, force
        )
    )
    if as_json:
        print_json(
            {"file": str(output), "files": launch.files, "docker": launch.in_docker, "hosts": launch.hosts}
        )
        return
    out.print(f"Wrote {output}: the head {launch.hosts[0].address} and {len(launch.hosts) - 1} worker(s).")
    out.print(f"{launch.files} holds the fleet and any keys; keep it private.")
    out.print(f"Start it with: ray up -y {shlex.quote(str(output))}")


@app.command()
def verify(address: deploying.Address = None, as_json: Json = False) -> None:
    """Check a running cluster's hosts, GPUs, versions, model caches and links. Run it on one of them."""
    from cluster.deploy import connection

    raylet = connection.find(address)
    with connection.connected(raylet):
        from cluster.launch import records, verification

        report = verification.verify(records.store(raylet.head))
    report.problems += filter(None, [raylet.exposure])
    if as_json:
        print_json(report)
    else:
        out.print(verification.table(report))
        out.print("\n".join(f"problem: {text}" for text in report.problems) or "No problems.")
    raise typer.Exit(int(bool(report.problems)))


@app.command()
def drain(
    name: Annotated[str, typer.Argument(metavar="HOST")],
    force: Annotated[bool, typer.Option("--force", help="Even if its replicas have nowhere to go.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Let it join again.")] = False,
    address: deploying.Address = None,
    timeout: deploying.Timeout = deploying.TIMEOUT_S,
    as_json: Json = False,
) -> None:
    """Move a host's replicas elsewhere, let its streams finish, and keep it out of the cluster."""
    from cluster import host
    from cluster.deploy import connection

    target, raylet = host.resolve_address(name, "the host"), connection.find(address)
    with connection.alone(raylet), connection.connected(raylet):
        from cluster.launch import draining, records

        gcs = records.store(raylet.head)
        if undo:
            message = draining.undo(gcs, target)
            result: object = {"host": target, "next": message}
        else:
            result, message = draining.drain(gcs, target, force, timeout), f"{target} is empty."
    if as_json:
        print_json(result)
    else:
        out.print(message)


@app.command(hidden=True)
def prepare(model_cache: ModelCache = None) -> None:
    from cluster.launch import shell

    shell.prepare(model_cache)


@app.command(hidden=True)
def node(command: list[str]) -> None:
    from cluster.launch import head, worker

    address = next((word.partition("=")[2] for word in command if word.startswith("--address=")), None)
    if command[:2] != ["ray", "start"] or bool(address) == ("--head" in command):
        raise UserError("expected `-- ray start --head …` or `-- ray start --address=HEAD:PORT …`")
    if address:
        worker.join(command, address)
    else:
        head.start(command)


@app.command(hidden=True)
def launch(
    source: Source,
    bind: deploying.Bind = "0.0.0.0",
    port: deploying.Port = None,
    gateways: deploying.Gateways = None,
    keys_file: KeysFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    allow_anonymous: Annotated[bool, typer.Option("--allow-anonymous")] = False,
    patience: Annotated[int, typer.Option(min=1, help="Seconds to wait for a silent worker.")] = 60,
) -> None:
    from cluster.deploy import connection, listening
    from cluster.processes import interrupt_on_stop_signals

    raylet = connection.find()
    with connection.alone(raylet), connection.connected(raylet):
        from cluster.launch import first_deploy

        interrupt_on_stop_signals()
        options = listening.Options(bind, port, gateways, tls_cert, tls_key, allow_anonymous)
        first_deploy.launch(raylet, source, options, keys_file, patience)


@app.command()
def stop() -> None:
    """On the head, stop Ray on every host and forget the cluster's state. `ray down` runs this."""
    from cluster.launch import head

    head.stop()
