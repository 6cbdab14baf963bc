"""What the preflight knows of vLLM without importing it. A failure here means that upstream has changed."""

import dataclasses
import re
from typing import get_args

import pytest
from transformers import PreTrainedConfig
from vllm.config import SpeculativeConfig
from vllm.config.speculative import MTPModelTypes
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.model_executor.models.registry import _SPECULATIVE_DECODING_MODELS
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from configs.files.section import suggestion
from configs.schema.vllm_names import (
    ATTENTION_BACKENDS,
    HEADS,
    MTP_TARGETS,
    OPTIONS,
    REMOVED_OPTIONS,
    REMOVED_SPECULATIVE_KEYS,
    SPECULATIVE_KEYS,
)


def test_the_options_are_the_parsers():
    flags = make_arg_parser(FlexibleArgumentParser())._option_string_actions
    names = {flag[2:].replace("-", "_") for flag in flags if flag.startswith("--")}
    assert {name.removeprefix("no_") for name in names} == OPTIONS


def test_the_speculative_keys_are_the_configs():
    assert {field.name for field in dataclasses.fields(SpeculativeConfig)} == SPECULATIVE_KEYS


def test_the_attention_backends_are_the_registrys():
    assert set(AttentionBackendEnum.__members__) == ATTENTION_BACKENDS


def test_what_is_listed_as_removed_is_gone():
    assert not OPTIONS & set(REMOVED_OPTIONS)
    assert not SPECULATIVE_KEYS & REMOVED_SPECULATIVE_KEYS


def test_the_heads_are_the_registrys():
    is_head = re.compile("eagle3|peagle|dflash|dspark|lilicorr", re.IGNORECASE).search
    assert set(filter(is_head, _SPECULATIVE_DECODING_MODELS)) == HEADS


def mtp_type_of(name):
    """What vLLM makes of a target with this architecture or type."""
    sizes = {"num_nextn_predict_layers": 1, "hc_count": 1, "mtp_num_experts": 1, "mtp_num_experts_per_tok": 1}
    config, text = PreTrainedConfig(**sizes), PreTrainedConfig(num_attention_heads=1, **sizes)
    config.model_type, config.architectures = (name, ["Other"]) if name.islower() else ("other", [name])
    text.model_type, text.architectures = "nemotron_h" if "Nemotron" in name else "other", ["Other"]
    config.text_config, config.layer_types, config.mtp_config = text, [], sizes
    return SpeculativeConfig.hf_config_override(config).model_type


def test_the_mtp_targets_lead_to_every_kind_of_mtp_layer_that_vllm_has():
    assert set(map(mtp_type_of, MTP_TARGETS)) == set(get_args(MTPModelTypes)) - {"mtp", "gemma4_mtp"}
    assert mtp_type_of("minimax_m2") == "minimax_m2"


@pytest.mark.parametrize(
    ("meant", "typed"),
    [
        ("enable_", "disable_"),
        ("enable_", "disble_"),
        ("enable_", "no_"),
        ("disable_", "enable_"),
        ("disable_", ""),
        ("skip_", ""),
        ("max_", "min_"),
        ("trust_", "no_trust_"),
        ("allowed_", "disallowed_"),
    ],
)
def test_no_suggestion_is_an_options_opposite(meant, typed):
    names = [name for name in OPTIONS if name.startswith(meant)]
    assert names
    assert not [
        name for name in names if f"`{name}`" in suggestion(name.replace(meant, typed, 1), OPTIONS, "-")
    ]


def test_an_option_that_lacks_a_letter_is_still_suggested():
    slips = {name: name[:3] + name[4:] for name in OPTIONS if len(name) > 12}
    assert {name for name, slip in slips.items() if f"`{name}`" not in suggestion(slip, OPTIONS)} == set()
