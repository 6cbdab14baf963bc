"""`specfleet cluster write`: a `ray up` file, and beside it a folder with what the hosts need."""

import getpass
import hashlib
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from cluster.deploy.fit import Need, Room
from cluster.deploy.nodes import Node
from cluster.deploy.survey import ROOT
from cluster.deploy.wanted import engines_of
from cluster.launch import host_list
from cluster.launch.host_list import Host, HostList
from cluster.launch.ray_file import FILES, SOURCE_PARTS, Launch, content
from configs.errors import UserError
from configs.fleet import Fleet
from configs.loading import load_fleet
from configs.preflight import check_file
from configs.text_file import decoded, read_text
from serve.gateway import API_KEY_VARIABLE
from serve.placement import DRAFTERS

FLEET_FILE, API_KEY_FILE, HUB_TOKEN_FILE = "fleet.yaml", "api-key", "hf-token"

_SSH_KEYS = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")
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
    option_files: Mapping[str, Path]
    """Options of `deploy` that name a file, which is sent along."""
    force: bool


def write(request: Request) -> Launch:
    listed = _read_hosts(request.hosts)
    fleet = _checked_fleet(request.fleet)
    output = request.output.expanduser().absolute()
    folder = output.parent / f"{output.stem}.files"
    launch = replace(_launch(request, listed, fleet), files=str(folder))
    _require_fit(fleet.defaulting_to("gpu" if launch.in_docker else "cpu"), listed.hosts)
    texts = {
        output: yaml.safe_dump(content(launch), sort_keys=False, width=1000),
        folder / FLEET_FILE: yaml.safe_dump(
            fleet.model_dump(mode="json", exclude_unset=True), sort_keys=False
        ),
    }
    try:
        for path in texts:
            if path.exists() and not request.force and not _is_as_written(path):
                raise UserError(f"{path} has been edited, or is another file; pass --force to replace it")
        secrets = _secrets(request)
        folder.mkdir(mode=0o700, exist_ok=True)
        for path, text in texts.items():
            _write_private(path, _stamped(text).encode())
        for name, data in secrets.items():
            _write_private(folder / name, data)
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}") from None
    return launch


def _read_hosts(source: str) -> HostList:
    if source == "-":
        data = sys.stdin.buffer.read(host_list.MAX_BYTES + 1)
        return host_list.parse(decoded(data, "the input", host_list.MAX_BYTES), "the input")
    return host_list.parse(read_text(Path(source).expanduser(), host_list.MAX_BYTES), source)


def _checked_fleet(source: str) -> Fleet:
    fleet = load_fleet(source).fleet
    # A folder that only the hosts have is checked there.
    if all(Path(folder).exists() for folder in _folders(fleet)) and (problems := check_file(source).problems):
        raise UserError(*problems)
    return fleet


def _folders(fleet: Fleet) -> list[str]:
    return sorted({name for model in fleet.models for name in model.checkpoints if Path(name).is_absolute()})


def _launch(request: Request, listed: HostList, fleet: Fleet) -> Launch:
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
    sent = [word for option in request.option_files for word in (option, f"{FILES}/{option.lstrip('-')}")]
    return Launch(
        request.name,
        listed.hosts,
        user,
        _ssh_key(request.ssh_key),
        f"{FILES}/{FLEET_FILE}",
        in_docker=bool(request.image) or not (on_cpus or request.venv),
        checkout=None if request.image or request.venv else _checkout(),
        image=request.image,
        venv=request.venv,
        options=[*request.options, *sent],
        model_cache=request.model_cache,
        folders=_folders(fleet),
    )


def _ssh_key(given: Path | None) -> str:
    """Ray copies it to the head, which starts the workers with it, so an agent's keys do not do."""
    for path in [given] if given else map(Path, _SSH_KEYS):
        if (key := path.expanduser()).is_file() and key.suffix != ".pub":
            return str(key.absolute())
    raise UserError(f"no private SSH key at {given or ', '.join(_SSH_KEYS)}; name one with --ssh-key")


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


def _secrets(request: Request) -> dict[str, bytes]:
    from huggingface_hub import get_token

    texts = {HUB_TOKEN_FILE: get_token(), API_KEY_FILE: os.environ.get(API_KEY_VARIABLE, "").strip()}
    files = {
        option.lstrip("-"): path.expanduser().read_bytes() for option, path in request.option_files.items()
    }
    return {name: text.encode() for name, text in texts.items() if text} | files


def _stamped(text: str) -> str:
    return _STAMP.format(hashlib.sha256(text.encode()).hexdigest()[:8]) + text


def _is_as_written(path: Path) -> bool:
    text = path.read_text(errors="replace")
    return text == _stamped(text.partition("\n")[2])


def _write_private(path: Path, data: bytes) -> None:
    path.touch(mode=0o600)
    path.write_bytes(data)
