"""The one way to replace a part of vLLM. It refuses a name that `catalog.py` does not list."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from serve.engine.patches.catalog import PATCHES

_LISTED = frozenset(name for each in PATCHES for name in each.names)


def patch(owner: object, name: str, replacement: object, *, must_exist: bool = True) -> Any:
    """Set an attribute of a class, module or instance, and return the value that it had.

    By default the attribute must exist, so that a rename upstream cannot leave a patch without effect.
    """
    if name not in _LISTED:
        raise LookupError(f"`{name}` is patched, but serve/engine/patches/catalog.py does not list it")
    original = getattr(owner, name) if must_exist else getattr(owner, name, None)
    setattr(owner, name, replacement)
    return original


@contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[Any]:
    """Like `patch`, for the length of a `with` block."""
    original = patch(owner, name, replacement)
    try:
        yield original
    finally:
        setattr(owner, name, original)
