"""`specfleet serve`: a fleet on an embedded cluster, until it is told to stop."""

import contextlib
import json
import shlex
import time

from cluster import host
from cluster.client import FleetClient, key_headers
from cluster.console import err, out, progress
from cluster.embedded import EmbeddedCluster, embedded_cluster
from cluster.processes import interrupt_on_stop_signals
from configs.checkpoints import checkpoints_of, fetched
from configs.errors import UserError
from configs.fleet import Fleet, Model
from configs.loading import load_fleet
from configs.preflight import check_file
from configs.resolution import resolved
from serve.gateway import API_KEY_VARIABLE

WATCH_PERIOD_S = 5
SILENT_WATCHES = 24


def serve(source: str, bind: str, port: int, gateways: int | None, allow_anonymous: bool) -> None:
    interrupt_on_stop_signals()
    address = host.resolve_address(bind)
    if not (host.is_loopback(address) or key_headers() or allow_anonymous):
        raise UserError(
            f"anyone who reaches {bind} could use it; set {API_KEY_VARIABLE} or pass --allow-anonymous"
        )
    try:
        with host.reserved_port(address, port) as port:
            fleet = runnable_fleet(source)
            on_disk = [download(model) for model in fleet.models]
            err.print("Starting Ray ...")
            with embedded_cluster() as cluster:
                client = _deploy(cluster, fleet, on_disk, address, port, gateways)
                _announce(fleet, client.url, cluster)
                _watch(client, cluster)
    except KeyboardInterrupt:
        err.print("Stopped.")


def runnable_fleet(source: str) -> Fleet:
    """The fleet, once everything that can be checked in a moment has been."""
    accelerator = host.default_accelerator()
    findings = check_file(source, serving_on=accelerator)
    if findings.problems:
        raise UserError(*findings.problems)
    host.require_pinned_vllm()
    for warning in findings.warnings:
        err.print(f"warning: {warning}", style="yellow")
    fleet = load_fleet(source).fleet.defaulting_to(accelerator)
    fleet = fleet.model_copy(update={"models": list(map(resolved, fleet.models))})
    host.require_memory(fleet)
    return fleet


def download(model: Model) -> Model:
    for checkpoint in checkpoints_of(model):
        if not checkpoint.on_disk():
            err.print(f"Downloading {checkpoint.name} ({checkpoint.weight_bytes() / 1e9:.1f} GB) ...")
            checkpoint.fetch()
    return fetched(model)


def _deploy(
    cluster: EmbeddedCluster,
    fleet: Fleet,
    on_disk: list[Model],
    address: str,
    port: int,
    gateways: int | None,
) -> FleetClient:
    from serve import applications  # Imports Ray, which must first find the embedded cluster's settings.

    host.require_gpus(fleet, cluster.resources())
    targets = list(map(applications.model_application, fleet.models, on_disk))
    gateway = applications.gateway_application(
        fleet.models, address, port, gateways or applications.gateways_for(fleet)
    )
    local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    client = FleetClient(f"http://[{local}]:{port}" if ":" in local else f"http://{local}:{port}")
    with progress(f"Loading {', '.join(model.name for model in fleet.models)}") as tick:
        cluster.run([*applications.pool_applications(fleet.models, on_disk), *targets, gateway], tick)
        while not client.is_healthy():
            tick()
            time.sleep(0.1)
    return client


def _announce(fleet: Fleet, url: str, cluster: EmbeddedCluster) -> None:
    question = {"role": "user", "content": "Write a Python function that checks for primes."}
    body = {"model": fleet.models[0].name, "stream": True, "messages": [question]}
    key = f' -H "authorization: Bearer ${API_KEY_VARIABLE}"' if key_headers() else ""
    out.print(f"Logs are in {cluster.logs}. Ctrl-C stops everything.")
    out.print(f"Watch K with: specfleet status --watch --url {url}")
    out.print(f"\nReady at {url}/v1. Try:\n", style="bold green")
    out.print(f"  curl -N {url}/v1/chat/completions -H 'content-type: application/json'{key} \\")
    out.print(f"    -d {shlex.quote(json.dumps(body))}\n")


def _watch(client: FleetClient, cluster: EmbeddedCluster) -> None:
    """Show new warnings, and end with an error if the cluster has gone for good."""
    shown: set[str] = set()
    silent = 0
    while silent < SILENT_WATCHES:
        time.sleep(WATCH_PERIOD_S)
        silent += 1
        with contextlib.suppress(UserError):
            models = client.report().models
            warnings = {
                warning for model in models for replica in model.replicas for warning in replica.warnings
            }
            warnings |= {
                f"no replica of {model.name} answers; Ray is replacing it"
                for model in models
                if not model.replicas
            }
            for warning in sorted(warnings - shown):
                err.print(f"warning: {warning}", style="yellow")
            shown, silent = warnings, 0
    raise UserError(f"the gateway has stopped answering (logs: {cluster.logs})")
