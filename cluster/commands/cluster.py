"""`specfleet cluster`. The hidden commands are the steps that a `ray up` file runs on the hosts."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from cluster.commands import deploy as deploying
from cluster.commands.arguments import AllowOrigin, Json, KeysFile, Source, TlsCert, TlsKey
from cluster.commands.kubernetes import kubernetes
from cluster.common.console import out, print_json
from configs.errors import UserError

app = typer.Typer(
    name="cluster",
    help="Write a `ray up` file or Kubernetes manifests; verify or drain hosts.",
    no_args_is_help=True,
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
    ssh_key: Annotated[
        Path | None,
        typer.Option(help="A key that the hosts accept, to copy to the head. By default, a new one."),
    ] = None,
    image: Annotated[str | None, typer.Option(help="An image to pull, in place of building one.")] = None,
    venv: Annotated[str | None, typer.Option(help="Where the hosts have specfleet, without Docker.")] = None,
    model_cache: ModelCache = None,
    port: deploying.Port = None,
    gateways: deploying.Gateways = None,
    keys_file: KeysFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    allow_anonymous: Annotated[bool, typer.Option("--allow-anonymous", help="Serve without a key.")] = False,
    allow_origin: AllowOrigin = None,
    send_hf_token: Annotated[
        bool, typer.Option("--send-hf-token", help="Give every host your Hugging Face token.")
    ] = False,
    allow_public_addresses: Annotated[
        bool, typer.Option("--allow-public-addresses", help="Although hosts do not encrypt their traffic.")
    ] = False,
    external_head: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Where SSH reaches a head that is behind NAT.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that have been edited.")] = False,
    as_json: Json = False,
) -> None:
    """Write a file with which `ray up` serves a fleet on these hosts."""
    from cluster.common import keys
    from cluster.common.listening import certificate, origins
    from cluster.launch import writing

    certificate(tls_cert, tls_key)
    options = [f"--{flag}={value}" for flag, value in (("port", port), ("gateways", gateways)) if value]
    options += ["--allow-anonymous"] if allow_anonymous else []
    options += [f"--allow-origin={origin}" for origin in origins(allow_origin or ())]
    request = writing.Request(
        hosts=hosts,
        fleet=source,
        output=output,
        name=name,
        user=user,
        ssh_key=ssh_key,
        image=image,
        venv=venv,
        model_cache=model_cache,
        options=options,
        keys=keys.read(keys_file),
        tls_cert=tls_cert,
        tls_key=tls_key,
        send_hub_token=send_hf_token,
        allow_public_addresses=allow_public_addresses,
        external_head=external_head,
        force=force,
    )
    launch, files = writing.write(request)
    steps = [] if ssh_key else [f"specfleet cluster authorize {shlex.quote(str(output))}"]
    steps.append(f"ray up -y {shlex.quote(str(output))}")
    if as_json:
        summary = {
            "file": str(output),
            "files": launch.files,
            "docker": launch.in_docker,
            "hosts": launch.hosts,
        }
        sent = {file.name: file.about for file in files}
        print_json(summary | {"sent": sent, "ssh_key": launch.ssh_key, "next": steps})
        return
    head, *workers = launch.hosts
    out.print(f"Wrote {output}: the head {launch.user}@{head.address} and {len(workers)} worker(s).")
    out.print(f"Every host gets Ray's token and {launch.files}, which git ignores:")
    for file in files:
        out.print(f"  {file.name:<12}{file.about}")
    out.print(f"The head gets {'your' if ssh_key else 'its own'} SSH key, {launch.ssh_key}.")
    if not (request.keys or allow_anonymous):
        out.print("No API key is sent, so the head makes one. Keys from an earlier `write` stop working.")
    if not send_hf_token:
        out.print("No Hugging Face token is sent. For a gated or private model, pass --send-hf-token.")
    out.print(f"Start it with: {' && '.join(steps)}")


app.command()(kubernetes)


@app.command()
def authorize(
    file: Annotated[Path, typer.Argument(metavar="CLUSTER_FILE", help="A `ray up` file.")],
    identity: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Your key, if `ssh` does not find it.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Take the key off the hosts.")] = False,
) -> None:
    """Let the cluster's SSH key log in to its hosts. Your own key stays on this machine."""
    from cluster.launch import ssh_key

    login = ssh_key.Login.of(file)
    failures = ssh_key.authorize(login, identity, undo)
    done = f"{len(login.addresses) - len(failures)} of {len(login.addresses)} host(s)"
    out.print(f"{done} {'no longer' if undo else 'now'} accept {login.key}.")
    if failures:
        raise UserError(
            *(f"{login.user}@{address}: {cause}" for address, cause in failures.items()),
            "run this again once `ssh` reaches them without a password; --identity names your key",
        )


@app.command()
def verify(address: deploying.Address = None, as_json: Json = False) -> None:
    """Check a running cluster's hosts, GPUs, versions, model caches and links. Run it on one of them."""
    from cluster.deploy import connection

    raylet = connection.find(address)
    with connection.connected(raylet):
        from cluster.launch.maintenance import verification

        report = verification.verify()
    report.problems += filter(None, [raylet.exposure])
    if as_json:
        print_json(report)
    else:
        out.print(verification.table(report))
        out.print("\n".join(f"problem: {text}" for text in report.problems) or "No problems.")
    raise typer.Exit(1 if report.problems else 0)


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
    from cluster.common import host
    from cluster.deploy import connection

    target, raylet = host.resolve_address(name, "the host"), connection.find(address)
    with connection.alone(raylet), connection.connected(raylet):
        from cluster.launch.maintenance import draining

        if undo:
            message = draining.undo(target)
            result: object = {"host": target, "next": message}
        else:
            result, message = draining.drain(target, force, timeout), f"{target} is empty."
    if as_json:
        print_json(result)
    else:
        out.print(message)


@app.command(hidden=True)
def prepare(model_cache: ModelCache = None, sent: str | None = None) -> None:
    from cluster.launch import shell

    shell.prepare(model_cache, None if sent is None else sent.split(","))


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
    allow_origin: AllowOrigin = None,
    patience: Annotated[int, typer.Option(min=1, help="Seconds to wait for a silent worker.")] = 60,
) -> None:
    from cluster.common.processes import interrupt_on_stop_signals
    from cluster.deploy import connection, listening

    raylet = connection.find()
    with connection.alone(raylet), connection.connected(raylet):
        from cluster.launch import first_deploy

        interrupt_on_stop_signals()
        options = listening.Options(
            bind, port, gateways, tls_cert, tls_key, allow_anonymous, allow_origin or ()
        )
        first_deploy.launch(raylet, source, options, keys_file, patience)


@app.command()
def stop() -> None:
    """On the head, stop Ray on every host and remove its state and secrets. `ray down` runs this."""
    from cluster.launch import head

    head.stop()


@app.command()
def leave() -> None:
    """On a worker that is no longer listed, stop Ray and remove the cluster's secrets."""
    from cluster.launch import daemons, sent_files

    daemons.stop()
    sent_files.remove_secrets()
