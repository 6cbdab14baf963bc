"""Whether each checkpoint is what the file takes it for."""

import re
from collections.abc import Iterator
from pathlib import PurePath

from configs.checks.setup import DRAFTER, METHOD, SPECULATION, TARGET, Finding, Setup
from configs.models.drafters import method_of, unknown_architecture, unsupported, why_not_in
from configs.models.model_config import ModelConfig
from configs.schema.methods import METHODS, WHOLE_MODEL

_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "block_size",
)
_DEEPEST_HEAD = 8
_POOLING = re.compile(r"berta?model|for(sequence|token)classification|forreward")
_NAMES_THAT_OVERRULE = ("eagle-", "eagle3", "dflash", "dspark")


def sizes(setup: Setup) -> Iterator[Finding]:
    for _, key, config in setup.checkpoints():
        for name in _SIZES:
            value = config.get(name)
            if isinstance(value, str | dict | bool) or (isinstance(value, int) and value < 0):
                yield Finding(key, f"its config.json has {name} {value!r:.40}; make that a whole number")


def target(setup: Setup) -> Iterator[Finding]:
    config = setup.target
    if config is None:
        return
    made_for = method_of(config)
    if made_for in METHODS and made_for != WHOLE_MODEL and config.layers <= _DEEPEST_HEAD:
        its_target = config.text("speculators_config.verifier.name_or_path") or "its target"
        yield Finding(
            TARGET, f"this is a drafter for {made_for}; name it as `drafter`, and {its_target} as `model`"
        )
    pools = setup.engine.text("runner") == "pooling" or setup.engine.text("convert") in ("embed", "classify")
    if setup.model.speculation and (pools or _POOLING.search(config.label)):
        yield Finding(SPECULATION, "this model embeds or scores, so it has nothing to draft; delete this")
    elif setup.in_target and (reason := why_not_in(config, setup.method_name or "")):
        yield Finding(METHOD, reason)


def method(setup: Setup) -> Iterator[Finding]:
    speculation, made_for = setup.model.speculation, setup.method_name
    if not (speculation and setup.drafter and made_for):
        return
    if made_for not in METHODS:
        yield Finding(DRAFTER, unsupported(setup.drafter, made_for))
    elif (unknown := unknown_architecture(setup.drafter, made_for)) and "VLLM_PLUGINS" not in setup.model.env:
        fix = "use another drafter, or name the plugin that adds it in VLLM_PLUGINS under `env`"
        yield Finding(DRAFTER, f"vLLM has no head of the architecture {unknown:.80}; {fix}")
    elif speculation.names_method and speculation.method != made_for:
        kind = "a whole model" if made_for == WHOLE_MODEL else f"a head for {made_for}"
        need = "needs a whole model" if speculation.method == WHOLE_MODEL else "needs a head made for it"
        yield Finding(
            METHOD,
            f"{speculation.method} {need}, but the drafter is {kind}; "
            f"write `method: {made_for}`, or leave `method` out",
        )


def learnable(setup: Setup) -> Iterator[Finding]:
    drafter, key = setup.drafter, (*SPECULATION, "learn")
    if not (drafter and setup.model.speculation and setup.model.speculation.learn):
        return
    if drafter.get("quantization_config") or setup.drafter_engine.get("quantization"):
        yield Finding(key, "a quantised drafter cannot be tuned; use its 16-bit checkpoint")
    elif setup.method_name != WHOLE_MODEL and not drafter.text("speculators_model_type"):
        yield Finding(
            key,
            "only a head in the Speculators format can be tuned; try `speculators convert`",
        )


def misleading_name(setup: Setup) -> Iterator[Finding]:
    """vLLM guesses some methods from the drafter's name, and that guess can override the file's."""
    chosen = setup.method
    if chosen and chosen.vllm_options["method"] in ("mtp", WHOLE_MODEL):
        name = setup.model.checkpoints[-1]
        if word := next((word for word in _NAMES_THAT_OVERRULE if word in name.lower()), None):
            text = f"vLLM goes by the `{word}` in {name}, and not by {setup.method_name}; rename the folder"
            yield Finding(TARGET if setup.in_target else DRAFTER, text, "warnings")


def trained_for(setup: Setup) -> Iterator[Finding]:
    ours, drafter, chosen = setup.target, setup.drafter, setup.method
    if not (ours and drafter and chosen and chosen.reads_hidden_states):
        return
    architecture = next(iter(ours.words("architectures")), ours.text("model_type"))
    if architecture and chosen.target_family not in ours.label:
        yield Finding(
            SPECULATION,
            f"{setup.method_name} drafts only for {chosen.target_family} targets, and this is "
            f"{architecture}; use a drafter made for it",
        )
    verifier = drafter.section("speculators_config.verifier")
    name, architectures = verifier.text("name_or_path"), verifier.words("architectures")
    if _same_name(name, ours.name):
        return
    if architecture and architectures and not _same_family(verifier, ours):
        yield Finding(
            DRAFTER,
            f"it was trained for {name or 'another model'} ({architectures[0]}), and the target is "
            f"{ours.name} ({architecture}); use a drafter made for the target",
        )
    elif name and not PurePath(ours.name).is_absolute():  # A folder's name says little.
        text = f"it was trained for {name}, not {ours.name}; expect fewer drafts to be accepted"
        yield Finding(DRAFTER, text, "warnings")


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _same_name(first: str, second: str) -> bool:
    """Tolerates a local copy of the model, and a suffix such as `-FP8`."""
    pairs = ((_bare(PurePath(a).name), _bare(b)) for a, b in ((first, second), (second, first)))
    return first == second or any(re.search(r"\d", name) and name in path for name, path in pairs)


def _same_family(verifier: ModelConfig, ours: ModelConfig) -> bool:
    def families(config: ModelConfig) -> set[str]:
        return {_bare(name.partition("For")[0]) for name in config.words("architectures")}

    known = (families(ours) | {_bare(ours.text("model_type"))}) - {""}
    if families(verifier) == {"llama"}:  # Some trainers write this for any target, so check the name too.
        name = _bare(verifier.text("name_or_path"))
        return "llama" in known or any(family.removesuffix("moe") in name for family in known)
    return bool(families(verifier) & known)
