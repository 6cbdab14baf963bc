"""Parses an engine's options with the parser of `vllm serve`."""

import argparse
from collections.abc import Mapping
from typing import NoReturn

from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from configs.errors import UserError
from configs.files.section import suggestion
from serve.engine.options import command_line


class _RaisingParser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"vLLM refuses `engine`: {message}")


def parse_options(options: Mapping[str, object]) -> argparse.Namespace:
    parser = make_arg_parser(_RaisingParser(allow_abbrev=False))
    flags = parser._option_string_actions
    known = {flag.lstrip("-").replace("-", "_") for flag in flags}
    for key in options:
        if key.partition(".")[0] not in known:
            raise UserError(
                f"vLLM has no option `{key}`; {suggestion(key, known, 'see `vllm serve --help`')}"
            )
    # Some switches have no `--no-` form, and are off unless given.
    words = [word for word in command_line(options) if word in flags or not word.startswith("--no-")]
    args: argparse.Namespace = parser.parse_args(words)
    validate_parsed_serve_args(args)
    return args


def import_parser_plugins(args: argparse.Namespace) -> None:
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
