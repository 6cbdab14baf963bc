"""Giving each flag and variable its place in a fleet file, or saying why it has none."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cluster.convert.flags import Flags, read_flags
from cluster.convert.script import Script
from cluster.convert.shell import UNKNOWN
from configs.checks import options, server_options
from configs.checks.setup import Setup
from configs.errors import UserError
from configs.files.validation import validated
from configs.files.yaml_file import dump_yaml, parse_yaml, spelt
from configs.schema.credentials import hidden, is_secret
from configs.schema.fleet import Fleet
from configs.schema.methods import METHODS

_KEY_CURE = "the fleet asks for no key until you set SPECFLEET_API_KEY where you serve"
_NEEDS_SHELL = "a shell variable or command, a `~` or a wildcard; write its value"
_DEVICES_CURE = "Ray gives each replica its devices"
_DROPPED = {
    **server_options.UNUSED,
    "host": "pass it to `specfleet serve --host`",
    "port": "pass it to `specfleet serve --port`",
    "uds": "the fleet listens on a port, which any user of the host can reach, so set SPECFLEET_API_KEY",
    "api_key": _KEY_CURE,
    "hf_token": "set HF_TOKEN where you serve",
    "device_ids": _DEVICES_CURE,
    **dict.fromkeys(("scheduler_cls", "worker_cls"), "specfleet supplies its own"),
    **dict.fromkeys(
        ("headless", "h11_max_header_count", "h11_max_incomplete_event_size"),
        "specfleet's gateway does the listening, within its own limits",
    ),
    **dict.fromkeys(
        ("ssl_keyfile", "ssl_certfile", "enable_ssl_refresh"),
        "the fleet speaks plain HTTP until you pass `specfleet serve --tls-cert --tls-key`",
    ),
    **dict.fromkeys(
        ("ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"),
        "the fleet checks no client's certificate, and chooses its own ciphers; put a proxy in front",
    ),
    **dict.fromkeys(
        ("allowed_origins", "allowed_methods", "allowed_headers", "allow_credentials"),
        "web pages are refused until you pass `specfleet serve --allow-origin`",
    ),
    "root_path": "the routes are at `/`, so have your proxy remove the prefix",
}
_SWITCH = re.compile(r"(enable|disable)_(?!access_log_for).*|.*_lb|headless|allow_credentials|tokens_only")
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
_OF_THE_DRAFTER = ("revision", "code_revision", "quantization")
_HOST_FOLDER = re.compile(r"\w*(PATH|HOME|DIR|CACHE|ROOT)")


@dataclass(frozen=True)
class Conversion:
    fleet: dict[str, Any]
    notes: list[str]
    """What was dropped, moved or changed in meaning. They hold no secret."""


def converted(text: str) -> Conversion:
    """One model for each `vllm serve` in the script."""
    script = Script.read(text)
    if not script.servers:
        raise UserError(
            "found no `vllm serve MODEL ...` or `python -m vllm.entrypoints.openai.api_server`; "
            "to read a script, use `specfleet convert < FILE`"
        )
    notes = script.notes
    given = [(read_flags(server, notes), server.env) for server in script.servers]
    secrets = {word for flags, env in given for word in _secrets(flags | env)}
    models = []
    for flags, variables in given:
        model, env = _model(flags, notes), _env(variables, secrets, notes)
        models.append(model | ({"env": env} if env else {}))
    fleet = {"version": 1, "models": models}
    try:
        valid = validated(Fleet, parse_yaml(dump_yaml(fleet), Path("converted")))
    except UserError as error:
        raise UserError(*(re.sub(r"^converted:\d+: ", "", line) for line in error.problems)) from None
    if unknown := [finding.text for model in valid.models for finding in options.names(Setup(model))]:
        raise UserError(*unknown)
    return Conversion(fleet, list(dict.fromkeys(notes)))


def _secrets(given: dict[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        if is_secret(name, value):
            yield from map(str, value if isinstance(value, list) else [value])


def _model(flags: Flags, notes: list[str]) -> dict[str, Any]:
    for name, value in list(flags.items()):
        flag = f"--{name.replace('_', '-')}"
        is_dropped = name in _DROPPED and (not _SWITCH.fullmatch(name) or isinstance(value, bool))
        if is_dropped or is_secret(name, value):
            shown = f" {value}" if name in ("host", "port") and UNKNOWN not in str(value) else ""
            notes.append(f"{flag}{shown} is dropped; {_DROPPED.get(name, 'it looks like a secret')}")
            del flags[name]
        elif json.dumps(UNKNOWN).strip('"') in json.dumps(value, default=str):
            raise UserError(f"{flag} holds {_NEEDS_SHELL}")
        elif hidden(value) != value:
            notes.append(f"a secret inside {flag} is hidden; write it in yourself")
            flags[name] = hidden(value)
    target = flags.pop("model", None)
    if not isinstance(target, str):
        raise UserError("found no model; put it straight after `vllm serve`, or give --model")
    names = flags.pop("served_model_name", None) or target.lstrip("./~")
    name, *others = names if isinstance(names, list) else [names]
    if names != target and name == target.lstrip("./~"):
        notes.append(f"the model is named {name}, as a name begins with a letter or digit")
    speculation = _speculation(flags, target, notes)
    for path in (target, (speculation or {}).get("drafter")):
        if str(path).startswith("."):
            notes.append(f"{path} will be looked for from the fleet file's folder")
    model = {"name": name, **({"aliases": others} if others else {}), "model": target}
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
    if str(config.get("method")).endswith("mtp"):  # vLLM's per-family MTP names are one method.
        is_gemma = re.search(r"gemma|assistant/?$", f"{config['method']} {target} {drafter}", re.IGNORECASE)
        if drafter not in (None, target) and not is_gemma:
            notes.append(f"the drafter {drafter} is dropped; `mtp` uses the target's own MTP layers")
            config = {key: value for key, value in config.items() if key not in _OF_THE_DRAFTER}
        config["method"], drafter = "mtp", drafter if is_gemma and drafter != target else None
    if config.get("method") == "dspark" and drafter == target:
        drafter = None
    if given_bound := config.get("prompt_lookup_min") or config.get("prompt_lookup_max"):  # As vLLM does.
        config = {"prompt_lookup_min": given_bound, "prompt_lookup_max": given_bound} | config
    speculation = {"method": _method(config, bool(drafter)), "drafter": drafter}
    if (k := config.pop("num_speculative_tokens", None)) is not None:
        speculation["max_k"] = k
        notes.append(f"num_speculative_tokens becomes `max_k`, and K adapts up to it; add `k: {k}` to pin it")
    if config.pop("num_speculative_tokens_per_batch_size", None):
        notes.append("num_speculative_tokens_per_batch_size is dropped; adaptive K takes its place")
    return {key: value for key, value in speculation.items() if value is not None} | (
        {"engine": config} if config else {}
    )


def _method(config: dict[str, Any], has_drafter: bool) -> Any:
    """Picks the method whose options best match `config`, and removes those options from it."""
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


def _env(variables: dict[str, str], secrets: set[str], notes: list[str]) -> dict[str, str]:
    kept = {}
    for name, value in variables.items():
        if name in ("VLLM_API_KEY", "SPECFLEET_API_KEY"):
            notes.append(f"{name} is dropped; {_KEY_CURE}")
        elif is_secret(name, value) or any(_gives_away(value, secret) for secret in secrets):
            notes.append(f"{name} is dropped, as it looks like a secret; set it where you serve")
        elif name.endswith("_VISIBLE_DEVICES"):
            notes.append(f"{name} is dropped; {_DEVICES_CURE}")
        elif UNKNOWN not in value:
            kept[name] = value
        elif _HOST_FOLDER.fullmatch(name):
            notes.append(f"{name} is dropped, as its folders depend on the host; set it where you serve")
        else:
            raise UserError(f"{name} holds {_NEEDS_SHELL}")
    return kept


def _gives_away(value: str, secret: str) -> bool:
    """Whether a value leaks a secret, as after `export K=...; vllm serve --api-key $K`."""
    shorter, longer = sorted((value, secret), key=len)
    return (len(shorter) >= 8 and shorter in longer) or (
        len(secret) >= 4 and secret in re.split("[ =]", value)
    )
