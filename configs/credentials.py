"""Telling which variables and options hold a secret, so that it is never printed."""

import re
from typing import Any

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(
    r"secret|passw|credential|api_?key|(^|_)(token|key|auth|authorization|pass|pat|headers|cookie|dsn)$"
    r"|(^|_)(access|private)_key",
    re.IGNORECASE,
)
_MODELS_TOKEN = re.compile(r"(^|_)(bos|eos|pad|unk|mask|pard|per)_token$", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"://[^/\s]*@|^(hf_\w{30,}|sk-[\w-]{20,}|Bearer .+)$")


def is_secret(name: str, value: object) -> bool:
    if isinstance(value, bool | dict) or value is None:
        return False
    named = _SECRET_NAME.search(name) and not _MODELS_TOKEN.search(name)
    return bool(named or _SECRET_VALUE.search(str(value)))


def hidden(data: Any) -> Any:
    """The data, with HIDDEN for each secret at any depth."""
    if isinstance(data, dict):
        return {
            key: HIDDEN if not _holds_mappings(value) and is_secret(str(key), value) else hidden(value)
            for key, value in data.items()
        }
    return list(map(hidden, data)) if isinstance(data, list) else data


def _holds_mappings(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)
