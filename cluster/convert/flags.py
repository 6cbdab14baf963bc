"""Reading the words after `vllm serve` as vLLM's own parser does, without importing it."""

import json
import re
from pathlib import Path
from typing import Any

from cluster.convert.shell import UNKNOWN
from configs.errors import UserError
from configs.yaml_file import parse_yaml, read_yaml, spelt

Flags = dict[str, Any]

SHORT_FLAGS = {
    "ac": "attention_config",
    "asc": "api_server_count",
    "cc": "compilation_config",
    "dc": "diffusion_config",
    "dcp": "decode_context_parallel_size",
    "dp": "data_parallel_size",
    "dpa": "data_parallel_address",
    "dpb": "data_parallel_backend",
    "dpe": "data_parallel_external_lb",
    "dph": "data_parallel_hybrid_lb",
    "dpl": "data_parallel_size_local",
    "dpm": "data_parallel_multi_port_external_lb",
    "dpn": "data_parallel_rank",
    "dpp": "data_parallel_rpc_port",
    "dpr": "data_parallel_start_rank",
    "ep": "enable_expert_parallel",
    "n": "nnodes",
    "pcp": "prefill_context_parallel_size",
    "pp": "pipeline_parallel_size",
    "q": "quantization",
    "r": "node_rank",
    "sc": "speculative_config",
    "tp": "tensor_parallel_size",
}
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=|$)")
_TEXT_FLAGS = ("model", "served_model_name", "chat_template", "revision", "api_key")
_LIST_FLAGS = ("allowed_media_domains", "cudagraph_capture_sizes", "lora_modules")


def read_flags(words: list[str], notes: list[str]) -> Flags:
    """By name, with underscores. Dotted flags are nested, and a `--config` file is read in."""
    positional: list[str] = []
    given: list[tuple[str, list[str]]] = []
    for word in words:
        if level := re.fullmatch(r"-O=?(\d?)", word):
            given.append(("--optimization-level", [level[1]] if level[1] else []))
        elif _FLAG.match(word):
            flag, equals, value = word.partition("=")
            given.append((flag, [value] if equals else []))
        elif word != " ":  # Left by a space after a backslash.
            (given[-1][1] if given else positional).append(word)
    if len(positional) > 1:
        raise UserError("expected one model after `vllm serve`, then options that begin with a dash")
    flags: Flags = {"model": positional[0]} if positional else {}
    for flag, values in given:
        if not flags.get("model") and len(values) == 2 and not any(f == "--model" for f, _ in given):
            flags["model"] = values.pop() if _looks_like_a_model(flag, values[1]) else None
        _set(flags, flag, values, notes)
    flags = {name: value for name, value in flags.items() if value is not None}
    if file := flags.pop("config", None):
        flags = _config_file(str(file)) | flags
        notes.append(f"the options in {file} are written into the fleet file")
    return flags


def _looks_like_a_model(flag: str, word: str) -> bool:
    return "/" in word and not re.search(r"name|key|modules|config", flag)


def _set(flags: Flags, flag: str, values: list[str], notes: list[str]) -> None:
    head, *keys = flag.removesuffix("+").split(".")
    name = spelt(head) if head.startswith("--") else SHORT_FLAGS.get(head[1:])
    if name is None:
        raise UserError(f"vLLM has no option {head}; a long option begins with two dashes")
    if flag.endswith("+"):
        value: Any = ",".join(values).split(",")
    elif not values:
        name, value = name.removeprefix("no_"), not name.startswith("no_")
    else:
        parsed = values if name in _TEXT_FLAGS else [_value(flag, word) for word in values]
        value = parsed[0] if len(parsed) == 1 and name not in _LIST_FLAGS else parsed
    *path, last = name, *keys
    for key in path:
        if not isinstance(flags.setdefault(key, {}), dict):
            raise UserError(f"{flag} sets a key of `{key}`, which is already given a plain value")
        flags = flags[key]
    if flag.endswith("+") and isinstance(flags.get(last), list):
        value = flags[last] + value
    elif isinstance(value, dict) and isinstance(flags.get(last), dict):
        notes.append(f"{flag} is given more than once; its keys are merged")
        value = flags[last] | value
    elif flags.get(last) not in (None, value):
        notes.append(f"{flag} is given more than once; the last is kept")
    flags[last] = value


def _value(flag: str, word: str) -> Any:
    if not word or UNKNOWN in word:
        return word
    if word[0] in "“\u2018":
        raise UserError(f"the value of {flag} is in curly quotes; type straight ones")
    try:
        value = json.loads(word)
        # `1e10` may as well be a name, and vLLM reads a number from its text.
        return word if isinstance(value, float) and not re.fullmatch(r"-?\d+\.\d+", word) else value
    except (ValueError, RecursionError):
        pass
    if word.lstrip().startswith("{") or (flag.endswith("config") and ": " in word):
        data = parse_yaml(word, Path(flag)).data
        if isinstance(data, dict) and any(":" in str(key) for key in data):
            raise UserError(f"the value of {flag} has lost its quotes; put the JSON in single quotes")
        return data
    return {"True": True, "False": False}.get(word, word)


def _config_file(name: str) -> Flags:
    data = read_yaml(Path(name.replace(UNKNOWN, "$...")).expanduser()).data
    if not isinstance(data, dict):
        raise UserError(f"{name}: expected `option: value` lines")
    return {
        spelt(str(key)): _value(str(key), value) if _is_json(value) else value for key, value in data.items()
    }


def _is_json(value: object) -> bool:
    return isinstance(value, str) and bool(re.match(r'{\s*"', value))
