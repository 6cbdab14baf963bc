"""What the preflight knows of vLLM without importing it. A failure here means that upstream has changed."""

import dataclasses

from vllm.config import SpeculativeConfig
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from configs.checks.vllm_names import ATTENTION_BACKENDS, OPTIONS, SPECULATIVE_KEYS


def test_the_options_are_the_parsers():
    flags = make_arg_parser(FlexibleArgumentParser())._option_string_actions
    names = {flag[2:].replace("-", "_") for flag in flags if flag.startswith("--")}
    assert {name.removeprefix("no_") for name in names} == OPTIONS


def test_the_speculative_keys_are_the_configs():
    assert {field.name for field in dataclasses.fields(SpeculativeConfig)} == SPECULATIVE_KEYS


def test_the_attention_backends_are_the_registrys():
    assert set(AttentionBackendEnum.__members__) == ATTENTION_BACKENDS
