"""The length of a draft, and of the context."""

from collections.abc import Iterator

from configs.checks.setup import DRAFTER, DRAFTER_ENGINE, SPECULATION, Finding, Setup
from configs.models.drafters import block_size, longest_draft
from configs.models.model_config import ModelConfig
from configs.schema.methods import NATIVE

_ALREADY_SCALED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
"""The kinds of RoPE whose `factor` vLLM takes to be part of `max_position_embeddings`."""


def draft(setup: Setup) -> Iterator[Finding]:
    speculation = setup.model.speculation
    if not (speculation and setup.method and setup.method_name):
        return
    given = {key: getattr(speculation, key) for key in ("k", "max_k") if key in speculation.model_fields_set}
    if setup.drafting and (longest := longest_draft(setup.method_name, setup.drafting)) is not None:
        block = f"the drafter's block size of {block_size(setup.drafting)} holds at most {longest} drafts"
        for key, value in given.items():
            if value != "adaptive" and value > longest:
                yield Finding((*SPECULATION, key), f"{key} is {value}, but {block}; lower it to {longest}")
    layers = setup.target.mtp_layers if setup.target and setup.method_name == NATIVE else 0
    max_k = given.get("max_k", 0)
    if 0 < layers < max_k and max_k % layers:
        yield Finding(
            (*SPECULATION, "max_k"),
            f"max_k is {max_k}, and vLLM runs the target's {layers} MTP layers in whole rounds; "
            f"use {max_k - max_k % layers}, or leave it out",
        )


def context(setup: Setup) -> Iterator[Finding]:
    wanted = setup.context
    if setup.target and setup.model.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "0").lower() not in (
        "1",
        "true",
    ):
        reach = _reach(setup.target)
        if 0 < reach < wanted:
            text = f"{wanted} is beyond the target's context of {reach} tokens; lower it"
            if "rope_" in str(setup.engine.get("hf_overrides")):
                text += ", or raise max_position_embeddings in `hf_overrides` too"
            yield Finding(("engine", "max_model_len"), text)
    reach = _reach(setup.drafter) if setup.drafter else 0
    limit = min(filter(None, (reach, wanted)), default=0)
    if 0 < limit < (own := setup.drafter_engine.count("max_model_len")):
        whose = "drafter" if limit == reach else "target"
        text = f"{own} is beyond the {whose}'s context of {limit} tokens; lower it"
        yield Finding((*DRAFTER_ENGINE, "max_model_len"), text)
    elif 0 < reach < wanted:
        yield Finding(
            DRAFTER,
            f"its context is {reach} tokens, the target's {wanted}; drafting pauses while any request is "
            "longer, so lower max_model_len if you can",
            "warnings",
        )


def _reach(config: ModelConfig) -> int:
    """The longest context that vLLM might allow it, or 0 if that is not known."""
    ropes = [config.section(key) for key in ("rope_scaling", "rope_parameters")]
    ropes += [rope.section(kind) for rope in ropes for kind in rope.values]
    scaling = [rope for rope in ropes if rope.text("rope_type", "type") not in _ALREADY_SCALED]
    factors = [] if "gemma3" in config.text("model_type") else [rope.get("factor") for rope in scaling]
    factor = max((f for f in factors if type(f) in (int, float) and 1 < f < 1e6), default=1)
    positions = config.count("max_position_embeddings")
    return max(int(positions * factor), config.count("model_max_length")) if positions else 0
