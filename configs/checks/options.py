"""The keys and values under `engine`, which vLLM would refuse only as the replica starts."""

from collections.abc import Iterator

from configs.checks.setup import DRAFTER_ENGINE, Finding, Setup
from configs.checks.vllm_names import OPTIONS, SPECULATIVE_KEYS
from configs.errors import UserError
from configs.fleet import Model, suggestion
from configs.memory import cpu_kv_bytes, parse_size

_COUNTS = ("max_num_seqs", "pipeline_parallel_size", "data_parallel_size")


def names(setup: Setup) -> Iterator[Finding]:
    for key in setup.model.engine:
        name = key.partition(".")[0]
        if name not in OPTIONS and name.removeprefix("no_") not in OPTIONS:
            cure = suggestion(name.lower(), sorted(OPTIONS), "see `vllm serve --help`")
            if name in Model.model_fields:
                cure = "move it out of `engine`"
            yield Finding(("engine", key), f"vLLM has no option `{name}`; {cure}")
    for key in setup.model.speculation.engine if setup.model.speculation else ():
        if key not in SPECULATIVE_KEYS:
            cure = suggestion(key.lower(), sorted(SPECULATIVE_KEYS), "remove it")
            if key in OPTIONS:
                cure = "move it to the model's own `engine`"
            yield Finding((*DRAFTER_ENGINE, key), f"vLLM's speculative config has no key `{key}`; {cure}")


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
    if setup.drafter_engine.get("rejection_sample_method") == "synthetic":
        text = (
            "`synthetic` accepts drafts by chance, so the text is not the target's; keep it for timing only"
        )
        yield Finding((*DRAFTER_ENGINE, "rejection_sample_method"), text, "warnings")
