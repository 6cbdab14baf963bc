"""Keeping secrets out of sight.

Whatever a cluster shows or logs treats all of `env` and of `PRIVATE_OPTIONS` as secret. `is_secret` only
guesses. It is for commands that print the user's own file back to them, and would be useless with no values.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from configs.schema.fleet import Model

HIDDEN = "<hidden>"

PRIVATE_OPTIONS = frozenset(
    {
        *("hf_token", "api_key", "watermark_config"),
        *("otlp_traces_endpoint", "tool_server", "kv_events_config"),  # An address may hold a password.
        # vLLM hands these to loaders, connectors and plugins, which take their credentials there.
        *("model_loader_extra_config", "draft_load_config", "additional_config"),
        *("kv_transfer_config", "ec_transfer_config", "ec_manager_config", "weight_transfer_config"),
    }
)
"""The options of vLLM's, and the keys of its speculative config, that can hold a secret."""

_SHORTEST_SECRET = 4  # Hiding every `1` would leave no message readable.

_SECRET_NAME = re.compile(
    r"secret|passw|credential|api_?key|(^|_)(token|key|auth|authorization|pass|pwd|pw|pat|headers|cookie|dsn)$"
    r"|(^|_)(access|private)_key",
    re.IGNORECASE,
)
_MODELS_TOKEN = re.compile(r"(^|_)(bos|eos|pad|unk|mask|pard|per)_token$", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"://[^/\s]*@|^(hf_\w{30,}|sk-[\w-]{20,}|Bearer .+)$")


def is_private_option(key: str) -> bool:
    """`key` may be dotted, as in `kv_transfer_config.kv_ip`."""
    return key.partition(".")[0] in PRIVATE_OPTIONS


def scrubbed(text: str, models: Iterable[Model]) -> str:
    """The text, with HIDDEN for each value of these models' `env` and private options."""
    values = {value for model in models for value in _private_values(model) if len(value) >= _SHORTEST_SECRET}
    spellings = {spelt for value in values for spelt in (value, repr(value)[1:-1])}
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), HIDDEN, text) if values else text


def _private_values(model: Model) -> Iterator[str]:
    speculation = model.speculation
    for section in filter(None, (model, speculation, speculation and speculation.pool)):
        yield from getattr(section, "env", {}).values()
        yield from _strings([value for key, value in section.engine.items() if is_private_option(key)])


def _strings(data: object) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _strings(item)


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
