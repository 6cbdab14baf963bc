"""Reading the words after `vllm serve` as vLLM's own parser does, without importing it."""

import json
import os
import re
from pathlib import Path
from typing import Any

from cluster.convert.script import ServeCommand
from cluster.convert.shell import UNKNOWN
from configs.errors import UserError
from configs.files.yaml_file import parse_yaml, read_yaml, spelt
from configs.models.memory import parse_size
from configs.schema.vllm_names import OPTIONS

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
LIST_FLAGS = (
    *("allowed_media_domains", "api_key", "collect_detailed_traces", "cpu_offload_params"),
    *("cudagraph_capture_sizes", "ignore_patterns", "kv_cache_dtype_skip_layers", "logits_processors"),
    *("lora_modules", "lora_target_modules", "numa_bind_cpus", "numa_bind_nodes", "offload_params"),
    *("served_model_name", "sleep_preserve_parameter_names"),
)
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=|$)")
_TEXT_FLAG = re.compile(r"model|served_model_name|chat_template|\w*revision|api_key|hf_token")
_READS_HOME = ("model", "spec_model", "speculative_model", "config")


def read_flags(server: ServeCommand, notes: list[str]) -> Flags:
    """By name, with underscores. Dotted flags are nested, and a `--config` file is read in."""
    positional: list[str] = []
    given: list[tuple[str, list[str]]] = []
    for word in server.arguments:
        if level := re.fullmatch(r"-O=?(\d?)", word):
            given.append(("--optimization-level", [level[1]] if level[1] else []))
        elif _FLAG.match(word):
            flag, equals, value = word.partition("=")
            given.append((flag, [value] if equals else []))
        else:
            (given[-1][1] if given else positional).append(word)
    if len(positional) > 1:
        fix = "write out any shell variable or command" if UNKNOWN in positional[1] else "check the dashes"
        raise UserError(f"expected one model after `vllm serve`, then options; {fix}")
    dotted = {_name(flag) for flag, _ in given if "." in flag}
    flags: Flags = {}
    if positional:
        _set(flags, "--model", positional, notes)
    for flag, values in given:
        name = _name(flag)
        if name in dotted and "." not in flag:
            raise UserError(
                f"{flag} is given whole and by dotted keys, and vLLM drops the whole; use one form"
            )
        if name not in LIST_FLAGS and len(values) == 2 and "model" not in flags and "/" in values[1]:
            _set(flags, "--model", [values.pop()], notes)
        if len(values) > 1 and UNKNOWN in values[-1]:
            raise UserError(
                f"a shell variable or command follows {flag}; write out what it holds, or delete it"
            )
        if len(values) > 1 and name not in LIST_FLAGS:
            raise UserError(
                f"{flag} takes one value, and {len(values)} follow it; check the quotes and dashes"
            )
        _set(flags, flag, values, notes)
    if file := flags.pop("config", None):
        flags = _config_file(str(file), server.after_cd) | flags
        notes.append(f"the options in {file} are written into the fleet file")
    return flags


def _name(flag: str) -> str:
    """The option's full name. vLLM accepts any unambiguous prefix."""
    head = flag.removesuffix("+").partition(".")[0]
    name = spelt(head) if head.startswith("--") else SHORT_FLAGS.get(head[1:])
    if name is None:
        raise UserError(f"vLLM has no option {head}; a long option begins with two dashes")
    longer = [option for option in OPTIONS if option.startswith(name)]
    return longer[0] if len(longer) == 1 else name


def _set(flags: Flags, flag: str, values: list[str], notes: list[str]) -> None:
    name, keys = _name(flag), flag.removesuffix("+").split(".")[1:]
    if [name, *keys][-1] in _READS_HOME:
        values = [re.sub(f"^{UNKNOWN}~", "~", word) for word in values]
    if flag.endswith("+"):
        value: Any = ",".join(values).split(",")
    elif not values:
        name, value = name.removeprefix("no_"), not name.startswith("no_")
    else:
        parsed = values if _TEXT_FLAG.fullmatch(name) else [_value(flag, word) for word in values]
        value = parsed if name in LIST_FLAGS else parsed[0]
    *path, last = name, *keys
    for key in path:
        if not isinstance(flags.setdefault(key, {}), dict):
            raise UserError(f"{flag} sets a key of `{key}`, which is already given a plain value")
        flags = flags[key]
    if keys and isinstance(value, list) and isinstance(flags.get(last), list):
        value = flags[last] + value
    elif last in flags and (name == "middleware" or (keys and isinstance(value, dict))):
        raise UserError(f"{flag} is given more than once, and a fleet file holds one; join them into one")
    elif UNKNOWN in str(flags.get(last)):
        raise UserError(f"{flag} holds a shell variable or command, and is given again; keep the last")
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
        if "." in flag and (size := parse_size(word)) and word[-1].isalpha():
            return size
    if word.lstrip().startswith("{") or (flag.endswith("config") and ": " in word):
        data = parse_yaml(word, Path(flag)).data
        if isinstance(data, dict) and any(":" in str(key) for key in data):
            raise UserError(f"the value of {flag} has lost its quotes; put the JSON in single quotes")
        return data
    return {"True": True, "False": False}.get(word, word)


def _config_file(name: str, after_cd: bool) -> Flags:
    if UNKNOWN in name or (after_cd and not name.startswith(("/", "~"))):
        raise UserError("only a shell could find the file after --config; write its full path")
    data = read_yaml(Path(os.path.expanduser(name))).data  # noqa: PTH111 (Path's raises for an unknown user)
    if not isinstance(data, dict):
        raise UserError(f"{name}: expected `option: value` lines")
    return {
        _name(f"--{key}") + "".join(str(key).partition(".")[1:]): (
            _value(str(key), value) if _is_json(value) else value
        )
        for key, value in data.items()
    }


def _is_json(value: object) -> bool:
    return isinstance(value, str) and bool(re.match(r'{\s*"', value))
