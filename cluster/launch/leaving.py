"""Removing a cluster's secrets from a host, once it has stopped there."""

from pathlib import Path

from cluster.launch import sent_files, ssh_key
from cluster.launch.ray_file import FILES, SHARED_RAY_FOLDER

RAY_TOKEN = "~/.ray/auth_token"


def remove_secrets() -> None:
    """Those that every host gets."""
    sent_files.keep_only(Path(FILES).expanduser(), ())
    if not _launches_clusters():
        Path(RAY_TOKEN).expanduser().unlink(missing_ok=True)


def _launches_clusters() -> bool:
    """Then Ray's token here is the operator's own copy, which their other clusters share."""
    return Path(ssh_key.FOLDER).expanduser().exists() or any(Path(SHARED_RAY_FOLDER).glob("cluster-*.state"))
