"""The folders that a model names. These checks alone read the disk."""

import json
from collections.abc import Iterator
from pathlib import Path

from configs.checks.setup import DRAFTER, TARGET, Finding, Setup
from configs.errors import UserError
from configs.models.checkpoint_files import WEIGHTS, files_in, matching
from configs.models.checkpoints import checkpoints_of
from configs.models.model_config import ModelConfig
from configs.schema.fleet import Model

ADAPTERS = ("engine", "lora_modules")


def checkpoints(setup: Setup) -> Iterator[Finding]:
    """Reports missing files. A folder with no weights at all passes here, and is refused when fetched."""
    read = {key for _, key, _ in setup.checkpoints()}
    for key, checkpoint in zip((TARGET, DRAFTER), checkpoints_of(setup.model), strict=False):
        if key in read and checkpoint.is_folder and WEIGHTS not in checkpoint.missing_files():
            try:
                checkpoint.require_whole()
            except UserError as error:
                yield Finding(key, str(error))


def adapters(setup: Setup) -> Iterator[Finding]:
    paths = adapter_paths(setup.model)
    if paths and setup.engine.get("enable_lora") is not True:
        yield Finding(ADAPTERS, "vLLM loads adapters only with `enable_lora: true`; add that")
    for path in paths:
        try:
            folder = Path(path).expanduser().absolute()
            is_hub_name = (
                path.count("/") == 1 and not path.startswith(("/", ".", "~")) and not folder.exists()
            )
            present = files_in(folder) if folder.is_dir() else None
        except (OSError, RuntimeError) as error:
            yield Finding(ADAPTERS, f"{path!r:.200} cannot be read ({error}); give the folder's full path")
            continue
        if is_hub_name:
            yield Finding(ADAPTERS, f"{path} is no folder here, so vLLM will ask the hub for it", "unchecked")
        elif present is None:
            yield Finding(ADAPTERS, f"the folder {folder} does not exist; give the adapter's full path")
        elif "adapter_config.json" not in present or not matching(present, "adapter_model.*"):
            text = f"the folder {folder} holds no adapter; it needs adapter_config.json and adapter_model.*"
            yield Finding(ADAPTERS, text)


def adapter_paths(model: Model) -> list[str]:
    """The paths in `lora_modules`. Malformed entries are left for vLLM's parser to refuse."""
    given = model.engine.get("lora_modules")
    paths = []
    for entry in given if isinstance(given, list) else [given]:
        if isinstance(entry, str) and "=" in entry and "," not in entry:
            paths.append(entry.partition("=")[2])
            continue
        try:
            fields = json.loads(entry) if isinstance(entry, str) else entry
        except (ValueError, RecursionError):
            continue
        if isinstance(fields, dict) and (path := ModelConfig(fields).text("path")):
            paths.append(path)
    return paths
