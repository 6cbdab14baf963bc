"""Moving prompts out of a head's folder, where the first layout of a run kept them."""

import contextlib

from filelock import FileLock, Timeout

from cluster.common.console import err
from cluster.common.private import private_folder
from cluster.train.run import PRIVATE_PARTS, WORK, Folder
from configs.errors import UserError


def migrate(folder: Folder) -> None:
    """Safe to interrupt: each part moves in one rename, and `Folder` finds it in either place."""
    parts = [name for name in PRIVATE_PARTS if (folder.root / name).exists()]
    if not parts:
        return
    for name in parts:
        if (folder.private / name).exists():
            raise UserError(f"{name} is in both {folder.root} and {folder.private}; remove the stale one")
    try:
        with FileLock(folder.work / "command.lock", timeout=0) if WORK in parts else contextlib.nullcontext():
            private_folder(folder.private)
            for name in parts:
                (folder.root / name).rename(folder.private / name)
    except Timeout:
        raise UserError(f"another `specfleet train` is at work in {folder.root}") from None
    except OSError as error:
        raise UserError(
            f"{folder.root} holds prompts, which cannot be moved to {folder.private} ({error.strerror}); "
            "move the head's files to a folder in one that you can write to, on the same disk"
        ) from None
    err.print(f"Moved the prompts out of {folder.root}, to {folder.private}.")
