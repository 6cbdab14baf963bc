"""What a drafter's `config.json` says about it, in each of the formats that drafters are published in."""

from pathlib import PurePath

from configs.models.model_config import ModelConfig
from configs.schema.methods import METHODS, NATIVE, OTHER_HEADS, WHOLE_MODEL
from configs.schema.vllm_names import HEADS, MTP_TARGETS

_TAPS = {
    "aux_hidden_state_layer_ids": 0,
    "eagle_aux_hidden_state_layer_ids": 0,
    "dflash_config.target_layer_ids": 1,
    "dspark_target_layer_ids": 0,
    "target_layer_ids": 1,
    "dflash_config.layer_ids": 0,
    "eagle_config.layer_ids": 0,
    "eagle_config.eagle_aux_hidden_state_layer_ids": 0,
}


def method_of(drafter: ModelConfig, claimed: str | None = None) -> str:
    """The method it was made for. That may be one that is not in the table, such as `medusa`."""
    if declared := drafter.text("speculators_model_type", "speculators_config.algorithm"):
        return next((name for name in METHODS if declared.lower().startswith(name)), declared[:60])
    found = _marked(drafter, drafter.label)
    if found is None and drafter.layers == 1:
        # Some EAGLE heads call themselves Llamas. Then only their names tell, or the fleet file.
        name = PurePath(drafter.name).name.lower().replace("eagle-3", "eagle3")
        found = claimed if claimed == "eagle3" else _marked(drafter, name) if "eagle" in name else None
    return found or WHOLE_MODEL


def _marked(drafter: ModelConfig, label: str) -> str | None:
    marks = {name: method.marks for name, method in reversed(METHODS.items())} | OTHER_HEADS
    for name, alternatives in marks.items():
        if any(all(word in label or drafter.get(word) for word in mark.split()) for mark in alternatives):
            return name
    return None


def unsupported(drafter: ModelConfig, method: str) -> str:
    known = ", ".join(name for name in METHODS if METHODS[name].needs_drafter)
    return f"{drafter.name} is a drafter for {method}, which is not supported; use one for {known}"


def unknown_architecture(drafter: ModelConfig, method: str) -> str | None:
    """A head's architecture, if vLLM has no class for it. Speculators' own format is read by its type."""
    architecture = next(iter(drafter.words("architectures")), "")
    is_head = METHODS[method].taps_layers or architecture.endswith("DraftModel")
    if not (is_head and architecture) or drafter.get("speculators_model_type"):
        return None
    if method == "dspark" and drafter.text("model_type").startswith("deepseek_v4"):
        return None
    prefix = {"eagle3": "Eagle3", "peagle": "Eagle3", "dflash": "DFlash"}.get(method, "")
    return None if {architecture, prefix + architecture} & HEADS else architecture


def own_method(target: ModelConfig) -> str:
    """The method for a target that is given no drafter."""
    return "dspark" if why_not_in(target, "dspark") is None else NATIVE


def why_not_in(target: ModelConfig, method: str) -> str | None:
    """None if the target's own checkpoint has layers for this method, which vLLM can run."""
    if method == "dspark":
        if target.text("model_type").startswith("deepseek_v4") and target.count("dspark_block_size"):
            return None
        return f"{target.name} has no DSpark layers, as DeepSeek-V4's may; name a `drafter`"
    own = [name for name, m in METHODS.items() if m.target_family and m.target_family in target.label]
    fix = f"name a `drafter`{f' (its own is for {own[0]})' if own else ''}, or use `method: ngram`"
    if not target.mtp_layers:
        return f"{target.name} has no MTP layers; {fix}"
    kinds = [target.text("model_type"), *target.words("architectures")[:1]]
    if MTP_TARGETS.isdisjoint(kinds):
        return f"vLLM cannot run the MTP layers of {target.name} ({kinds[0] or kinds[-1]:.60}); {fix}"
    return None


def tapped_layers(drafter: ModelConfig) -> tuple[list[int], int]:
    """The target layers that the drafter reads, and the offset that makes 0 the first layer's input."""
    return next(((taps, shift) for key, shift in _TAPS.items() if (taps := drafter.numbers(key))), ([], 0))


def attends_both_ways(drafter: ModelConfig) -> bool:
    """Whether a block drafter has a non-causal layer. By default, only sliding layers are causal."""
    if (causal := drafter.get("is_causal", "dflash_config.causal")) is not None:
        return not causal
    if drafter.text("speculators_model_type").startswith("dflash"):
        return drafter.get("sliding_window_non_causal") is not False
    return set(drafter.words("layer_types")) != {"sliding_attention"}


def needs_v2(drafter: ModelConfig) -> str | None:
    """The part of a block drafter that the V1 model runner lacks, if there is one."""
    kinds = set(drafter.words("layer_types"))
    if "sliding_attention" in kinds and len(kinds) > 1:
        return "both sliding and full layers"
    if "dflash2" in drafter.label or "lilicorr" in drafter.label:
        return "a candidate head"
    return None


def block_size(drafter: ModelConfig) -> int:
    return drafter.count("dflash_config.block_size", "block_size", "dspark_block_size")


def longest_draft(method: str, drafter: ModelConfig) -> int | None:
    """How many tokens its block holds, if it has a block."""
    anchor_drafts = METHODS[method].anchor_drafts
    if anchor_drafts is None or not block_size(drafter):
        return None
    if isinstance(said := drafter.get("sample_from_anchor"), bool):
        anchor_drafts = said
    elif drafter.get("speculators_model_type"):
        anchor_drafts = False
    return max(1, block_size(drafter) - (not anchor_drafts))
