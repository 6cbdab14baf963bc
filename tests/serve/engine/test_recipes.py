"""Every recipe, put to vLLM's own parser and registries."""

import dataclasses
import functools

import pytest
from pydantic import TypeAdapter
from vllm import envs
from vllm.config import SpeculativeConfig
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from cluster.commands.resolve import launches
from cluster.convert.flags import SHORT_FLAGS
from configs.load.catalogue import recipe_names
from serve.engine import arguments

SPECULATIVE_FIELDS = {field.name: field.type for field in dataclasses.fields(SpeculativeConfig)}


@functools.cache
def parser():
    """Building it takes most of a second."""
    return make_arg_parser(arguments._RaisingParser(allow_abbrev=False))


@pytest.mark.parametrize("name", recipe_names())
def test_vllm_accepts_a_recipe(name, monkeypatch):
    monkeypatch.setattr(arguments, "make_arg_parser", lambda _: parser())
    for launch in launches(name):
        assert_accepted(launch, monkeypatch)


def assert_accepted(launch, monkeypatch):
    args = arguments.parse_options(launch.options)
    assert args.speculative_config["num_speculative_tokens"] >= 1
    for key, value in args.speculative_config.items():
        if key == "attention_backend":
            assert value in AttentionBackendEnum.__members__
        else:
            TypeAdapter(SPECULATIVE_FIELDS[key]).validate_python(value)
    assert args.attention_backend in (None, *AttentionBackendEnum.__members__)
    assert not args.reasoning_parser or ReasoningParserManager.get_reasoning_parser(args.reasoning_parser)
    assert not args.tool_call_parser or ToolParserManager.get_tool_parser(args.tool_call_parser)
    for variable, value in launch.env.items():
        if variable.startswith("VLLM_"):
            monkeypatch.setenv(variable, value)
            envs.environment_variables[
                variable
            ]()  # Raises on an unknown name, or a value not among its choices.


def test_convert_knows_every_short_flag():
    actions = parser()._option_string_actions
    short = {flag[1:]: action.dest for flag, action in actions.items() if not flag.startswith("--")}
    assert {flag: name for flag, name in short.items() if flag != "h"} == SHORT_FLAGS
