"""What the API server tells the engine's draft sources about a request, in its `extra_args`."""

import copy
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

RESERVED = "specfleet_"
_PREDICTION, _USER = f"{RESERVED}prediction", f"{RESERVED}user"


def with_hints(request: Any, prediction: Sequence[int], user: str) -> Any:
    if not (request.sampling_params and (prediction or user)):
        return request
    params = copy.copy(request.sampling_params)
    params.extra_args = {**(params.extra_args or {}), _PREDICTION: prediction, _USER: user}
    return replace(request, sampling_params=params)


def predicted_tokens(request: Any) -> Sequence[int]:
    tokens: Sequence[int] = (request.sampling_params.extra_args or {}).get(_PREDICTION, ())
    return tokens


def memory_owner(request: Any) -> str:
    """Whose answers may draft for it: those of the same key, `cache_salt`, user and adapter."""
    user = (request.sampling_params.extra_args or {}).get(_USER, "")
    return repr((request.cache_salt, user, request.lora_request and request.lora_request.lora_name))
