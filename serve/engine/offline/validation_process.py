"""Asks the installed vLLM whether it would start a model. That is slow, so only `check` does it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from configs.checks.files import ADAPTERS
from configs.checks.preflight import findings_of
from configs.checks.separation import POOL
from configs.checks.setup import DRAFTER, SPECULATION, TARGET, Finding, Key, Setup
from configs.errors import UserError
from configs.models.checkpoint_files import TOKENIZER, WEIGHTS
from configs.models.checkpoints import checkpoints_of, renamed
from configs.models.resolution import resolved
from configs.schema.fleet import Model
from configs.schema.pool import pool_model
from serve.engine.options import engine_environment, engine_options, pool_environment, pool_options

TIMEOUT_S = 300

Stage = Literal["options", "target", "drafter", "adapters", "engine"]
"""The stages of validation, in order. Only the last depends on the device."""

_KEYS: dict[Stage, Key] = {
    "options": ("engine",),
    "target": TARGET,
    "drafter": SPECULATION,
    "adapters": ADAPTERS,
    "engine": (),
}


@dataclass(frozen=True)
class ValidationRequest:
    options: dict[str, Any]
    accelerator: str
    has_config: bool = True
    """Without the checkpoint's config, only the options can be validated."""
    has_tokenizer: bool = True


@dataclass(frozen=True)
class ValidationResult:
    has_device: bool
    """Whether vLLM runs on the kind of device that was asked about."""
    stage: Stage
    """The last stage that was begun."""
    error: str | None = None
    lacks: Literal["package", "file"] | None = None
    """What this host lacks, if that caused the error."""


def vllm_findings(setup: Setup, host_accelerator: str) -> Iterator[Finding]:
    """A model that names no accelerator may be for another host, so this one's device refuses nothing."""
    named = setup.model.accelerator
    model = setup.model.model_copy(update={"accelerator": named or host_accelerator})
    for finding in findings_of(replace(setup, model=model)):
        if finding.kind == "problems":
            yield _on_this_host(finding, host_accelerator)
    if not (setup.target and setup.drafter) and model.checkpoints[1:]:
        model = model.model_copy(update={"speculation": None})
    with tempfile.TemporaryDirectory(prefix="specfleet-check-") as scratch:
        try:
            if setup.target:
                yield from _with_checkpoints(model, Path(scratch), named is not None)
            elif model.engine:
                model = model.model_copy(update={"speculation": None})
                request = ValidationRequest(engine_options(model), str(model.accelerator), has_config=False)
                if error := validate_in_subprocess(request, engine_environment(model), Path(scratch)).error:
                    yield Finding(_KEYS["options"], f"vLLM refuses it: {error}")
        except UserError as error:
            yield Finding((), f"vLLM could not judge it: {error}", "unchecked")


def _with_checkpoints(model: Model, scratch: Path, names_device: bool) -> Iterator[Finding]:
    for key, checkpoint in zip((TARGET, DRAFTER), checkpoints_of(model), strict=False):
        if checkpoint.is_folder and WEIGHTS in checkpoint.missing_files():
            text = f"the folder {checkpoint.name} holds no weights, and cannot be served until it does"
            yield Finding(key, text, "unchecked")
    model = resolved(renamed(model, lambda checkpoint: str(checkpoint.without_weights(scratch))))
    has_tokenizer = TOKENIZER not in checkpoints_of(model)[0].missing_files()
    request = ValidationRequest(engine_options(model), str(model.accelerator), has_tokenizer=has_tokenizer)
    yield from _findings(
        validate_in_subprocess(request, engine_environment(model), scratch), request, names_device
    )
    if pool := pool_model(model):
        request = ValidationRequest(pool_options(pool), str(pool.accelerator))
        for finding in _findings(
            validate_in_subprocess(request, pool_environment(pool), scratch), request, names_device
        ):
            yield replace(finding, key=POOL)


def _findings(result: ValidationResult, request: ValidationRequest, names_device: bool) -> Iterator[Finding]:
    key, accelerator = _KEYS[result.stage], request.accelerator
    if result.error is None:
        if not result.has_device:
            text = f"vLLM does not run on {accelerator} here, so its rules for that device were not applied"
            yield Finding(("accelerator",), f"{text}; run `check` on a host that has one", "unchecked")
    elif result.lacks == "file" or (result.lacks == "package" and not result.has_device):
        yield Finding(key, f"vLLM cannot judge it on this host: {result.error}", "unchecked")
    else:
        finding = Finding(key, f"vLLM refuses it: {result.error}")
        if result.lacks:
            advice = "use another model, or a build of vLLM that has what it needs"
            finding = Finding(key, f"the installed vLLM cannot load it: {result.error}; {advice}")
        is_of_device = result.lacks or result.stage == "engine"
        yield _on_this_host(finding, accelerator) if is_of_device and not names_device else finding


def _on_this_host(finding: Finding, accelerator: str) -> Finding:
    text = f"the model names no `accelerator`, and on this host's {accelerator} it would not start"
    return Finding(finding.key, f"{text}: {finding.text}", "unchecked")


def validate_in_subprocess(
    request: ValidationRequest, env: Mapping[str, str], scratch: Path
) -> ValidationResult:
    answer = scratch / "result.json"
    answer.unlink(missing_ok=True)
    own = {
        "HF_HUB_OFFLINE": "1",  # Online, vLLM would move a cached branch away from the files that it has.
        "PYTHONSAFEPATH": "1",  # The current folder may be a checkpoint, with Python files of its own.
    }
    environment = {**os.environ, **env, **own}
    paths = (str(Path(__file__).parents[3]), environment.get("PYTHONPATH"))
    try:
        done = subprocess.run(
            [sys.executable, "-m", "serve.engine.offline.validation", answer],
            input=msgspec.json.encode(request),
            env=environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            capture_output=True,
            timeout=TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"it did not answer in {TIMEOUT_S} s") from None
    except (OSError, ValueError) as error:  # Such as a variable that no process can be given.
        raise UserError(str(error)) from None
    if not answer.exists():
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"it ended with status {done.returncode}: {last_line:.300}")
    return msgspec.json.decode(answer.read_bytes(), type=ValidationResult)
