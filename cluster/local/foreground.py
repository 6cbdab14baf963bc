"""`specfleet serve`: a fleet on an embedded cluster, until it is told to stop."""

import contextlib
import dataclasses
import json
import os
import secrets
import shlex
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cluster.common import host, keys
from cluster.common.checked_fleet import checked_fleet
from cluster.common.client import FleetClient
from cluster.common.console import err, out, progress
from cluster.common.listening import certificate, origins, require_guard
from cluster.common.processes import interrupt_on_stop_signals
from cluster.common.waiting import polling
from cluster.local.embedded import EmbeddedCluster, embedded_cluster
from configs.errors import UserError
from configs.models.checkpoints import checkpoints_of, fetched
from configs.schema.credentials import scrubbed
from configs.schema.fleet import Fleet, Model
from configs.schema.keys import Key, digest
from serve.protocol.endpoint import API_KEY_VARIABLE, GATEWAY_APPLICATION, GATEWAY_DEPLOYMENT, Listener
from serve.ray.deployments import unchecked_handle

WATCH_PERIOD_S = 5
SILENT_WATCHES = 24
"""After so many looks in a row without an answer, the gateway counts as gone."""


def serve(
    source: str,
    bind: str,
    port: int,
    gateways: int | None,
    allow_anonymous: bool,
    keys_file: Path | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    allow_origin: Sequence[str] = (),
) -> None:
    interrupt_on_stop_signals()
    address = host.resolve_address(bind)
    tls = certificate(tls_cert, tls_key)
    listener = Listener(
        address, port, gateways or 0, *tls, allow_anonymous, origins(allow_origin), _ledger_name(source)
    )
    rotation = _Rotation(keys_file)
    require_guard(listener, rotation.keys)
    try:
        with host.reserved_port(address, port) as port:
            fleet = runnable_fleet(source)
            on_disk = [download(model) for model in fleet.models]
            err.print("Starting Ray ...")
            with embedded_cluster() as cluster:
                rotation.publish()
                client = _deploy(cluster, fleet, on_disk, dataclasses.replace(listener, port=port))
                _announce(fleet, client.url, cluster, bool(rotation.keys))
                with _draining_on_sigterm():
                    _watch(dataclasses.replace(client, key=rotation.own_secret), cluster, rotation.follow)
    except KeyboardInterrupt:
        err.print("Stopped.")


def _ledger_name(source: str) -> str:
    """The same file or recipe goes on with the same accounts, on whichever port it is served."""
    path = Path(source).expanduser()
    return f"serve-{digest(os.fsencode(path.absolute() if path.is_file() else source))[:16]}"


class _Rotation:
    """Keeps the gateways' keys in step with the keys file."""

    def __init__(self, path: Path | None) -> None:
        self._path, self.keys = path, keys.read(path)
        self.own_secret = secrets.token_hex(32)

    def publish(self) -> None:
        own = Key("specfleet-serve", digest(self.own_secret.encode()), ("metrics",))
        keys.publish([*self.keys, own] if self.keys else [])

    def follow(self) -> set[str]:
        """Returns any warnings."""
        try:
            current = keys.read(self._path)
        except UserError as error:
            return {f"{error}; the earlier keys stay in force"}
        if current != self.keys:
            self.keys = current
            self.publish()
            err.print(f"The keys have changed: there are {len(current)}.")
        return set()


def runnable_fleet(source: str) -> Fleet:
    """The checked fleet, if this host has the right vLLM and enough memory for it."""
    fleet = checked_fleet(source)
    host.require_pinned_vllm()
    host.require_memory(fleet)
    return fleet


def download(model: Model) -> Model:
    for checkpoint in checkpoints_of(model):
        if not checkpoint.on_disk():
            err.print(f"Downloading {checkpoint.name} ({checkpoint.weight_bytes() / 1e9:.1f} GB) ...")
            checkpoint.fetch()
    return fetched(model)


def _deploy(cluster: EmbeddedCluster, fleet: Fleet, on_disk: list[Model], listener: Listener) -> FleetClient:
    # These import Ray, which must first find the embedded cluster's settings.
    from serve import applications
    from serve.state import pins, replica_config

    host.require_gpus(fleet, cluster.resources())
    listener = dataclasses.replace(listener, gateways=listener.gateways or applications.gateways_for(fleet))
    local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listener.host, listener.host)
    url = f"{listener.scheme}://{f'[{local}]' if ':' in local else local}:{listener.port}"
    client = FleetClient(url, is_own=True)
    replica_config.store(applications.replica_models(fleet.models, on_disk))
    pins.follow(fleet.models)
    with progress(f"Loading {', '.join(model.name for model in fleet.models)}") as tick:
        try:
            cluster.run(applications.fleet_applications(fleet.models, on_disk, listener), tick)
        except UserError as error:
            raise UserError(*(scrubbed(problem, fleet.models) for problem in error.problems)) from None
        with polling(0.1) as pause:
            while not client.is_healthy():
                tick()
                pause()
    return client


def _announce(fleet: Fleet, url: str, cluster: EmbeddedCluster, has_keys: bool) -> None:
    question = {"role": "user", "content": "Write a Python function that checks for primes."}
    body = {"model": fleet.models[0].name, "stream": True, "messages": [question]}
    key = f' -H "authorization: Bearer ${API_KEY_VARIABLE}"' if has_keys else ""
    out.print(f"Logs are in {cluster.logs}. Ctrl-C stops everything.")
    out.print(f"Watch K in the console at {url}/, or with: specfleet status --watch --url {url}")
    out.print(f"\nReady at {url}/v1. Try:\n", style="bold green")
    out.print(f"  curl -N {url}/v1/chat/completions -H 'content-type: application/json'{key} \\")
    out.print(f"    -d {shlex.quote(json.dumps(body))}\n")


@contextlib.contextmanager
def _draining_on_sigterm() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if interrupt.args == (signal.SIGTERM,):
            from serve.applications import DRAIN_S

            err.print("Finishing the requests in hand. Another signal stops at once.")
            interrupt_on_stop_signals()
            with contextlib.suppress(Exception):  # Whatever has broken, the fleet must still stop.
                gateways = unchecked_handle(GATEWAY_APPLICATION, GATEWAY_DEPLOYMENT)
                gateways.broadcast("drain").results(timeout_s=DRAIN_S)
        raise


def _watch(client: FleetClient, cluster: EmbeddedCluster, follow_keys: Callable[[], set[str]]) -> None:
    """Show new warnings, and end with an error if the cluster has gone for good."""
    shown: set[str] = set()
    silent = 0
    while silent < SILENT_WATCHES:
        time.sleep(WATCH_PERIOD_S)
        silent += 1
        warnings = follow_keys()
        with contextlib.suppress(UserError):
            models = client.report().models
            warnings |= {
                warning for model in models for replica in model.replicas for warning in replica.warnings
            }
            warnings |= {
                f"no replica of {model.name} answers; Ray is starting one"
                for model in models
                if not model.replicas and not (model.scaling and not model.scaling.wanted)
            }
            silent = 0
        for warning in sorted(warnings - shown):
            err.print(f"warning: {warning}", style="yellow")
        shown = warnings
    raise UserError(f"the gateway has stopped answering (logs: {cluster.logs})")
