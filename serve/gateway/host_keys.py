"""The keys in a gateway's environment and in its host's keys file. They apply while none are published."""

import logging
from pathlib import Path

from configs.errors import UserError
from configs.schema.keys import Key, load_keys
from serve.protocol.endpoint import keys_from_env, metrics_keys_from_env

logger = logging.getLogger("ray.serve")


class HostKeys:
    def __init__(self, file: str | None) -> None:
        self._path = Path(file) if file else None
        self._version: tuple[int, int] | None = None
        self._in_file: list[Key] = []

    def current(self) -> list[Key]:
        if self._path:
            self._follow(self._path)
        keys = [*keys_from_env(), *self._in_file]
        return [*keys, *metrics_keys_from_env()] if keys else []  # That key alone must not close the fleet.

    def _follow(self, path: Path) -> None:
        try:
            status = path.stat()
            if self._version != (version := (status.st_ino, status.st_mtime_ns)):
                self._version = version
                self._in_file = load_keys(path)
        except FileNotFoundError:
            self._version, self._in_file = None, []
        except (OSError, UserError) as error:
            logger.warning("%s; the earlier keys stay in force", error)
