"""How much memory a model needs on a CPU host, and how much a GPU has."""

import re

from configs.errors import UserError
from configs.models.checkpoints import checkpoints_of
from configs.schema.fleet import Model
from configs.schema.pool import PoolModel

GIB = 1 << 30
GPU_BYTES = {"MI355X": 288 * GIB, "MI300X": 192 * GIB}
DEFAULT_CPU_KV_BYTES = 2 * GIB
"""vLLM's own default would take 90% of the host's memory for the KV cache."""

_PROCESS_BYTES = int(0.9 * GIB)  # Python with torch and vLLM imported.
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": GIB}


def cpu_kv_bytes(model: Model) -> int:
    if gib := model.env.get("VLLM_CPU_KVCACHE_SPACE"):
        size = f"{gib}G"
    else:
        size = str(model.engine.get("kv_cache_memory_bytes") or DEFAULT_CPU_KV_BYTES)
    if (parsed := parse_size(size)) is None:
        raise UserError(f"the KV cache size {size!r} should be a number of bytes, or like 512M or 2G")
    return parsed


def parse_size(value: object) -> int | None:
    """A number as vLLM reads it: `2k` is 2,000 and `2K` is 2,048."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kmgKMG]?)", str(value))
    return int(float(match[1]) * _UNITS[match[2]]) if match else None


def cpu_bytes(model: Model) -> int:
    """An estimate for one replica: weights at the width they run in, KV caches and processes."""
    runs_wide = model.engine.get("dtype") in ("float32", "float")
    weights = 0
    checkpoints = checkpoints_of(model)
    if isinstance(model, PoolModel):
        checkpoints = checkpoints[1:]
    elif model.speculation and model.speculation.is_separate:
        checkpoints = checkpoints[:1]
    for checkpoint in checkpoints:
        config = checkpoint.config()
        stored_wide = (config.get("dtype") or config.get("torch_dtype")) == "float32"
        weights += checkpoint.weight_bytes() * (4 if runs_wide else 2) // (4 if stored_wide else 2)
    ranks = model.tensor_parallel
    processes = 2 if ranks == 1 else 2 + ranks
    return weights + ranks * cpu_kv_bytes(model) + processes * _PROCESS_BYTES
