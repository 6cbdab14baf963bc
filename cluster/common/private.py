"""Folders and files for secrets and users' text, which neither other users nor git may see."""

import os
from pathlib import Path

from configs.errors import UserError

IGNORE_FILE = ".gitignore"


def private_folder(path: Path) -> Path:
    """Create the folder if needed, restrict it to this user, and make git ignore it."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.chmod(0o700)
    write_private(path / IGNORE_FILE, b"*\n")
    return path


def private_temporary_folder(path: Path) -> Path:
    """Create a private folder in a place such as /tmp, where another user may have taken the name first."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.is_symlink() or path.stat().st_uid != os.getuid():
        raise UserError(f"{path} is a link, or another user's; remove it")
    path.chmod(0o700)
    return path


def write_private(path: Path, data: bytes) -> None:
    path.touch(mode=0o600)
    path.chmod(0o600)
    path.write_bytes(data)
