"""What differs between drafting methods."""

from dataclasses import dataclass, field
from typing import Literal

Runner = Literal["V1", "V2"]


@dataclass(frozen=True)
class Method:
    vllm_options: dict[str, object]
    """The method's part of vLLM's `--speculative-config`."""
    needs_drafter: bool = True
    """Whether it drafts with a checkpoint of its own."""
    may_be_in_target: bool = False
    """Whether it drafts with layers of the target's own checkpoint, if it is given no drafter."""
    reads_hidden_states: bool = True
    drafts_block: bool = False
    """One pass drafts every position, so K trims what is verified. Otherwise K is the number of passes."""
    runners: tuple[Runner, ...] = ("V1", "V2")
    cpu_env: dict[str, str] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    """Other names for it. Case, dashes and spaces never matter."""
    marks: tuple[str, ...] = ()
    """How its checkpoints are known: by all the words of any one mark, each a key of `config.json` or a part
    of the architecture's name. Where several methods match, the last in the table wins."""
    anchor_drafts: bool | None = None
    """Whether a block's first position drafts too, unless the checkpoint says. None: no block bounds K."""
    stays_colocated: str = ""
    """Why it cannot leave the target's devices, if it cannot."""
    target_family: str = ""
    """A word that its target's architecture must hold."""
    taps_layers: bool = False
    """Whether it reads the target's inner layers, and not only the last."""
    shares_kv: bool = False
    """Whether it reads the target's KV cache, and keeps none of its own."""
    attends_to_block: bool = False
    """Whether a block's positions may attend to later ones, which not every attention backend can."""
    adds_tokens: bool = False
    """Whether it may read a few tokens of its own, beyond the target's vocabulary."""


NATIVE, WHOLE_MODEL = "mtp", "draft_model"
_BLOCK_IN_POOL = "it drafts a whole block at once, and a pool runs only heads that draft token by token"

METHODS = {
    "mtp": Method(
        {"method": "mtp"},
        needs_drafter=False,
        may_be_in_target=True,
        aliases=("native_mtp",),
        stays_colocated="MTP layers share the target's weights, so they can never run apart from it",
    ),
    "gemma4_mtp": Method(
        {"method": "mtp"},
        aliases=("gemma4_assistant",),
        marks=("gemma4 assistant", "gemma4 mtp", "backbone_hidden_size"),
        stays_colocated="a Gemma 4 assistant shares the target's KV cache, so it can never run apart from it",
        target_family="gemma4",
        shares_kv=True,
    ),
    "eagle3": Method(
        {"method": "eagle3"},
        marks=("eagle3", "draft_vocab_size", "eagle_aux_hidden_state_layer_ids"),
        taps_layers=True,
    ),
    "peagle": Method(
        {"method": "eagle3", "parallel_drafting": True},
        drafts_block=True,
        stays_colocated=_BLOCK_IN_POOL,
        runners=("V1",),
        aliases=("parallel_eagle",),
        marks=(
            "peagle",
            "eagle3 pard_token",
            "eagle3 ptd_token_id",
            "draft_vocab_size pard_token",
            "draft_vocab_size ptd_token_id",
        ),
        taps_layers=True,
    ),
    "dflash": Method(
        {"method": "dflash"},
        drafts_block=True,
        stays_colocated=_BLOCK_IN_POOL,
        marks=("dflash", "dflash_config", "museglimmerassistant"),
        anchor_drafts=False,
        taps_layers=True,
        attends_to_block=True,
    ),
    "dspark": Method(
        {"method": "dspark"},
        may_be_in_target=True,
        drafts_block=True,
        stays_colocated=_BLOCK_IN_POOL,
        runners=("V2",),
        marks=("dspark", "markov_rank", "dspark_block_size"),
        anchor_drafts=True,
        taps_layers=True,
        attends_to_block=True,
        adds_tokens=True,
    ),
    "draft_model": Method({"method": "draft_model"}, reads_hidden_states=False),
    "ngram": Method(
        {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5},
        needs_drafter=False,
        reads_hidden_states=False,
        # Numba's default threading layer resets OpenMP, which leaves the engine on one thread for good.
        cpu_env={"NUMBA_THREADING_LAYER": "workqueue"},
        aliases=("prompt_lookup",),
        stays_colocated="ngram has no drafter to place",
    ),
}

OTHER_HEADS = {
    "medusa": ("medusa", "medusa_num_heads"),
    "mlp_speculator": ("mlp_speculator",),
    "EAGLE-1 or -2": ("eagle",),
}
"""The marks of drafters that no method runs, so that they are not taken for whole models."""
