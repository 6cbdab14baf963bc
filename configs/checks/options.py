"""The keys and values under `engine`, which vLLM would refuse only as the replica starts."""

from collections.abc import Iterator

from configs.checks.setup import DRAFTER_ENGINE, Finding, Setup
from configs.errors import UserError
from configs.files.section import suggestion
from configs.models.memory import cpu_kv_bytes, parse_size
from configs.schema.fleet import Model, is_true
from configs.schema.vllm_names import OPTIONS, REMOVED_OPTIONS, REMOVED_SPECULATIVE_KEYS, SPECULATIVE_KEYS

_COUNTS = ("max_num_seqs", "pipeline_parallel_size", "data_parallel_size")


def names(setup: Setup) -> Iterator[Finding]:
    for key in setup.model.engine:
        name = key.partition(".")[0]
        option = name.removeprefix("no_")
        if option in REMOVED_OPTIONS:
            successor = REMOVED_OPTIONS[option] and f", and use {REMOVED_OPTIONS[option]}"
            yield Finding(("engine", key), f"vLLM's `{option}` was removed: delete it{successor}")
        elif option not in OPTIONS:
            yield Finding(("engine", key), f"vLLM has no option `{name}`; {_in_place_of(name)}")
    for key in setup.model.speculation.engine if setup.model.speculation else ():
        if key in REMOVED_SPECULATIVE_KEYS:
            yield Finding((*DRAFTER_ENGINE, key), f"vLLM's speculative `{key}` was removed: delete it")
        elif key not in SPECULATIVE_KEYS:
            fix = suggestion(key.lower(), sorted(SPECULATIVE_KEYS), "remove it")
            if key in OPTIONS:
                fix = "move it to the model's own `engine`"
            yield Finding((*DRAFTER_ENGINE, key), f"vLLM's speculative config has no key `{key}`; {fix}")


def _in_place_of(name: str) -> str:
    if name in Model.model_fields:
        return "move it out of `engine`"
    prefix = "no_" if name.lower().startswith("no_") else ""
    return suggestion(name.lower(), sorted(prefix + each for each in OPTIONS), "see `vllm serve --help`")


def values(setup: Setup) -> Iterator[Finding]:
    engine = setup.engine
    for key in _COUNTS:
        if engine.get(key) is not None and not engine.count(key):
            yield Finding(("engine", key), f"found {engine.get(key)!r:.60}; use a whole number from 1")
    length = engine.get("max_model_len")
    if length is not None and str(length).lower() not in ("auto", "-1") and not parse_size(length):
        yield Finding(("engine", "max_model_len"), f"found {length!r:.60}; write it like 4096, 32K or auto")
    share = engine.get("gpu_memory_utilization")
    if share is not None and not (type(share) in (int, float) and 0 < share <= 1):
        yield Finding(("engine", "gpu_memory_utilization"), f"found {share!r:.60}; use a share such as 0.9")
    try:
        cpu_kv_bytes(setup.model)
    except UserError as error:
        variable = "VLLM_CPU_KVCACHE_SPACE"
        at = ("env", variable) if setup.model.env.get(variable) else ("engine", "kv_cache_memory_bytes")
        yield Finding(at, str(error))
    is_watermarked = any(key.startswith("watermark") for key in setup.model.engine)
    if is_watermarked and is_true(setup.drafter_engine.get("enable_adaptive_verification")):
        text = "with a watermark, drafts that are trimmed by confidence would bias the output; remove this"
        yield Finding((*DRAFTER_ENGINE, "enable_adaptive_verification"), text)
    if setup.drafter_engine.get("rejection_sample_method") == "synthetic":
        text = (
            "`synthetic` accepts drafts by chance, so the text is not the target's; keep it for timing only"
        )
        yield Finding((*DRAFTER_ENGINE, "rejection_sample_method"), text, "warnings")
