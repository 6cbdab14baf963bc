"""Whether a drafter's tensors fit its target's."""

from collections.abc import Iterator

from configs.checks.setup import DRAFTER, Finding, Setup
from configs.models.drafters import tapped_layers

_FIX = "use a drafter made for this target"


def vocabulary(setup: Setup) -> Iterator[Finding]:
    target, drafter, method = setup.target, setup.drafter, setup.method
    if not (target and drafter and method):
        return
    if setup.drafter_engine.get("use_heterogeneous_vocab") and not method.reads_hidden_states:
        return
    ours, theirs = target.vocabulary, drafter.vocabulary
    spare = ours // 100 if method.adds_tokens else 0
    mask = drafter.count("dflash_config.mask_token_id", "mask_token_id", "pard_token", "ptd_token_id")
    if not (ours and theirs):
        yield Finding(DRAFTER, "the vocabularies, as a config.json gives no vocab_size", "unchecked")
    elif not ours <= theirs <= ours + spare:
        yield Finding(DRAFTER, f"its vocabulary has {theirs} tokens, the target's {ours}; {_FIX}")
    elif (drafted := drafter.count("draft_vocab_size")) > theirs:
        yield Finding(DRAFTER, f"it drafts from {drafted} tokens, and the target has {ours}; {_FIX}")
    elif method.drafts_block and mask >= theirs:
        yield Finding(DRAFTER, f"its mask token {mask} is outside the vocabulary of {theirs}; {_FIX}")


def hidden_size(setup: Setup) -> Iterator[Finding]:
    target, drafter, method = setup.target, setup.drafter, setup.method
    if not (target and drafter and method and method.reads_hidden_states):
        return
    read = drafter.count("backbone_hidden_size", "target_hidden_size") or drafter.hidden
    if not (read and target.hidden):
        yield Finding(DRAFTER, "the hidden sizes, as a config.json gives no hidden_size", "unchecked")
    elif read != target.hidden:
        yield Finding(DRAFTER, f"it reads a hidden size of {read}, the target's is {target.hidden}; {_FIX}")


def layers(setup: Setup) -> Iterator[Finding]:
    target, drafter, method = setup.target, setup.drafter, setup.method
    if not (target and drafter and method and method.taps_layers):
        return
    depth = target.layers
    if not depth:
        yield Finding(DRAFTER, "the layers it taps, as the target gives no num_hidden_layers", "unchecked")
        return
    taps, shift = tapped_layers(drafter)
    trained = drafter.count("dflash_config.num_target_layers", "num_target_layers")
    if any(not 0 <= tap + shift <= depth for tap in taps):
        yield Finding(DRAFTER, f"it taps layers {taps}, and the target has {depth} layers; {_FIX}")
    # Some trainers count the target's MTP layers too, and some only the layers tapped.
    elif trained not in (0, depth, depth + target.mtp_layers, len(taps)):
        yield Finding(DRAFTER, f"it was trained on {trained} layers, and the target has {depth}; {_FIX}")
    elif not taps and False not in map(
        drafter.get, ("eagle_config.use_aux_hidden_state", "use_aux_hidden_state")
    ):
        defaults = [2, depth // 2, depth - 3]
        if len({tap for tap in defaults if 0 <= tap <= depth}) < len(defaults):
            yield Finding(
                DRAFTER,
                f"it names no layers to tap, and vLLM's choice, {defaults}, is not three of the target's "
                f"{depth}; list them as eagle_aux_hidden_state_layer_ids in its config.json",
            )
