"""What a check is given, and what it answers."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from configs.models.drafters import method_of
from configs.models.memory import parse_size
from configs.models.model_config import ModelConfig
from configs.schema.fleet import Model
from configs.schema.methods import METHODS, Method

Key = tuple[str | int, ...]
TARGET, SPECULATION = ("model",), ("speculation",)
DRAFTER, METHOD = (*SPECULATION, "drafter"), (*SPECULATION, "method")
DRAFTER_ENGINE = (*SPECULATION, "engine")


@dataclass(frozen=True)
class Finding:
    key: Key
    text: str
    kind: Literal["problems", "warnings", "unchecked"] = "problems"


@dataclass(frozen=True)
class Setup:
    model: Model
    target: ModelConfig | None = None
    """None if it could not be read."""
    drafter: ModelConfig | None = None
    set_aside: frozenset[Key] = frozenset()
    """Keys that the file has wrong, and `model` therefore lacks. Nothing is concluded from their absence."""
    name: str = "target"
    """What to call `target`. In a pool's setup, the drafter stands there."""

    @property
    def is_separate(self) -> bool:
        return bool(self.model.speculation and self.model.speculation.is_separate)

    @cached_property
    def method_name(self) -> str | None:
        """The method that its checkpoints are for, whatever the file claims. None if that is not known."""
        speculation = self.model.speculation
        if speculation is None:
            return None
        if self.drafter:
            return method_of(self.drafter, speculation.method if speculation.names_method else None)
        in_doubt = speculation.drafter or self.set_aside & {DRAFTER, METHOD}
        return speculation.method if speculation.names_method or not in_doubt else None

    @property
    def method(self) -> Method | None:
        return METHODS.get(self.method_name or "")

    @cached_property
    def engine(self) -> ModelConfig:
        return nested(self.model.engine)

    @cached_property
    def drafter_engine(self) -> ModelConfig:
        return nested(self.model.speculation.engine if self.model.speculation else {})

    @property
    def context(self) -> int:
        """The longest request that it must hold, or 0 if vLLM is to choose or it is not known."""
        if (given := self.engine.get("max_model_len")) is not None:
            return parse_size(given) or 0
        return self.target.count("max_position_embeddings") if self.target else 0

    def checkpoints(self) -> Iterator[tuple[str, Key, ModelConfig]]:
        """Those that were read, each with its role and its key."""
        for role, key, config in ((self.name, TARGET, self.target), ("drafter", DRAFTER, self.drafter)):
            if config:
                yield role, key, config

    def on_devices(self) -> list[tuple[str, Key, ModelConfig]]:
        """Those of them that the model's own devices hold."""
        return [each for each in self.checkpoints() if each[1] == TARGET or not self.is_separate]


def nested(options: Mapping[str, object]) -> ModelConfig:
    """vLLM's options as vLLM reads them: `a.b: 1` and `a: '{"b": 1}'` are both `a: {b: 1}`."""
    values: dict[str, object] = {}
    for key, value in options.items():
        if isinstance(value, str):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value.lower() if value.lower() in ("true", "false") else value)
        name, _, inner = key.partition(".")
        earlier = values.get(name)
        values[name] = {**(earlier if isinstance(earlier, dict) else {}), inner: value} if inner else value
    return ModelConfig(values)
