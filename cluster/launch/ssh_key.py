"""The cluster's own SSH key. Ray copies a file's key to the head, so a personal one should not be used."""

import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cluster.launch.ray_file import listed_hosts
from configs.errors import UserError
from configs.files.yaml_file import read_yaml

FOLDER = "~/.ssh/specfleet"
TIMEOUT_S = 60

_LOGIN = ("-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "-o", "StrictHostKeyChecking=accept-new")
_AUTHORIZED = "~/.ssh/authorized_keys"
# The last line of the file may lack its end.
_ADD = 'umask 077; mkdir -p ~/.ssh; grep -qsF {key} {file} || printf "\\n%s specfleet\\n" {key} >> {file}'
_REMOVE = "[ ! -f {file} ] || sed -i --follow-symlinks -e {deletion} {file}"


@dataclass(frozen=True)
class Login:
    user: str
    key: Path
    addresses: list[str]
    external_head: str | None

    @classmethod
    def of(cls, cluster_file: Path) -> "Login":
        file: Any = read_yaml(cluster_file.expanduser()).data
        try:
            user, key = str(file["auth"]["ssh_user"]), Path(file["auth"]["ssh_private_key"]).expanduser()
            addresses = [str(host.address) for host in listed_hosts(file)]
            return cls(user, key, addresses, file["provider"].get("external_head_ip"))
        except (KeyError, TypeError, AttributeError):
            raise UserError(
                f"{cluster_file}: expected a `ray up` file with `head_ip`, `worker_ips`, `ssh_user` and "
                "`ssh_private_key`, such as `specfleet cluster write` makes"
            ) from None


def own_path(cluster_name: str, head: str) -> str:
    return f"{FOLDER}/{cluster_name}-{head}"


def make_if_missing(key: Path) -> None:
    if not key.exists():
        try:
            for folder in (key.parent.parent, key.parent):  # `parents` would not give `~/.ssh` the mode.
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot make the SSH key {key}: {error.strerror}") from None
        _keygen(key, "-q", "-t", "ed25519", "-N", "", "-C", "specfleet")


def authorize(login: Login, identity: Path | None, undo: bool) -> dict[str, str]:
    """With the operator's own login, which stays here. Returns the cause for each host that failed."""
    if not undo:
        make_if_missing(login.key)
    public = " ".join(_keygen(login.key, "-y", "-P", "").split()[:2])
    if undo:
        command = _REMOVE.format(deletion=shlex.quote(f"\\#^{public} specfleet$#d"), file=_AUTHORIZED)
    else:
        command = _ADD.format(key=shlex.quote(public), file=_AUTHORIZED)
    options = [*_LOGIN, *(["-i", str(identity)] if identity else [])]
    if not login.external_head:
        return run_on(login.user, login.addresses, command, options)
    hop = shlex.join(["ssh", *options, "-l", login.user, "-W", "%h:%p", "--", login.external_head])
    failures = run_on(login.user, login.addresses[1:], command, [*options, "-o", f"ProxyCommand={hop}"])
    return run_on(login.user, [login.external_head], command, options) | failures


def run_on(user: str, addresses: Sequence[str], command: str, options: Sequence[str]) -> dict[str, str]:
    """Returns the cause for each host that failed."""

    def failure(address: str) -> str | None:
        words = ["ssh", *options, "-l", user, "--", address, command]
        try:
            done = subprocess.run(
                words, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            return f"no answer in {TIMEOUT_S} s"
        last_line = done.stderr.strip().rpartition("\n")[2]
        return (last_line or f"exit code {done.returncode}") if done.returncode else None

    with ThreadPoolExecutor(32) as threads:
        causes = zip(addresses, threads.map(failure, addresses), strict=True)
        return {address: cause for address, cause in causes if cause}


def _keygen(key: Path, *words: str) -> str:
    try:
        done = subprocess.run(
            ["ssh-keygen", *words, "-f", key], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
    except FileNotFoundError:
        raise UserError("ssh-keygen is not installed; install OpenSSH's client") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise UserError(f"{key} must be a private SSH key without a passphrase ({cause})")
    return done.stdout
