"""`specfleet cluster write`: a `ray up` file, and beside it a folder with what the hosts need."""

import getpass
import hashlib
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from cluster.common import keys
from cluster.common.checked_fleet import fleet_for_other_hosts, folders_of, learning_folders_of
from cluster.common.host import resolve_address
from cluster.common.private import write_private
from cluster.deploy.fit import Need, Room
from cluster.deploy.nodes import Node
from cluster.deploy.survey import ROOT
from cluster.deploy.wanted import engines_of
from cluster.launch import host_list, sent_files, ssh_key
from cluster.launch.host_list import Host, HostList
from cluster.launch.ray_file import FILES, SOURCE_PARTS, Launch, content, public_address_warning
from cluster.launch.sent_files import SentFile
from configs.errors import UserError
from configs.files.text_file import decoded, read_text
from configs.schema.fleet import Fleet
from configs.schema.keys import Key
from serve.ray.placement import DRAFTERS

_OPTION_FILES = (sent_files.KEYS, sent_files.TLS_CERT, sent_files.TLS_KEY)
"""Each is named after its option of `deploy`."""
_STAMP = "# Written by `specfleet cluster write` ({}).\n"


@dataclass(frozen=True)
class Request:
    hosts: str
    fleet: str
    output: Path
    name: str
    user: str | None
    ssh_key: Path | None
    image: str | None
    venv: str | None
    model_cache: str | None
    options: list[str]
    keys: Sequence[Key]
    tls_cert: Path | None
    tls_key: Path | None
    send_hub_token: bool
    allow_public_addresses: bool
    external_head: str | None
    force: bool


def write(request: Request) -> tuple[Launch, list[SentFile]]:
    listed = _read_hosts(request.hosts)
    exposure = None if request.allow_public_addresses else public_address_warning(listed.hosts)
    if exposure:
        advice = "--external-head takes the head's public address, for SSH alone"
        raise UserError(f"{request.hosts}: {exposure}, or pass --allow-public-addresses; {advice}")
    fleet = fleet_for_other_hosts(request.fleet)
    output = request.output.expanduser().absolute()
    folder = output.parent / f"{output.stem}.files"
    try:
        files = _sent_files(request, fleet, listed.hosts[0])
        launch = replace(_launch(request, listed, fleet, [file.name for file in files]), files=str(folder))
        _require_fit(fleet.defaulting_to("gpu" if launch.in_docker else "cpu"), listed.hosts)
        for path in (output, folder / sent_files.FLEET):
            if path.exists() and not request.force and not _is_as_written(path):
                raise UserError(f"{path} has been edited, or is another file; pass --force to replace it")
        if not request.ssh_key:
            ssh_key.make_if_missing(Path(launch.ssh_key))
        sent_files.store(folder, files)
        write_private(output, _stamped(yaml.safe_dump(content(launch), sort_keys=False, width=1000)).encode())
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}") from None
    return launch, files


def _read_hosts(source: str) -> HostList:
    if source == "-":
        data = sys.stdin.buffer.read(host_list.MAX_BYTES + 1)
        return host_list.parse(decoded(data, "the input", host_list.MAX_BYTES), "the input")
    return host_list.parse(read_text(Path(source).expanduser(), host_list.MAX_BYTES), source)


def _launch(request: Request, listed: HostList, fleet: Fleet, sent: list[str]) -> Launch:
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", request.name, re.ASCII):
        raise UserError(f"--name takes up to 40 letters, digits, `_` and `-`; found {request.name!r:.60}")
    user = request.user or listed.user or getpass.getuser()
    if not re.fullmatch(r"\w[\w.@-]*", user, re.ASCII):
        raise UserError(f"{user!r:.60} is not a user's name; pass --user")
    if request.image and (request.venv or not re.fullmatch(r"\w[\w./:@-]*", request.image, re.ASCII)):
        raise UserError(
            f"--image takes a name such as specfleet:rocm, and no --venv; found {request.image!r:.60}"
        )
    for option, path in (("--venv", request.venv), ("--model-cache", request.model_cache)):
        if path and not path.startswith(("/", "~/")):
            raise UserError(
                f"{option} is a folder on the hosts, so it starts with / or ~/; found {path!r:.60}"
            )
    on_cpus = all(host.accelerator == "cpu" for host in listed.hosts) or all(
        engine.model.on_cpu for engine in engines_of(fleet.models)
    )
    naming_files = [
        word for name in sent if name in _OPTION_FILES for word in (f"--{name}", f"{FILES}/{name}")
    ]
    return Launch(
        request.name,
        listed.hosts,
        user,
        _ssh_key(request, listed.hosts[0]),
        f"{FILES}/{sent_files.FLEET}",
        in_docker=bool(request.image) or not (on_cpus or request.venv),
        checkout=None if request.image or request.venv else _checkout(),
        image=request.image,
        venv=request.venv,
        sent=sent,
        options=[*request.options, *naming_files],
        model_cache=request.model_cache,
        folders=folders_of(fleet),
        writable_folders=learning_folders_of(fleet),
        external_head=request.external_head and resolve_address(request.external_head, "--external-head"),
        allow_public_addresses=request.allow_public_addresses,
    )


def _ssh_key(request: Request, head: Host) -> str:
    """Ray copies it to the head, which starts the workers with it, so it must be a file."""
    key = (request.ssh_key or Path(ssh_key.own_path(request.name, head.address))).expanduser()
    if request.ssh_key and (not key.is_file() or key.suffix == ".pub"):
        raise UserError(f"--ssh-key: no private key at {key}; leave it out, and the cluster gets its own")
    return str(key.absolute())


def _checkout() -> str:
    for folder in (ROOT, Path.cwd()):
        if all((folder / part).exists() for part in SOURCE_PARTS):
            return str(folder)
    raise UserError("the hosts install specfleet from a checkout; run this in one, or pass --image or --venv")


def _require_fit(fleet: Fleet, hosts: list[Host]) -> None:
    """Only if the list says what every host has. Otherwise the head finds out."""
    if any(
        host.accelerator != "cpu" and (host.accelerator in (None, "gpu") or host.gpus is None)
        for host in hosts
    ):
        return
    nodes = []
    for host in hosts:
        gpus = 0 if host.accelerator == "cpu" else host.gpus or 0
        nodes.append(Node(host.address, host.address, gpus, gpus, host.accelerator, host.role == DRAFTERS))
    needs: dict[Need, int] = {engine.need(): engine.least for engine in engines_of(fleet.models)}
    Room.of(nodes, dict.fromkeys((node.id for node in nodes), 0)).take_all(needs)


def _sent_files(request: Request, fleet: Fleet, head: Host) -> list[SentFile]:
    text = yaml.safe_dump(fleet.model_dump(mode="json", exclude_unset=True), sort_keys=False)
    files = [SentFile(sent_files.FLEET, "the fleet, with its `env`", _stamped(text).encode())]
    files.append(sent_files.metrics_key(keys.made_for_metrics(head.address)))
    if request.keys:
        files.append(sent_files.keys_file(request.keys))
    for name, path in ((sent_files.TLS_CERT, request.tls_cert), (sent_files.TLS_KEY, request.tls_key)):
        if path:
            files.append(SentFile(name, f"a copy of {path}", path.expanduser().read_bytes()))
    if request.send_hub_token:
        files.append(sent_files.hub_token())
    return files


def _stamped(text: str) -> str:
    return _STAMP.format(hashlib.sha256(text.encode()).hexdigest()[:8]) + text


def _is_as_written(path: Path) -> bool:
    text = path.read_text(errors="replace")
    return text == _stamped(text.partition("\n")[2])
