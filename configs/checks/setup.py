"""What a check is given, and what it answers."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from configs.models.drafters import method_of, own_method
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
    kind: Literal["problems", "warnings", "unchecked", "unused"] = "problems"
    """`check` refuses an `unused` setting. Serving only warns, since files that have one have always run."""


@dataclass(frozen=True)
class Setup:
    model: Model
    target: ModelConfig | None = None
    """None if it could not be read."""
    drafter: ModelConfig | None = None
    name: str = "target"
    """What messages call `target`. When a pool is checked, `target` holds the drafter."""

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
        if speculation.names_method:
            return speculation.method
        if speculation.drafter:
            return None
        return own_method(self.target) if self.target else speculation.method

    @property
    def in_target(self) -> bool:
        return bool(self.model.speculation and self.model.speculation.in_target)

    @property
    def drafting(self) -> ModelConfig | None:
        """The checkpoint that holds the drafting layers."""
        return self.target if self.in_target else self.drafter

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
        """The configs that could be read, each with its role and its key in the file."""
        for role, key, config in ((self.name, TARGET, self.target), ("drafter", DRAFTER, self.drafter)):
            if config:
                yield role, key, config

    def on_devices(self) -> list[tuple[str, Key, ModelConfig]]:
        """The checkpoints on the model's own devices, which excludes a drafter in a pool."""
        return [each for each in self.checkpoints() if each[1] == TARGET or not self.is_separate]


def with_hf_overrides(config: ModelConfig, model: Model) -> ModelConfig:
    """The target's config as vLLM sees it."""
    overrides = ModelConfig.of(nested(model.engine).section("hf_overrides").values)
    return replace(config, values={**config.values, **overrides.values})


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
