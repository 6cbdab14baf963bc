"""Whether the checkpoints can be split as the file asks."""

from collections.abc import Iterator

from configs.checks.runtime import forced_runner
from configs.checks.setup import DRAFTER_ENGINE, Finding, Setup
from configs.models.model_config import ModelConfig

GPUS_PER_HOST = 8

# The families whose pipeline stages pass tapped layers on, in vLLM's ROCm and CPU builds.
_RELAYING = ("llama", "sarvam")
_RELAYING_IF_DENSE = ("mistral", "qwen2", "qwen3", "phi3", "glm4", "ernie4_5", "telechat2")


def heads(setup: Setup) -> Iterator[Finding]:
    ranks = setup.model.tensor_parallel
    for role, _, config in setup.on_devices():
        if unsplit := _unsplit(config, ranks):
            *fewer, most = tensor_parallel_sizes(setup)
            allowed = f"{', '.join(map(str, fewer))} or {most}" if fewer else most
            text = f"the {role}'s {unsplit} cannot be split {ranks} ways; use {allowed}"
            yield Finding(("tensor_parallel",), text)
    own = 0 if setup.is_separate else setup.drafter_engine.count("draft_tensor_parallel_size")
    allowed_own = (1, ranks) if setup.method and setup.method.reads_hidden_states else (ranks,)
    if own and setup.method and own not in allowed_own:
        text = f"the drafter cannot be split {own} ways while the target is split {ranks}; remove this"
        yield Finding((*DRAFTER_ENGINE, "draft_tensor_parallel_size"), text)


def tensor_parallel_sizes(setup: Setup) -> list[int]:
    """The tensor-parallel sizes that fit one host, and that both checkpoints allow."""
    configs = [config for _, _, config in setup.on_devices()]
    return [n for n in range(1, GPUS_PER_HOST + 1) if not any(_unsplit(config, n) for config in configs)]


def _unsplit(config: ModelConfig, ranks: int) -> str | None:
    if config.heads % ranks:
        return f"{config.heads} attention heads"
    for count in map(config.count, ("linear_num_key_heads", "linear_num_value_heads")):
        if count % ranks:
            return f"{count} linear-attention heads"
    for count in () if config.latent_kv else (config.kv_heads, config.count("num_global_key_value_heads")):
        if count % ranks and ranks % count:  # With more ranks than KV heads, each head is copied.
            return f"{count} KV heads"
    return None


def pipeline(setup: Setup) -> Iterator[Finding]:
    stages, target = setup.model.degree("pipeline_parallel_size"), setup.target
    key, fix = ("engine", "pipeline_parallel_size"), "use tensor_parallel instead"
    if target and 0 < target.layers < stages:
        yield Finding(key, f"the target's {target.layers} layers cannot fill {stages} stages; lower this")
    if stages < 2 or not (setup.method and setup.method.taps_layers):
        return
    taps = f"{setup.method_name} taps layers in every pipeline stage"
    if forced_runner(setup.model) == "V1" or "V2" not in setup.method.runners:
        yield Finding(key, f"{taps}, and the V1 model runner does not pass them on; {fix}")
    elif target and target.label and not _relays(target):
        # NVIDIA's builds add a few families, and `gpu` may be one of those.
        certain = setup.model.accelerator not in (None, "gpu") or not target.experts
        text = f"{taps}, and vLLM passes them on only for targets such as Llama and dense Qwen3; {fix}"
        yield Finding(key, text, "problems" if certain else "warnings")


def _relays(target: ModelConfig) -> bool:
    dense = not (target.experts or target.has_linear_attention)
    return any(family in target.label for family in _RELAYING + dense * _RELAYING_IF_DENSE)
