"""Validates an engine's options with vLLM's own parser and config classes. No weights are loaded.

`validation_process` runs this module in a process of its own, since vLLM reads its environment only once.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from pydantic import ValidationError
from vllm import ModelRegistry
from vllm.config import LoRAConfig, ParallelConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.peft_helper import PEFTHelper
from vllm.platforms import current_platform
from vllm.reasoning import ReasoningParserManager
from vllm.renderers import renderer_from_config
from vllm.tool_parsers import ToolParserManager
from vllm.usage.usage_lib import UsageContext

from configs.files.section import suggestion
from configs.schema.fleet import RAY_ACCELERATOR_TYPES
from serve.engine.arguments import import_parser_plugins, parse_options
from serve.engine.offline.validation_process import Stage, ValidationRequest, ValidationResult
from serve.engine.pool import stub_target

# `ModelConfig` tests these against the device, which may not be this host's.
_DEVICE_OPTIONS = ("enable_sleep_mode", "enable_cumem_allocator", "mm_processor_device")
_LONGEST_MESSAGE = 400


def validate(request: ValidationRequest) -> ValidationResult:
    has_device = _is_built_for(request.accelerator)
    stage: Stage = "options"
    try:
        for stage in _stages(request, has_device):  # noqa: B007
            pass
    except (Exception, SystemExit) as error:  # vLLM refuses with errors of every type.
        causes = _causes(_behind_inspection(error))
        if missing := [cause for cause in causes if isinstance(cause, ImportError)]:
            return ValidationResult(has_device, stage, _message(missing[-1]), lacks="package")
        is_absent = any(isinstance(cause, OSError) for cause in causes) and stage != "options"
        return ValidationResult(has_device, stage, _message(causes[0]), lacks="file" if is_absent else None)
    return ValidationResult(has_device, stage)


def _stages(request: ValidationRequest, has_device: bool) -> Iterator[Stage]:
    """Builds what an engine is built from, and names each stage before it begins."""
    args = parse_options(request.options)
    import_parser_plugins(args)
    _require_known("tool_call_parser", args.tool_call_parser, ToolParserManager.list_registered())
    _require_known("reasoning_parser", args.reasoning_parser, ReasoningParserManager.list_registered())
    if not request.has_config:
        return

    yield "target"
    stub_target.register()
    portable = {key: value for key, value in request.options.items() if key not in _DEVICE_OPTIONS}
    engine = AsyncEngineArgs.from_cli_args(parse_options(portable))
    target = engine.create_model_config()

    yield "drafter"
    split = ParallelConfig(tensor_parallel_size=args.tensor_parallel_size, distributed_executor_backend="mp")
    engine.create_speculative_config(target, split)

    yield "adapters"
    for adapter in args.lora_modules or ():
        if (folder := Path(adapter.path).expanduser()).is_dir():
            limits = LoRAConfig(max_lora_rank=args.max_lora_rank)
            PEFTHelper.from_local_dir(str(folder), target.max_model_len).validate_legal(limits)

    if has_device:
        yield "engine"
        args.skip_tokenizer_init |= not request.has_tokenizer
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)
        if not args.skip_tokenizer_init:
            renderer_from_config(config)


def _is_built_for(accelerator: str) -> bool:
    if accelerator in RAY_ACCELERATOR_TYPES:
        return bool(current_platform.is_rocm())
    return bool(current_platform.is_cpu() if accelerator == "cpu" else current_platform.is_cuda_alike())


def _require_known(option: str, name: str | None, known: list[str]) -> None:
    if name and name not in known:
        raise ValueError(f"it has no {option} {name!r:.60}; {suggestion(name, known)}")


def _behind_inspection(error: BaseException) -> BaseException:
    """vLLM imports a model's class in another process, and only logs why that failed."""
    if "failed to be inspected" in (text := _message(error)):
        try:
            for name in filter(lambda name: f"'{name}'" in text, ModelRegistry.get_supported_archs()):
                ModelRegistry.models[name].load_model_cls()
        except Exception as cause:
            cause.__context__ = None
            return ImportError(_message(_causes(cause)[-1]))
        return ImportError(text)
    return error


def _causes(error: BaseException) -> list[BaseException]:
    """The error, and then each that it was raised from."""
    cause = error.__cause__
    if isinstance(error, ValidationError):
        cause = error.errors()[0].get("ctx", {}).get("error")
    return [error, *(_causes(cause) if isinstance(cause, BaseException) else ())]


def _message(error: BaseException) -> str:
    text = str(error) or type(error).__name__
    if isinstance(error, ValidationError):  # Its own text repeats every option, secrets included.
        text = "; ".join(": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
    if "trust_remote_code=True" in text:
        return "the checkpoint needs code of its own; if you trust it, set `trust_remote_code: true`"
    for noise in ("Value error, ", "vLLM refuses `engine`: "):
        text = text.replace(noise, "")
    text = " ".join(text.partition("Supported architectures")[0].split())
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]} ..."


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(
        msgspec.json.encode(validate(msgspec.json.decode(sys.stdin.buffer.read(), type=ValidationRequest)))
    )
    os._exit(0)  # Unloading torch takes seconds.
