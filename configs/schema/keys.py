"""The keys file. `docs/security.md` describes it."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from configs.errors import UserError
from configs.files.section import suggestion, underscored
from configs.files.yaml_file import YamlFile, read_yaml

Right = Literal["generate", "metrics", "steer"]
RIGHTS: tuple[Right, ...] = get_args(Right)
MAX_KEYS = 1000
Priority = Literal["interactive", "batch"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)
MAX_LIMIT = 10**15
METRICS_KEY_NAME = "specfleet-prometheus"


class Limits(NamedTuple):
    """0 means no limit."""

    max_concurrent: int = 0
    requests_per_minute: int = 0
    tokens_per_minute: int = 0


_FIELDS = ("name", "key", "sha256", "may", "models", "priority", "learn", *Limits._fields)


@dataclass(frozen=True)
class Key:
    name: str
    sha256: str
    rights: tuple[Right, ...] = RIGHTS
    models: tuple[str, ...] | None = None
    """The names of the models that it may use. None means all."""
    limits: Limits = Limits()  # noqa: RUF009  It is immutable.
    priority: Priority = "interactive"
    learn: bool = False
    """Whether its text may be kept, for a model that has `learn`."""

    def as_entry(self) -> dict[str, object]:
        """As a keys file would have it, without its secret."""
        entry: dict[str, object] = {"name": self.name, "sha256": self.sha256, "may": list(self.rights)}
        optional = {"models": list(self.models or ()), **self.limits._asdict(), "learn": self.learn}
        optional["priority"] = self.priority if self.priority != Key.priority else None
        return entry | {field: value for field, value in optional.items() if value}


def digest(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


def metrics_key(sha256: str) -> Key:
    """The key that a cluster is given for Prometheus."""
    return Key(METRICS_KEY_NAME, sha256, ("metrics",))


def load_keys(path: Path) -> list[Key]:
    """Checked by hand, and not by a schema, so that no message can quote a secret."""
    try:
        file = read_yaml(path.expanduser())
    except UserError as error:
        line = re.match(rf"{re.escape(str(path.expanduser()))}:\d+", str(error))
        raise (UserError(f"{line[0]}: this is not valid YAML") if line else error) from None
    entries = file.data.get("keys") if isinstance(file.data, dict) else None
    if not (isinstance(entries, list) and 0 < len(entries) <= MAX_KEYS):
        raise UserError(f"{path}: expected `keys:`, with a list of 1 to {MAX_KEYS} entries")
    keys = [_key(file, index, entry) for index, entry in enumerate(entries)]
    for index, key in enumerate(keys):
        if twin := next((other for other in keys[:index] if other.sha256 == key.sha256), None):
            raise UserError(f"{file.where(['keys', index])}: {key.name} has the same key as {twin.name}")
    return keys


def _key(file: YamlFile, index: int, entry: object) -> Key:
    def mistake(problem: str) -> UserError:
        return UserError(f"{file.where(['keys', index])}: {problem}")

    if isinstance(entry, dict):
        try:
            entry = underscored(entry)
        except ValueError:
            raise mistake("a field is given twice, in two spellings; keep one") from None
    if not isinstance(entry, dict) or not set(entry) <= set(_FIELDS):
        raise mistake(f"an entry has only {', '.join(_FIELDS)}")
    name, secret, hashed = (
        "" if entry.get(each) is None else str(entry[each]).strip() for each in _FIELDS[:3]
    )
    if not re.fullmatch(r"[\w.@-]{1,64}", name):
        raise mistake("give it a `name` of 1 to 64 letters, digits and `_.@-`")
    if bool(secret) == bool(hashed):
        raise mistake(f"give {name} either a `key` or its `sha256`")
    if secret and not (isinstance(entry["key"], str) and re.fullmatch(r"[!-~]+", secret)):
        raise mistake(f"the key of {name} must be ASCII text without spaces; put a number in quotation marks")
    if hashed and not re.fullmatch(r"[0-9a-fA-F]{64}", hashed):
        raise mistake(f"the sha256 of {name} must be 64 hexadecimal digits")
    may = [word.lower() for word in _words(entry.get("may") or "generate")]
    for word in may:
        if word not in RIGHTS:
            raise mistake(f"{name} has an unknown right; {suggestion(word, RIGHTS)}")
    models = tuple(filter(None, _words(entry["models"] or ""))) if "models" in entry else None
    if models == ():
        raise mistake(f"{name} has no `models`; name some, or remove that line to allow all")
    rights = tuple(each for each in RIGHTS if each in may)
    given = str(entry.get("priority") or Key.priority).strip().lower()
    if not (priority := next((each for each in PRIORITIES if each == given), None)):
        raise mistake(f"the `priority` of {name} must be {' or '.join(PRIORITIES)}")
    limits = {field: _count(entry[field]) for field in Limits._fields if entry.get(field) is not None}
    for field, limit in limits.items():
        if not 0 < limit <= MAX_LIMIT:
            raise mistake(f"`{field}` of {name} must be a whole number from 1; remove that line for no limit")
    learn = str(entry.get("learn") or False).strip().lower()
    if learn not in ("true", "false"):
        raise mistake(f"`learn` of {name} must be true or false")
    sha256 = hashed.lower() or digest(secret.encode())
    return Key(name, sha256, rights, models, Limits(**limits), priority, learn == "true")


def _count(given: object) -> int:
    """0 if it is not a whole number. Thousands may be set apart, as in `100,000` or `100_000`."""
    text = str(given).strip()
    return int(re.sub("[,_]", "", text)) if re.fullmatch(r"[0-9]{1,18}([,_][0-9]{3}){0,5}", text) else 0


def _words(given: object) -> list[str]:
    return [str(word).strip() for word in (given if isinstance(given, list) else str(given).split(","))]
