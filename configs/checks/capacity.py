"""Whether the weights and one request's KV cache fit in memory, without which vLLM does not start."""

from collections.abc import Iterator

from configs.checks.parallelism import GPUS_PER_HOST, tensor_parallel_sizes
from configs.checks.setup import Finding, Setup
from configs.models.footprint import is_estimable, kv_values, state_bytes, weight_bytes
from configs.models.memory import DEFAULT_CPU_KV_BYTES, GIB, GPU_BYTES, parse_size
from configs.schema.fleet import is_true

_VLLM_SHARE = 0.92


def memory(setup: Setup) -> Iterator[Finding]:
    model, target = setup.model, setup.target
    if target is None or model.accelerator is None:
        return
    if model.on_cpu:
        if is_estimable(target):
            yield from _cpu(setup)
    elif model.accelerator not in GPU_BYTES:
        text = f"GPU memory, as `{model.accelerator}` does not say which; name {' or '.join(GPU_BYTES)}"
        yield Finding(("accelerator",), text, "unchecked")
    elif not is_estimable(target) or setup.engine.get("offload_group_size"):
        yield Finding(("model",), "GPU memory, as config.json does not tell what it needs", "unchecked")
    else:
        yield from _gpu(setup, GPU_BYTES[model.accelerator])


def _cpu(setup: Setup) -> Iterator[Finding]:
    """Checks only the KV cache. The host's free memory is checked when it starts to serve."""
    gib = setup.model.env.get("VLLM_CPU_KVCACHE_SPACE")
    size = f"{gib}G" if gib else setup.engine.get("kv_cache_memory_bytes") or DEFAULT_CPU_KV_BYTES
    cache, needed = parse_size(size), _cache(setup, setup.model.tensor_parallel)
    if cache and needed > cache:
        yield Finding(("engine", "kv_cache_memory_bytes"), _small_cache(setup, needed, cache), "warnings")


def _gpu(setup: Setup, size: int) -> Iterator[Finding]:
    model, ranks = setup.model, setup.model.tensor_parallel
    share = setup.engine.get("gpu_memory_utilization", "device_memory_utilization")
    share = share if type(share) in (int, float) and 0 < share <= 1 else _VLLM_SHARE
    fixed = parse_size(setup.engine.get("kv_cache_memory_bytes"))  # It overrules the share.
    usable = size if fixed else share * size
    weights, cache = _weights(setup, ranks), fixed or _cache(setup, ranks)
    if fixed and (needed := _cache(setup, ranks)) > fixed:
        yield Finding(("engine", "kv_cache_memory_bytes"), _small_cache(setup, needed, fixed))
    if weights + cache <= usable:
        return
    fitting = [
        n for n in tensor_parallel_sizes(setup) if _weights(setup, n) + (fixed or _cache(setup, n)) <= usable
    ]
    fixes = [f"use tensor_parallel {fitting[0]}"] if fitting else []
    if weights < usable:
        fixes.append(f"lower {'kv_cache_memory_bytes' if fixed else 'max_model_len'}")
    if weights + cache <= _VLLM_SHARE * size:
        fixes.append("raise gpu_memory_utilization")
    fix = ", or ".join(fixes) or f"no tensor_parallel up to {GPUS_PER_HOST} fits, so quantize it"
    purpose = "" if fixed else f" for one request of {setup.context} tokens"
    yield Finding(
        ("tensor_parallel",),
        f"at tensor_parallel {ranks}, each GPU needs at least {_gib(weights)} of memory for weights and "
        f"{_gib(cache)} of KV cache{purpose}, but may use {_gib(usable)} of an {model.accelerator}'s "
        f"{size // GIB}; {fix}",
    )


def _weights(setup: Setup, ranks: int) -> float:
    """A lower bound on the bytes of weights on the fullest device."""
    total = 0.0
    for role, _, config in setup.on_devices():
        engine = setup.engine if role == setup.name else setup.drafter_engine
        head = role != setup.name and bool(setup.method and setup.method.reads_hidden_states)
        if is_estimable(config) and not (head and setup.model.model == config.name):
            size = weight_bytes(config, _value_bytes(setup), engine.text("quantization"), embeddings=not head)
            copies = setup.model.degree("data_parallel_size") if config.experts else 1  # They share experts.
            total += size / max(1, ranks * copies * setup.model.degree("pipeline_parallel_size"))
    offloaded = parse_size(f"{setup.engine.get('cpu_offload_gb')}G") or 0
    return max(0.0, total - offloaded)


def _cache(setup: Setup, ranks: int) -> float:
    if setup.engine.get("num_gpu_blocks_override"):
        return 0
    configs = [config for _, _, config in setup.on_devices()]
    own = configs[:1] if setup.method and setup.method.shares_kv else configs
    values = sum(kv_values(config, setup.context, ranks) for config in own if is_estimable(config))
    kind = setup.engine.text("kv_cache_dtype") or "auto"
    if kind == "auto" and any(config.get("quantization_config.kv_cache_scheme") for config in configs):
        kind = "fp8"
    width = _value_bytes(setup) if kind == "auto" else 2 if "16" in kind else 1 if "8" in kind else 3 / 8
    shards = setup.model.degree("pipeline_parallel_size") * setup.model.degree("decode_context_parallel_size")
    return (values * width + _states(setup, ranks)) / max(1, shards)


def _states(setup: Setup, ranks: int) -> int:
    """Linear attention cannot undo a token, so at every K a request keeps `max_k` more states."""
    drafts = setup.model.speculation.max_k if setup.model.speculation else 0
    copies = 1 if is_true(setup.engine.get("use_replayssm")) else 1 + drafts
    return copies * state_bytes(setup.target, ranks) if setup.target else 0


def _value_bytes(setup: Setup) -> int:
    return 4 if setup.engine.text("dtype") in ("float32", "float") else 2


def _small_cache(setup: Setup, needed: float, cache: int) -> str:
    return (
        f"one request of {setup.context} tokens needs {_gib(needed)} of KV cache, and there is "
        f"{_gib(cache)}; raise kv_cache_memory_bytes, or lower max_model_len"
    )


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB / 10 else f"{size / (1 << 20):.1f} MiB"
