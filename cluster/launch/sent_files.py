"""The folder that `cluster write` makes and every host gets, with only the secrets that were asked for."""

import contextlib
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from cluster.common.private import private_folder, write_private
from cluster.launch import ssh_key
from cluster.launch.ray_file import FILES, SHARED_RAY_FOLDER
from configs.errors import UserError
from configs.schema.keys import Key, digest

FLEET, KEYS, TLS_CERT, TLS_KEY, HUB_TOKEN = "fleet.yaml", "keys", "tls-cert", "tls-key", "hf-token"
API_KEY = "api-key"
"""One key in plain text. A folder may hold it, but `write` puts only digests in KEYS."""
METRICS_KEY = "metrics-key"
RAY_TOKEN = "~/.ray/auth_token"
_NAMES = (FLEET, KEYS, TLS_CERT, TLS_KEY, HUB_TOKEN, API_KEY, METRICS_KEY)


@dataclass(frozen=True)
class SentFile:
    name: str
    about: str
    data: bytes


def keys_file(keys: Sequence[Key]) -> SentFile:
    by_digest: dict[str, Key] = {}
    for key in keys:
        by_digest.setdefault(key.sha256, key)
    entries = [key.as_entry() for key in by_digest.values()]
    names = ", ".join(key.name for key in by_digest.values())
    text = yaml.safe_dump({"keys": entries}, sort_keys=False)
    return SentFile(KEYS, f"the SHA-256 of the API keys named {names:.200}", text.encode())


def metrics_key(file: Path) -> SentFile:
    about = f"the SHA-256 of Prometheus's key, which is in {file}"
    return SentFile(METRICS_KEY, about, digest(file.read_bytes().strip()).encode())


def hub_token() -> SentFile:
    from huggingface_hub import get_token

    if not (token := get_token()):
        raise UserError("--send-hf-token: there is none; set HF_TOKEN to a token that can only read")
    return SentFile(HUB_TOKEN, "your Hugging Face token", token.encode())


def store(folder: Path, files: Sequence[SentFile]) -> None:
    _require_untracked(folder)
    private_folder(folder)
    for file in files:
        write_private(folder / file.name, file.data)
    keep_only(folder, [file.name for file in files])


def keep_only(folder: Path, names: Collection[str]) -> None:
    """Ray's rsync deletes nothing, so each host does this too. Files that a person has added stay."""
    for name in _NAMES:
        if name not in names:
            (folder / name).unlink(missing_ok=True)


def _require_untracked(folder: Path) -> None:
    """Git goes on committing a file that it tracks, whatever it is told to ignore."""
    with contextlib.suppress(FileNotFoundError):  # No git, or no folder yet.
        if subprocess.run(["git", "ls-files"], cwd=folder, capture_output=True).stdout:
            raise UserError(
                f"git tracks {folder}, which is for secrets; run `git rm -r --cached` on it, "
                "and replace every key and token that was committed"
            )


def remove_secrets() -> None:
    """Remove the sent files and Ray's token from a host, once the cluster has stopped there."""
    keep_only(Path(FILES).expanduser(), ())
    if not _launches_clusters():
        Path(RAY_TOKEN).expanduser().unlink(missing_ok=True)


def _launches_clusters() -> bool:
    """If this host runs `ray up`, Ray's token is the operator's own, and their other clusters need it."""
    return Path(ssh_key.FOLDER).expanduser().exists() or any(Path(SHARED_RAY_FOLDER).glob("cluster-*.state"))
