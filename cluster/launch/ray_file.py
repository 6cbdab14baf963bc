"""The content of a `ray up` file. The example files in this folder are generated from it."""

import ipaddress
import itertools
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Any

from cluster.common.host import resolve_address
from cluster.launch.host_list import Host

HOME = "~/.specfleet"
SOURCE, FILES = f"{HOME}/source", f"{HOME}/files"
BOOTSTRAP = "~/ray_bootstrap_config.yaml"
"""Where `ray up` leaves its file on the head."""
BOOTSTRAP_KEY = "~/ray_bootstrap_key.pem"
SHARED_RAY_FOLDER = "/tmp/ray"
"""Ray's default, which it opens to every user."""
RAY_PORT = 6379
BUILT_IMAGE = "specfleet:rocm"
SOURCE_PARTS = (
    *("autoscale", "cluster", "configs", "serve"),
    *("pyproject.toml", "cpu.lock", "Makefile", "README.md", "LICENSE"),
)

_ROCM_OPTIONS = (
    # A host without GPUs, such as a small head, has neither device.
    "$(test -e /dev/kfd && echo --device=/dev/kfd --device=/dev/dri --group-add=video)",
    "--cap-add=SYS_PTRACE --security-opt seccomp=unconfined --ipc=host --init",
    "--ulimit nofile=65536:65536",
    "-v $HOME/.specfleet/state:/root/.specfleet/state",
    "-v $HOME/.specfleet/cache:/root/.cache",
    "-v $HOME/.specfleet/logs:/logs -e RAY_TMPDIR=/logs",  # So that Ray's logs outlive the container.
)


@dataclass(frozen=True)
class Launch:
    name: str
    hosts: Sequence[Host]
    user: str
    ssh_key: str
    fleet: str
    """A recipe, or a file as the head sees it."""
    in_docker: bool
    checkout: str | None = None
    """What the hosts build or install from, unless they are given an image or an environment."""
    image: str | None = None
    venv: str | None = None
    files: str | None = None
    """A local folder that every host gets as FILES."""
    sent: Sequence[str] = ()
    """The names in it."""
    options: Sequence[str] = ()
    """For `specfleet deploy`."""
    model_cache: str | None = None
    folders: Sequence[str] = ()
    """Checkpoints and adapters that are on the hosts already."""
    writable_folders: Sequence[str] = ()
    """Where models learn."""
    allow_public_addresses: bool = False
    external_head: str | None = None
    """Where SSH reaches a head that is behind NAT."""


def content(launch: Launch) -> dict[str, Any]:
    head, *workers = (host.address for host in launch.hosts)
    mounts = {FILES: launch.files} if launch.files else {}
    if launch.checkout:
        mounts |= {f"{SOURCE}/{part}": str(PurePath(launch.checkout, part)) for part in SOURCE_PARTS}
    outside = {"external_head_ip": launch.external_head} if launch.external_head else {}
    start = "specfleet cluster node -- ray start"
    return {
        "cluster_name": launch.name,
        "provider": {"type": "local", "head_ip": head, "worker_ips": workers, **outside},
        "metadata": {
            "hosts": {host.address: _traits(host) for host in launch.hosts if _traits(host)},
            "allow_public_addresses": launch.allow_public_addresses,
        },
        "auth": {"ssh_user": launch.user, "ssh_private_key": launch.ssh_key},
        "auth_mode": "token",
        "file_mounts": mounts,
        "rsync_exclude": ["__pycache__", "*.files/", "*.private/"],
        **(_docker(launch) if launch.in_docker else _bare(launch)),
        "head_start_ray_commands": [
            f"{start} --head --port={RAY_PORT} --autoscaling-config={BOOTSTRAP}",
            " ".join(["specfleet cluster launch", *map(_quoted, [launch.fleet, *launch.options])]),
        ],
        "worker_start_ray_commands": [f"{start} --address=$RAY_HEAD_IP:{RAY_PORT}"],
    }


def listed_hosts(config: Mapping[str, Any]) -> list[Host]:
    """The hosts in a `ray up` file's content, with the head first."""
    provider, traits = config["provider"], (config.get("metadata") or {}).get("hosts") or {}
    return [
        Host(address, **traits.get(address, {})) for address in (provider["head_ip"], *provider["worker_ips"])
    ]


def mounted_folders(config: Mapping[str, Any]) -> list[str]:
    """The hosts' folders that a `ray up` file's container has at the same path."""
    options = shlex.split(" ".join((config.get("docker") or {}).get("run_options", ())))
    volumes = (value.split(":") for flag, value in itertools.pairwise(options) if flag == "-v")
    return [outside for outside, *inside in volumes if inside[:1] == [outside]]


def container_files(cluster_name: str) -> str:
    """Where Ray's launcher keeps, on the host, all that it sends to a container."""
    return f"/tmp/ray_tmp_mount/{cluster_name}"


def _prepare(launch: Launch) -> str:
    return "specfleet cluster prepare" + (f" --sent={','.join(launch.sent)}" if launch.sent else "")


def _traits(host: Host) -> dict[str, object]:
    return {key: value for key, value in asdict(host).items() if key != "address" and value is not None}


def _docker(launch: Launch) -> dict[str, Any]:
    cache = _quoted(launch.model_cache or "~/.cache/huggingface")
    volumes = [f"-v {cache}:/root/.cache/huggingface"]
    volumes += [f"-v {shlex.quote(f'{folder}:{folder}:ro')}" for folder in launch.folders]
    volumes += [f"-v {shlex.quote(f'{folder}:{folder}')}" for folder in launch.writable_folders]
    steps = [f"mkdir -p {HOME}/state {HOME}/cache {HOME}/logs {cache}"]  # Docker would make them root's.
    steps.append(f"chmod 700 {HOME} {container_files(launch.name)}")
    if not launch.image:
        copied = f"{container_files(launch.name)}/{SOURCE}"
        steps.append(f"docker build -t {BUILT_IMAGE} -f {copied}/cluster/launch/Dockerfile {copied}")
    return {
        "docker": {
            "image": launch.image or BUILT_IMAGE,
            "container_name": "specfleet",
            "pull_before_run": False,
            "disable_shm_size_detection": True,
            "disable_automatic_runtime_detection": True,
            "run_options": [*_ROCM_OPTIONS, *volumes],
        },
        "initialization_commands": steps,
        "setup_commands": [_prepare(launch)],
    }


def _bare(launch: Launch) -> dict[str, Any]:
    venv = _quoted(launch.venv or f"{HOME}/venv")
    install = [] if launch.venv else [f"make -C {SOURCE} install VENV={venv}"]
    cache = f" --model-cache {_quoted(launch.model_cache)}" if launch.model_cache else ""
    return {"setup_commands": [*install, f"{venv}/bin/{_prepare(launch)}{cache}"]}


def _quoted(word: str) -> str:
    """For the host's shell, which still fills in its own home."""
    return f"~/{shlex.quote(word[2:])}" if word.startswith("~/") else shlex.quote(word)


def public_address_warning(hosts: Sequence[Host]) -> str | None:
    """Ray does not encrypt its traffic, so hosts with public addresses need an explicit choice."""
    public = [host.address for host in hosts if _is_public(host.address)]
    if not public:
        return None
    which = f"{public[0]} is a public address" if len(public) == 1 else f"{public[0]} and others are public"
    return (
        f"{which}, so Ray's token, keys and prompts may cross the internet unencrypted; "
        "list the hosts' private addresses, or those of a VPN such as WireGuard"
    )


def _is_public(address: str) -> bool:
    """A file that was edited by hand may give a host's name."""
    return ipaddress.ip_address(resolve_address(address, "the host")).is_global
