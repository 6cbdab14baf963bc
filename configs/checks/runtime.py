"""Whether the model runner, the attention backends and the device can run the method."""

from collections.abc import Iterator

from configs.checks.setup import DRAFTER_ENGINE, METHOD, SPECULATION, Finding, Key, Setup
from configs.files.section import suggestion
from configs.models.drafters import attends_both_ways, needs_v2
from configs.models.model_config import ModelConfig
from configs.schema.fleet import RAY_ACCELERATOR_TYPES, Model
from configs.schema.methods import WHOLE_MODEL, Runner
from configs.schema.vllm_names import ATTENTION_BACKENDS

RUNNER_VARIABLE = "VLLM_USE_V2_MODEL_RUNNER"
CAUSAL_ONLY_BACKENDS = ("ROCM_AITER_UNIFIED_ATTN", "HPC_ATTN", "TURBOQUANT", "ULTRAQUANT")

_RUNNERS: dict[str, Runner] = {"0": "V1", "1": "V2"}
_NVIDIA_BACKENDS = ("FLASHINFER", "CUTLASS", "FLASHMLA")


def forced_runner(model: Model) -> Runner | None:
    """The model runner that the settings force, or None if specfleet is free to choose."""
    return _RUNNERS.get(model.env.get(RUNNER_VARIABLE, ""), "V1" if model.on_cpu else None)


def runner(setup: Setup) -> Iterator[Finding]:
    asked = setup.model.env.get(RUNNER_VARIABLE)
    if asked is not None and asked not in _RUNNERS:
        yield Finding(("env", RUNNER_VARIABLE), f"found {asked!r:.60}; use 0 or 1, or remove it")
        return
    forced = forced_runner(setup.model)
    for feature, needed in _needs(setup):
        if forced in (None, needed):
            continue
        need = f"{feature} runs only on vLLM's {needed} model runner"
        if asked is None or (setup.model.on_cpu and needed == "V2"):
            yield Finding(METHOD, f"{need}, and a CPU has only V1; use a GPU, or another drafter")
        else:
            yield Finding(("env", RUNNER_VARIABLE), f"{need}, and this selects {forced}; remove it")


def _needs(setup: Setup) -> Iterator[tuple[str, Runner]]:
    method = setup.method
    if method is None:
        return
    if len(method.runners) == 1:
        yield str(setup.method_name), method.runners[0]
    elif method.attends_to_block:
        if setup.drafter and (feature := needs_v2(setup.drafter)):
            yield f"{setup.method_name} with {feature}", "V2"
    else:
        for key in ("parallel_drafting", "use_heterogeneous_vocab"):
            if setup.drafter_engine.get(key):
                yield key, "V1"


def linear_attention(setup: Setup) -> Iterator[Finding]:
    cached = str(setup.engine.get("enable_prefix_caching")).lower() != "false"
    if cached and setup.method and setup.model.on_cpu and setup.target and setup.target.has_linear_attention:
        yield Finding(
            SPECULATION,
            "on a CPU, vLLM's linear attention crashes with speculation and prefix caching; "
            "set `enable_prefix_caching: false` under `engine`",
        )


def draft_model_graphs(setup: Setup) -> Iterator[Finding]:
    model = setup.model
    if setup.method_name != WHOLE_MODEL or model.on_cpu or not (model.accelerator and model.speculation):
        return
    runners = {forced_runner(model), *(needed for _, needed in _needs(setup))}
    if not model.speculation.is_separate and "V1" not in runners:
        text = (
            "vLLM's V2 model runner has no GPU graphs for a draft model, so each of its passes is slow to "
            "launch; a head, or `placement: separate`, is likely to be faster"
        )
        yield Finding(METHOD, text, "warnings")


def backends(setup: Setup) -> Iterator[Finding]:
    if "VLLM_ATTENTION_BACKEND" in setup.model.env:
        text = "vLLM no longer reads this; set attention_backend under `engine`"
        yield Finding(("env", "VLLM_ATTENTION_BACKEND"), text, "warnings")
    for option in ("attention_backend", "attention_config.backend"):
        key = ("engine", option if option in setup.model.engine else option.partition(".")[0])
        yield from _backend(setup, key, setup.engine.text(option).upper(), setup.target)
    # A drafter never inherits the target's backend.
    own, name = (*DRAFTER_ENGINE, "attention_backend"), setup.drafter_engine.text("attention_backend").upper()
    method, drafter = setup.method, setup.drafter
    yield from _backend(setup, own, name, setup.drafting)
    in_blocks = method and method.attends_to_block and (drafter is None or attends_both_ways(drafter))
    if in_blocks and name in CAUSAL_ONLY_BACKENDS and not setup.model.on_cpu:
        text = f"{setup.method_name} attends both ways within a block, and {name} is causal; use TRITON_ATTN"
        yield Finding(own, text)


def _backend(setup: Setup, key: Key, name: str, config: ModelConfig | None) -> Iterator[Finding]:
    if name in ("", "AUTO"):
        return
    if name not in ATTENTION_BACKENDS:
        fix = suggestion(name, sorted(ATTENTION_BACKENDS), "remove it, and vLLM will choose")
        yield Finding(key, f"vLLM has no attention backend {name:.60}; {fix}")
    elif setup.model.accelerator in RAY_ACCELERATOR_TYPES and name.startswith(_NVIDIA_BACKENDS):
        yield Finding(key, f"{name} needs an NVIDIA GPU, not {setup.model.accelerator}; remove it")
    elif config and config.heads and not setup.model.on_cpu and "VLLM_MLA_DISABLE" not in setup.model.env:
        if "MLA" in name and not (config.latent_kv or config.count("q_lora_rank")):
            yield Finding(key, f"{name} is for latent attention, which {config.name} lacks; use TRITON_ATTN")
        elif "MLA" not in name and config.latent_kv and "deepseek" in config.label:
            yield Finding(key, f"{config.name} has latent attention, which {name} lacks; use TRITON_MLA")
