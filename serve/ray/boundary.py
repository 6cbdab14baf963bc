"""What may leave an engine's replica through Ray.

Ray pickles results and exceptions. To unpickle one of vLLM's, Serve's controller or a gateway would import
torch, and do nothing else for many seconds.
"""

import contextlib
import functools
import inspect
import io
import pickle
import traceback
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from configs.schema.credentials import scrubbed

Replica = TypeVar("Replica", bound=type)

_LIGHT_PACKAGES = {"builtins", "msgspec", "autoscale", "configs", "serve"}


class ReplicaError(RuntimeError):
    """Another exception's traceback, as text."""


def boundary(replica: Replica) -> Replica:
    """Have a class's constructor and public methods return only plain data, and raise only `ReplicaError`.

    Once an instance has a `_model`, that model's secrets are taken out of the error's text.
    """
    for name, method in list(vars(replica).items()):
        if inspect.isfunction(method) and (name == "__init__" or not name.startswith("_")):
            guard = _guarded_stream if inspect.isasyncgenfunction(method) else _guarded_call
            setattr(replica, name, functools.wraps(method)(guard(method)))
    return replica


def _guarded_call(method: Callable[..., Any]) -> Callable[..., Any]:
    if not inspect.iscoroutinefunction(method):
        raise TypeError(f"{method.__qualname__} must be async")

    async def call(self: object, *arguments: object, **keywords: object) -> object:
        try:
            return _plain(await method(self, *arguments, **keywords))
        except Exception as error:
            failure = _as_text(error, self)
        raise failure  # Out here, it has no `__context__`.

    return call


def _guarded_stream(method: Callable[..., Any]) -> Callable[..., Any]:
    async def stream(self: object, *arguments: object, **keywords: object) -> AsyncIterator[object]:
        try:
            async with contextlib.aclosing(method(self, *arguments, **keywords)) as items:
                async for item in items:
                    yield item if type(item) is bytes else _plain(item)
            return
        except Exception as error:
            failure = _as_text(error, self)
        raise failure

    return stream


def _as_text(error: Exception, replica: object) -> ReplicaError:
    text, model = "".join(traceback.format_exception(error)).strip(), getattr(replica, "_model", None)
    return ReplicaError("\n" + scrubbed(text, [model] if model else []))


def _plain(result: object) -> object:
    _ClassChecker(io.BytesIO()).dump(result)
    return result


class _ClassChecker(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """Pickle calls this for each class and function that the other side would have to import."""
        if isinstance(value, type) or inspect.isroutine(value):
            module = getattr(value, "__module__", None) or "builtins"
            if module.partition(".")[0] not in _LIGHT_PACKAGES or module.startswith("serve.engine"):
                raise TypeError(f"{module}.{value.__qualname__} must not leave a replica; return plain data")
        return NotImplemented
