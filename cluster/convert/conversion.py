"""Giving each flag and variable its place in a fleet file, or saying why it has none."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cluster.convert.flags import Flags, read_flags
from cluster.convert.shell import UNKNOWN, Command
from configs.credentials import hidden, is_secret
from configs.errors import UserError
from configs.fleet import Fleet
from configs.loading import validated
from configs.methods import METHODS
from configs.yaml_file import dump_yaml, parse_yaml, spelt

_DROPPED = {
    "host": "pass it to `specfleet serve --host`",
    "port": "pass it to `specfleet serve --port`",
    "api_key": "set SPECFLEET_API_KEY where you serve",
    "hf_token": "set HF_TOKEN where you serve",
    **dict.fromkeys(("scheduler_cls", "worker_cls"), "specfleet supplies its own"),
    **dict.fromkeys(("uds", "api_server_count", "headless"), "specfleet's gateway does the listening"),
    **dict.fromkeys(
        (
            *("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"),
            *("allowed_origins", "allowed_methods", "allowed_headers", "allow_credentials"),
        ),
        "TLS and CORS belong to a proxy in front of the endpoint",
    ),
}
_SPECULATIVE_FLAGS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    # As earlier versions of vLLM spelt them.
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "speculative_draft_tensor_parallel_size": "draft_tensor_parallel_size",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
}
_SERVER_MODULE = re.compile(r"vllm\.entrypoints\..*api_server(\.\w+)?")


@dataclass(frozen=True)
class Conversion:
    fleet: dict[str, Any]
    notes: list[str]
    """What was dropped, moved or changed in meaning. They hold no secret."""


def converted(commands: list[Command]) -> Conversion:
    """One model for each `vllm serve` among the commands."""
    notes: list[str] = []
    exported: dict[str, str] = {}
    models = []
    for command in commands:
        start = _options_start(command.words)
        if start is not None:
            if start > 3:
                notes.append(f"what `{command.words[0]}` is told before vLLM's options is dropped")
            model = _model(read_flags(command.words[start:], notes), notes)
            env = _env(exported | command.env, notes)
            models.append(model | ({"env": env} if env else {}))
        elif command.exports:
            exported |= command.env
        elif not command.words:
            notes += [f"{name} is not exported, so it is left out of `env`" for name in command.env]
        elif command.words[0].startswith("-"):
            flag = command.words[0].partition("=")[0]
            raise UserError(f"{flag} begins a command; put `vllm serve` or a backslash and newline before it")
        else:
            notes.append(f"the command `{command.words[0]:.40}` is ignored")
    if not models:
        raise UserError("found no `vllm serve MODEL ...` or `python -m vllm.entrypoints.openai.api_server`")
    fleet = {"version": 1, "models": models}
    try:
        validated(Fleet, parse_yaml(dump_yaml(fleet), Path("converted")))
    except UserError as error:
        raise UserError(*(re.sub(r"^converted:\d+: ", "", line) for line in error.problems)) from None
    return Conversion(fleet, notes)


def _options_start(words: list[str]) -> int | None:
    for index, word in enumerate(words):
        if _SERVER_MODULE.fullmatch(word):
            return index + 1
        if Path(word).name in ("vllm", "vllm.entrypoints.cli.main") and words[index + 1 :][:1] == ["serve"]:
            return index + 2
    return None


def _model(flags: Flags, notes: list[str]) -> dict[str, Any]:
    for name, value in list(flags.items()):
        flag = f"--{name.replace('_', '-')}"
        if name in _DROPPED or is_secret(name, value):
            shown = f" {value}" if name in ("host", "port") and UNKNOWN not in str(value) else ""
            notes.append(f"{flag}{shown} is dropped; {_DROPPED.get(name, 'it looks like a secret')}")
            del flags[name]
        elif json.dumps(UNKNOWN).strip('"') in json.dumps(value, default=str):
            raise UserError(f"{flag} holds a shell variable or command, which is not run; write its value")
        elif hidden(value) != value:
            notes.append(f"a secret inside {flag} is hidden; write it in yourself")
            flags[name] = hidden(value)
    target = flags.pop("model", None)
    if not isinstance(target, str):
        raise UserError("found no model; put it straight after `vllm serve`, or give --model")
    names = flags.pop("served_model_name", None) or target.lstrip("./~")
    name, *others = names if isinstance(names, list) else [names]
    if others:
        notes.append(f"a model has one name, so {', '.join(map(str, others))} is dropped")
    if names != target and names == target.lstrip("./~"):
        notes.append(f"the model is named {name}, as a name begins with a letter or digit")
    speculation = _speculation(flags, target, notes)
    for path in (target, (speculation or {}).get("drafter")):
        if str(path).startswith("."):
            notes.append(f"{path} will be looked for from the fleet file's folder")
    model = {"name": name, "model": target}
    if "tensor_parallel_size" in flags:
        model["tensor_parallel"] = flags.pop("tensor_parallel_size")
    if flags:
        model["engine"] = flags
    return model if speculation is None else model | {"speculation": speculation}


def _speculation(flags: Flags, target: str, notes: list[str]) -> dict[str, Any] | None:
    given = flags.pop("speculative_config", {})
    if not isinstance(given, dict):
        raise UserError("--speculative-config should be a JSON object; put it in single quotes")
    config = {spelt(str(key)): value for key, value in given.items() if value is not None}
    config |= {key: flags.pop(flag) for flag, key in _SPECULATIVE_FLAGS.items() if flag in flags}
    if not config:
        return None
    drafter = config.pop("model", None)
    if drafter in ("ngram", "[ngram]"):
        config["method"], drafter = "ngram", None
    if str(config.get("method")).endswith("mtp"):  # vLLM has a name for each family's, and they are one.
        config["method"], drafter = "mtp", None if drafter == target else drafter
    speculation = {"method": _method(config, bool(drafter)), "drafter": drafter}
    if k := config.pop("num_speculative_tokens", None):
        speculation["max_k"] = k
        notes.append(f"num_speculative_tokens becomes `max_k`, and K adapts up to it; add `k: {k}` to pin it")
    if config.pop("num_speculative_tokens_per_batch_size", None):
        notes.append("num_speculative_tokens_per_batch_size is dropped; adaptive K takes its place")
    if config.get("draft_sample_method") == "probabilistic":
        speculation["lookup"] = False
        notes.append("`lookup` is turned off, as it would bias probabilistic drafts")
    return {key: value for key, value in speculation.items() if value is not None} | (
        {"engine": config} if config else {}
    )


def _method(config: dict[str, Any], has_drafter: bool) -> Any:
    """The method whose options `config` shares most. They are taken out of it."""
    named = config.pop("method", None)
    ranked = []
    for name, method in METHODS.items():
        if method.vllm_options["method"] == named:
            implied = [key for key, value in method.vllm_options.items() if config.get(key) == value]
            ranked.append((method.needs_drafter == has_drafter, len(implied), name, implied))
    if not ranked:
        return named
    *_, name, implied = max(ranked, key=lambda rank: rank[:2])
    for key in implied:
        del config[key]
    return name


def _env(variables: dict[str, str], notes: list[str]) -> dict[str, str]:
    kept = {}
    for name, value in variables.items():
        if name == "VLLM_API_KEY":
            notes.append(f"{name} is dropped; {_DROPPED['api_key']}")
        elif is_secret(name, value):
            notes.append(f"{name} is dropped, as it looks like a secret; set it where you serve")
        elif name.endswith("_VISIBLE_DEVICES"):
            notes.append(f"{name} is dropped; Ray gives each replica its devices")
        elif UNKNOWN in value:
            notes.append(f"{name} is dropped, as only a shell could expand it; set it where you serve")
        else:
            kept[name] = value
    return kept
