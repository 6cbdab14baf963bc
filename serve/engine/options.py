"""The `vllm serve` options and the environment that a model resolves to."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from configs.checks.server_options import UNUSED_VARIABLES
from configs.checks.setup import nested
from configs.models.memory import cpu_kv_bytes, parse_size
from configs.schema.fleet import Model, Speculation, is_true
from configs.schema.methods import METHODS
from configs.schema.pool import pool_cores

VLLM_VERSION = "0.32.0"
MAX_STOP_STRINGS = 64

STUB_ARCHITECTURE = "SpecfleetStubForCausalLM"
POOLED = "specfleet_pool"
RECORDED = "specfleet_recorded"

Options = dict[str, object]

_CPU_DEFAULTS = {
    "enforce_eager": True,  # Compiling takes minutes, and a C++ compiler.
    "max_num_batched_tokens": 512,  # A step is not interrupted, so this bounds how long streams pause.
}


def engine_options(model: Model) -> Options:
    """Everything that a replica passes to vLLM."""
    options = plain_options(model) | {"scheduler_cls": "serve.engine.scheduling.scheduler.build_scheduler"}
    if speculation := model.speculation:
        if speculation.is_separate:
            options = _pooled(options, speculation)
        options["speculative_config"] = speculative_config(_in_engine(speculation), speculation.max_k)
    return options


def pool_options(pool: Model) -> Options:
    """A pool's engine is vLLM's own drafter beside a target with no layers. `pool` is from `pool_model`."""
    assert pool.speculation
    # Targets that ask during a pass wait for its end, so prompts are read in small parts.
    (rows, tokens), given = (64, 64) if pool.on_cpu else (512, 2048), nested(pool.engine)
    defaults: Options = {
        "max_model_len": "auto",
        "max_num_seqs": min(rows, parse_size(given.get("max_num_batched_tokens")) or rows),
        "max_num_batched_tokens": max(tokens, given.count("max_num_seqs")),
    }
    options = plain_options(pool) | defaults | pool.engine
    return _with_keys(options, "hf_overrides", {"architectures": [STUB_ARCHITECTURE]}) | {
        "worker_extension_cls": "serve.engine.pool.engine.PoolCalls",
        "speculative_config": speculative_config(pool.speculation, 1),
        "skip_tokenizer_init": True,
        "disable_hybrid_kv_cache_manager": True,
        "enable_prefix_caching": False,
        "async_scheduling": False,
    }


def recording_options(model: Model, layers: Sequence[int]) -> Options:
    """A target that returns these layers' hidden states. A cached prefix would come without them."""
    return _with_keys(plain_options(model), "additional_config", {RECORDED: list(layers)}) | {
        "scheduler_cls": "serve.engine.offline.recording.RecordingScheduler",
        "enable_prefix_caching": False,
        "async_scheduling": False,
    }


def _pooled(options: Options, speculation: Speculation) -> Options:
    """`additional_config` is in the key of vLLM's compile cache, and a head changes the target's graph."""
    is_head = METHODS[speculation.method].reads_hidden_states
    pooled = {"head": speculative_config(speculation, 1) if is_head else None}
    return _with_keys(options, "additional_config", {POOLED: pooled}) | {"async_scheduling": False}


def _in_engine(speculation: Speculation) -> Speculation:
    """With a pool, vLLM has only to verify. It is told `ngram`, which loads nothing, and which never runs."""
    return Speculation(method="ngram") if speculation.is_separate else speculation


def _with_keys(options: Options, option: str, keys: Options) -> Options:
    """Add to an option that is a mapping, in whichever way the fleet file has written it."""
    given = nested(options).section(option).values
    others = {key: value for key, value in options.items() if key.partition(".")[0] != option}
    return others | {option: {**given, **keys}}


def plain_options(model: Model) -> Options:
    """The model with our worker, which patches vLLM, and no speculation."""
    worker = "cpu.worker.CpuWorker" if model.on_cpu else "workers.worker.FleetWorker"
    return stock_options(model) | {"worker_cls": f"serve.engine.{worker}"}


def stock_options(model: Model) -> Options:
    """The model on unmodified vLLM, which runs no code of ours."""
    options: Options = {
        "model": model.model,
        "served_model_name": model.names if model.aliases else model.name,
        "tensor_parallel_size": model.tensor_parallel,
        "allowed_media_domains": ["none.invalid"],  # An empty list would let clients have any URL fetched.
    }
    if model.on_cpu:
        options |= _CPU_DEFAULTS
        options["kv_cache_memory_bytes"] = cpu_kv_bytes(model)
    if model.tensor_parallel > 1:
        options["distributed_executor_backend"] = "mp"  # Ray has already given the replica its devices.
    return options | model.engine


def speculative_config(speculation: Speculation, k: int) -> Options:
    """vLLM's `--speculative-config` for this drafter at a fixed K."""
    drafter = {"model": speculation.drafter} if speculation.drafter else {}
    return {
        **METHODS[speculation.method].vllm_options,
        **drafter,
        **speculation.engine,
        "num_speculative_tokens": k,
    }


def command_line(options: Mapping[str, object]) -> list[str]:
    words = []
    for key, value in options.items():
        name = key.replace("_", "-")
        if isinstance(value, str) and value.lower() in ("true", "false"):
            value = value.lower() == "true"
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(_word, value)]
        elif value is not None:
            words.append(f"--{name}={_word(value)}")
    return words


def _word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def engine_environment(model: Model) -> dict[str, str]:
    """Variables for the engine's processes. Call it on the host that will run them.

    `patches/catalog.py` has the reasons for those that work around vLLM.
    """
    env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    env["VLLM_MAX_STOP_STRINGS"] = str(MAX_STOP_STRINGS)
    if model.on_cpu:
        env |= _cpu_environment(model.tensor_parallel, pool_cores(model))
        if is_true(plain_options(model)["enforce_eager"]):
            env["TORCH_COMPILE_DISABLE"] = "1"
    if model.speculation:
        method = METHODS[_in_engine(model.speculation).method]
        if model.on_cpu:
            env |= method.cpu_env
        if len(method.runners) == 1:  # If both runners support the method, vLLM chooses.
            env["VLLM_USE_V2_MODEL_RUNNER"] = str(int("V2" in method.runners))
    return env | model.env | dict.fromkeys(UNUSED_VARIABLES.keys() & (os.environ | model.env).keys(), "0")


def profile_seconds() -> float:
    """How long an engine may time its steps at start-up. With 0, it learns from its users' steps alone."""
    return float(os.environ.get("SPECFLEET_PROFILE_SECONDS", 20))


def pool_environment(pool: Model) -> dict[str, str]:
    """On a CPU, each rank of a pool takes one core, which its targets leave to it."""
    own = {"VLLM_USE_V2_MODEL_RUNNER": "0"} | ({"OMP_NUM_THREADS": "1"} if pool.on_cpu else {})
    return engine_environment(pool) | own | pool.env


def _cpu_environment(ranks: int, spared_cores: int) -> dict[str, str]:
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or sys.maxsize)
    env = {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(max(1, (cores - spared_cores) // ranks)),
        "KMP_BLOCKTIME": "5",  # Idle threads spin for this many ms, then give their core back.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    openmp = Path(sys.prefix, "lib", "libiomp5.so")
    if openmp.exists():
        env["LD_PRELOAD"] = ":".join(filter(None, (str(openmp), os.environ.get("LD_PRELOAD"))))
    return env
