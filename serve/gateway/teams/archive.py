"""A shared folder with a copy of each host's usage, for hosts that take their disks with them, as pods do.

The ledger itself cannot be kept there, since SQLite's locks do not hold across hosts.
"""

from pathlib import Path
from tempfile import NamedTemporaryFile

import msgspec

from serve.gateway.teams.ledger import Changes


class Archive:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written = 0
        self._read: dict[Path, int] = {}

    def exchange(self, own: Changes) -> list[Changes]:
        """Writes this host's rows, and returns those of every file that has changed."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if own.last != self._written:
            with NamedTemporaryFile(dir=self._folder, delete=False) as file:
                file.write(msgspec.json.encode(own))
            Path(file.name).replace(self._folder / f"{own.host}.v1.json")
            self._written = own.last
        modified = {path: path.stat().st_mtime_ns for path in self._folder.glob("*.v1.json")}
        changed = [path for path in modified if modified[path] != self._read.get(path)]
        found = [msgspec.json.decode(path.read_bytes(), type=Changes) for path in changed]
        self._read = modified
        return found
