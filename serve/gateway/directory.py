"""Finds the model that a request names. To a key with `models`, the others do not exist."""

from collections.abc import Mapping
from typing import NamedTuple

from configs.schema.keys import Key
from serve.gateway.model_handle import ModelHandle
from serve.protocol.errors import Refusal


class Served(NamedTuple):
    handle: ModelHandle
    name: str
    """The model's own name, whichever alias was used, or the adapter's. Usage is counted under it."""

    @property
    def is_adapter(self) -> bool:
        return self.name != self.handle.model.name

    @property
    def names(self) -> list[str]:
        return [self.name] if self.is_adapter else self.handle.model.names


class ModelDirectory:
    def __init__(self, handles: Mapping[str, ModelHandle]) -> None:
        """`handles` is by name. The deployment changes it in place when the fleet changes."""
        self.handles = handles

    def visible(self, key: Key | None) -> list[Served]:
        """A model does not bring its adapters with it, since each may be one team's own."""
        every = (
            Served(handle, name)
            for handle in self.handles.values()
            for name in dict.fromkeys((handle.model.name, *handle.model.adapters))
        )
        allowed = key and key.models
        return [each for each in every if not allowed or any(name in allowed for name in each.names)]

    def find(self, key: Key | None, name: str | None) -> Served:
        visible = self.visible(key)
        models = [each for each in visible if not each.is_adapter]
        named = [each for each in models if not name or name in each.names]
        named = named or [each for each in visible if each.name == name]
        if len(named) == 1:
            return named[0]
        served = ", ".join(each.name for each in visible) or "nothing to this key"
        if not name:
            raise Refusal(400, f"say which `model` to use: {served}", "model")
        if named:
            owners = " and ".join(each.handle.model.name for each in named)
            raise Refusal(400, f"{owners} each have an adapter named `{name}`; rename one", "model")
        raise Refusal(404, f"The model `{name:.200}` does not exist. This fleet serves: {served}", "model")
