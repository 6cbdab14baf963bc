"""References to variables of Ray's environment, which stand for a model's secrets in a printed config."""

import functools
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from configs.errors import UserError
from configs.load.catalogue import RECIPES
from configs.schema.credentials import is_private_option
from configs.schema.fleet import Model

_REFERENCE = re.compile(r"\$\{(json:)?(SPECFLEET_\w+)\}")


def written(models: Sequence[Model]) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """The models with references for secrets, and for each variable the key whose value it must hold."""
    dumps, keys = [model.model_dump(mode="json", exclude_unset=True) for model in models], dict[str, str]()
    for dump in dumps:
        for path, section, key in _private_keys(dump):
            variable = re.sub(r"[^A-Za-z0-9]", "_", "_".join(("specfleet", dump["name"], *path)).upper())
            variable += "_" + re.sub(r"[^A-Za-z0-9]", "_", key if path[-1] == "env" else key.upper())
            is_text = isinstance(section[key], str)
            place = f"`{'.'.join((*path, key))}` of {dump['name']}{'' if is_text else ', as JSON'}"
            if keys.setdefault(variable, place) != place:
                raise UserError(
                    f"{keys[variable]} and {place} would both be read from {variable}; rename one"
                )
            section[key] = f"${{{variable}}}" if is_text else f"${{json:{variable}}}"
    return dumps, keys


def filled(data: Any) -> Any:
    """With the value of each variable that it refers to, from this process's environment."""
    if isinstance(data, dict):
        return {key: filled(value) for key, value in data.items()}
    if not (isinstance(data, str) and (match := _REFERENCE.fullmatch(data))):
        return data
    is_json, variable = match.groups()
    if variable not in os.environ:
        raise UserError(f"the config refers to {variable}, which is not set; start Ray with it on every host")
    try:
        return json.loads(os.environ[variable]) if is_json else os.environ[variable]
    except ValueError:
        raise UserError(f"{variable} is not JSON; write it as JSON, and start Ray again") from None


def _private_keys(model: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], dict[str, Any], str]]:
    speculation = model.get("speculation") or {}
    parts = {(): model, ("speculation",): speculation, ("speculation", "pool"): speculation.get("pool") or {}}
    for path, part in parts.items():
        for name, value in part.get("env", {}).items():
            if (name, value) not in _in_recipes():
                yield (*path, "env"), part["env"], name
        for option, value in part.get("engine", {}).items():
            if is_private_option(option) and not isinstance(value, bool | None):
                yield (*path, "engine"), part["engine"], option


@functools.cache
def _in_recipes() -> set[tuple[str, str]]:
    """These variables are published with their values, so a recipe's config needs nothing set."""
    models = [
        model for path in RECIPES.glob("*.yaml") for model in yaml.safe_load(path.read_bytes())["models"]
    ]
    return {(name, str(value)) for model in models for name, value in model.get("env", {}).items()}
