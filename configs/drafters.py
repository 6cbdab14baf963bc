"""What a drafter's `config.json` says about it, in each of the formats that drafters are published in."""

from pathlib import PurePath

from configs.methods import METHODS, OTHER_HEADS, WHOLE_MODEL
from configs.model_config import ModelConfig


def method_of(drafter: ModelConfig) -> str:
    """The method it was made for. That may be one that is not in the table, such as `medusa`."""
    if declared := drafter.text("speculators_model_type", "speculators_config.algorithm"):
        return next((name for name in METHODS if declared.lower().startswith(name)), declared)
    label = drafter.label
    if drafter.layers == 1:  # The first EAGLE heads call themselves Llamas. Only their names tell.
        label += " " + PurePath(drafter.name).name.lower().replace("eagle-3", "eagle3")
    marks = {name: method.marks for name, method in reversed(METHODS.items())} | OTHER_HEADS
    for name, alternatives in marks.items():
        for signs in alternatives:
            if all(sign in label or drafter.get(sign) is not None for sign in signs.split()):
                return name
    return WHOLE_MODEL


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
    return block_size(drafter) - (not anchor_drafts)
