"""Writing generated files into a folder, without losing what a person wrote there."""

import hashlib
import itertools
import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec

from cluster.monitoring.changes import Action, MonitoringChange
from configs.errors import UserError

DIGESTS_FILE = ".specfleet-digests.json"


def write_files(root: Path, texts: Mapping[str, str], force: bool) -> list[MonitoringChange]:
    contents = {name: text.encode() for name, text in texts.items()}
    try:
        digests = _digests(root)
        actions = {name: _action(root / name, new, digests.get(name)) for name, new in contents.items()}
        if not force and (theirs := [root / name for name in actions if actions[name] == "replaced"]):
            raise UserError(
                *(f"{path} was edited, or is not specfleet's" for path in theirs),
                "nothing was written; choose another --out, or pass --force, which keeps a copy",
            )
        changes = [_write(root / name, contents[name], action) for name, action in actions.items()]
        digests = {name: _digest(content) for name, content in contents.items()}
        (root / DIGESTS_FILE).write_bytes(msgspec.json.encode(digests))
    except OSError as error:
        raise UserError(f"{error.filename or root}: {error.strerror}") from None
    return changes


def _digests(root: Path) -> dict[str, str]:
    try:
        return msgspec.json.decode((root / DIGESTS_FILE).read_bytes(), type=dict[str, str])
    except (FileNotFoundError, msgspec.DecodeError):
        return {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _action(path: Path, new: bytes, last_written: str | None) -> Action:
    try:
        old = path.read_bytes()
    except FileNotFoundError:
        return "created"
    if old == new:
        return "unchanged"
    return "updated" if _digest(old) == last_written else "replaced"


def _write(path: Path, content: bytes, action: Action) -> MonitoringChange:
    backup = None
    if action == "replaced":
        names = (Path(f"{path}.{n}.bak") for n in itertools.count(1))
        backup = str(shutil.copy2(path, next(name for name in names if not name.exists())))
    if action != "unchanged":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return MonitoringChange(action, str(path), backup)
