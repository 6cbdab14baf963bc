"""The folders that a model names. These checks alone read the disk."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from configs.checks.setup import DRAFTER, TARGET, Finding, Setup
from configs.errors import UserError
from configs.models.checkpoint_files import WEIGHTS, files_in, matching
from configs.models.checkpoints import checkpoints_of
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


def adapter_names(model: Model, others: Sequence[Model]) -> Iterator[Finding]:
    taken = {*model.names, *(name for other in others for name in (*other.names, *other.adapters))}
    for name in sorted(taken.intersection(model.adapters)):
        yield Finding(
            ADAPTERS,
            f"`{name}` also names another model or adapter, so clients cannot choose it; rename it",
            "unused",
        )


def adapters(setup: Setup) -> Iterator[Finding]:
    paths = list(filter(None, setup.model.adapters.values()))
    if paths and setup.engine.get("enable_lora") is not True:
        yield Finding(ADAPTERS, "vLLM loads adapters only with `enable_lora: true`; add that")
    if paths and setup.drafter_engine.get("enable_adaptive_verification"):
        fix = "set `enable_adaptive_verification: false` under `speculation.engine`"
        yield Finding(ADAPTERS, f"vLLM cannot trim drafts in a batch with adapters; {fix}")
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
