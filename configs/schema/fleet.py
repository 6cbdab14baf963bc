"""The fleet file's schema. `docs/fleet-file.md` describes each key."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetPydanticSchema,
    JsonValue,
    PlainSerializer,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic_core import InitErrorDetails, core_schema

from configs.errors import UserError
from configs.files.section import Section, underscored
from configs.schema.methods import METHODS, NATIVE, WHOLE_MODEL
from configs.schema.policy import Policy, resolve_policy

K = int | Literal["adaptive"]
Mistake = tuple[tuple[str | int, ...], str]
"""The key at fault, and the cause with its fix."""
K_LIMIT = 32
DEFAULT_MAX_K = 7
QUEUE_LIMIT = 8192

RAY_ACCELERATOR_TYPES = {"MI355X": "AMD-Instinct-MI355X-OAM", "MI300X": "AMD-Instinct-MI300X-OAM"}
ACCELERATORS = ("cpu", "gpu", *RAY_ACCELERATOR_TYPES)
SIBLINGS = {"MI350X": "MI355X", "MI325X": "MI300X"}
"""Each runs the same kernels as its sibling, has at least its memory, and is served as one."""

_METHOD_ALIASES = {alias: name for name, method in METHODS.items() for alias in method.aliases}
_K_SCHEMA = {
    "anyOf": [{"type": "integer", "minimum": 0, "maximum": K_LIMIT}, {"enum": ["adaptive", "off", False]}]
}
_ENV_SCHEMA = {"type": ["string", "number", "boolean"]}

_SET_ELSEWHERE = {
    "model": "use the model's `model`",
    "served_model_name": "use the model's `name` and `aliases`",
    "tensor_parallel_size": "use the model's `tensor_parallel`",
    "speculative_config": "use the model's `speculation`",
    **dict.fromkeys(("spec_method", "spec_model", "spec_tokens"), "use the model's `speculation`"),
    "host": "use `specfleet serve --host`",
    "port": "use `specfleet serve --port`",
    "api_key": "set SPECFLEET_API_KEY",
    "scheduler_cls": "remove it",
    "worker_cls": "remove it",
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile"), "for TLS, use `specfleet serve --tls-cert --tls-key`"),
    **dict.fromkeys(
        ("allowed_origins", "allowed_methods", "allowed_headers"),
        "for CORS, use `specfleet serve --allow-origin`",
    ),
}
_POOL_SET_ELSEWHERE = _SET_ELSEWHERE | {
    "model": "use `drafter`",
    "tensor_parallel_size": "use the pool's `tensor_parallel`",
    "worker_extension_cls": "remove it",
}
_DRAFTER_SET_ELSEWHERE = {
    "model": "use `drafter`",
    "method": "use `method`",
    "num_speculative_tokens": "use `max_k`",
    "num_speculative_tokens_per_batch_size": "use `k`",
    "tensor_parallel_size": "a drafter is split as its target is, or by its pool's `tensor_parallel`",
}


def parse_k(value: object) -> K:
    """Read K as people write it: a number, `adaptive` or `off` (which YAML reads as false)."""
    word = str(value).strip().lower()
    if word == "adaptive":
        return "adaptive"
    if word in ("off", "false"):
        return 0
    if re.fullmatch(r"[0-9]{1,6}", word):
        return int(word)
    raise ValueError(f"K must be a whole number, `adaptive` or `off`, not {value!r}")


def _one_of(names: Iterable[str], aliases: Mapping[str, str] | None = None) -> GetPydanticSchema:
    """One of `names`, however it is cased and divided."""

    def bare(name: str) -> str:
        return re.sub(r"[-_ ]", "", name.lower())

    listed = list(names)
    by_bare_name = {bare(spelling): name for spelling, name in (aliases or {}).items()}
    by_bare_name |= {bare(name): name for name in listed}

    def canonical(value: str) -> str:
        if bare(value) not in by_bare_name:
            raise ValueError(f"{value!r} is not supported; use one of {', '.join(listed)}")
        return by_bare_name[bare(value)]

    return GetPydanticSchema(
        lambda source, handler: core_schema.no_info_after_validator_function(canonical, handler(source)),
        lambda *_: {"type": "string", "enum": listed},
    )


def _refuse(mistakes: Iterable[Mistake]) -> None:
    """Raises all the mistakes in one error, each at its own key."""
    details = [
        InitErrorDetails(type="value_error", loc=key, input=None, ctx={"error": ValueError(text)})
        for key, text in mistakes
    ]
    if details:
        raise ValidationError.from_exception_data("fleet", details)


def _vllm_options(set_elsewhere: Mapping[str, str]) -> AfterValidator:
    def checked(options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        options = underscored(options)
        fixes = {key: set_elsewhere.get(key.partition(".")[0]) for key in options}
        _refuse(((key,), f"`{key}` cannot be set here; {fix}") for key, fix in fixes.items() if fix)
        return options

    return AfterValidator(checked)


def _locate_checkpoint(name: str, info: ValidationInfo) -> str:
    """Make a folder absolute, from the fleet file's own folder. Leave a hub name alone."""
    try:
        path = Path((info.context or {}).get("folder", "."), Path(name).expanduser())
        if name.startswith(("~", ".", "/")) or path.is_dir():
            return str(path.resolve())
    except (OSError, RuntimeError) as error:  # Such as `~` before a user that does not exist.
        raise ValueError(f"{name!r} cannot be found ({error}); give the folder's full path") from None
    return name


def _named_policy(value: object, info: ValidationInfo) -> object:
    if isinstance(value, dict):
        return {"version": 1} | value
    if not isinstance(value, str):
        return value or None
    try:
        return resolve_policy(value, Path((info.context or {}).get("folder", ".")))
    except UserError as error:
        raise ValueError("; ".join(error.problems)) from None


def _env_text(value: object) -> object:
    if isinstance(value, bool):
        return str(int(value))
    return str(value) if isinstance(value, int | float) else value


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, found {str(value).lower()}")
    return value


Checkpoint = Annotated[str, Field(min_length=1, max_length=255), AfterValidator(_locate_checkpoint)]
Environment = dict[str, Annotated[str, BeforeValidator(_env_text), WithJsonSchema(_ENV_SCHEMA)]]
Count = Annotated[int, Field(ge=1), BeforeValidator(_no_boolean)]
Autoscale = Annotated[
    Policy | None,
    BeforeValidator(_named_policy),
    PlainSerializer(lambda policy: policy and policy.model_dump(mode="json", exclude_unset=True)),
]


class PoolSettings(Section):
    """Where a separate drafter runs. Models that agree on this and on the drafter share one pool."""

    accelerator: Annotated[str, _one_of(ACCELERATORS, SIBLINGS)] | None = None
    """If left out, the target's."""
    tensor_parallel: Count = 1
    """How many devices on one host share each layer of the drafter."""
    replicas: Annotated[Count, Field(le=1024)] = 1
    """Each serves any number of targets."""
    autoscale: Autoscale = None
    """A policy, in place of `replicas`. The pool then follows its own load."""
    engine: Annotated[dict[str, JsonValue], _vllm_options(_POOL_SET_ELSEWHERE)] = {}
    """Any `vllm serve` option, for the pool's engine."""
    env: Environment = {}
    """Environment variables for the pool's engine."""

    @model_validator(mode="after")
    def _counted_once(self) -> Self:
        if self.autoscale and self.replicas > 1:
            _refuse([(("replicas",), "`autoscale` sets the number of replicas; remove one of the two")])
        return self


def _locate_folder(name: str, info: ValidationInfo) -> str:
    return _locate_checkpoint(name if name.startswith(("~", "/")) else f"./{name}", info)


class Learning(Section):
    """Keeps a sample of traffic, and tunes the drafter on it."""

    dir: Annotated[str, Field(min_length=1, max_length=255), AfterValidator(_locate_folder)]
    """The folder for that text and for tuned drafters. The model's hosts must share it."""
    every_hours: Annotated[int, Field(ge=0, le=24 * 365), BeforeValidator(_no_boolean)] = 6
    """The least time between rounds. With 0, only `specfleet learn` starts one."""
    keep_days: Annotated[Count, Field(le=365)] = 7
    """When text is deleted."""
    max_mib: Annotated[Count, Field(le=1 << 16)] = 256
    """The most text to keep. The oldest goes first."""


class Speculation(Section):
    """How a model's tokens are drafted."""

    drafter: Checkpoint | None = None
    """The drafter's hub name or folder. Native MTP, ngram and a target's own DSpark layers have none."""
    method: Annotated[str, _one_of(METHODS, _METHOD_ALIASES)] = Field(
        default_factory=lambda given: WHOLE_MODEL if given.get("drafter") else NATIVE
    )
    """The drafting method. If left out, it is read from the checkpoints."""
    placement: Annotated[str, _one_of(["colocated", "separate"])] = "colocated"
    """Where the drafter runs: on the target's devices, or in a pool on devices of its own."""
    pool: PoolSettings | None = None
    """The pool of a separate drafter. If left out, one replica on one device of the target's kind."""
    k: Annotated[K, BeforeValidator(parse_k), WithJsonSchema(_K_SCHEMA)] = "adaptive"
    """Draft tokens per step: a number, `adaptive` or `off`."""
    max_k: Annotated[int, Field(ge=1, le=K_LIMIT), BeforeValidator(_no_boolean)] = Field(
        default_factory=lambda given: max(DEFAULT_MAX_K, given["k"] if given["k"] != "adaptive" else 0)
    )
    """The longest draft. If left out, what the drafter's block holds, or else 7, or `k` if that is larger."""
    lookup: bool = True
    """Whether repeated text may be looked up in place of the drafter's draft, while K is adaptive."""
    memory: bool = Field(default=False, exclude_if=lambda is_on: not is_on)
    """Whether a key's earlier answers may draft for it, while K is adaptive. They are kept in RAM."""
    learn: Learning | None = Field(default=None, exclude_if=lambda settings: not settings)
    """Leave it out to keep no text on disk."""
    engine: Annotated[dict[str, JsonValue], _vllm_options(_DRAFTER_SET_ELSEWHERE)] = {}
    """Further keys for vLLM's `--speculative-config`."""

    @property
    def names_method(self) -> bool:
        """If not, `method` is a guess, until `resolution.resolved` has read the checkpoints."""
        return "method" in self.model_fields_set

    @property
    def is_separate(self) -> bool:
        return self.placement == "separate"

    @property
    def in_target(self) -> bool:
        """Whether the drafting layers are in the target's own checkpoint."""
        return self.drafter is None and METHODS[self.method].may_be_in_target

    @property
    def looks_up(self) -> bool:
        """Whether repeats may stand in for the drafter. For ngram, lookup is the method itself."""
        return self.lookup and (self.drafter is not None or self.in_target)

    @model_serializer(mode="wrap")
    def _without_guesses(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omits a guessed `method` and `max_k`, so that they still count as unset when read back."""
        guesses = {"method", "max_k"} - self.model_fields_set
        return {key: value for key, value in serialize(self).items() if key not in guesses}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _refuse(self._conflicts())
        return self

    def _conflicts(self) -> Iterator[Mistake]:
        method = METHODS[self.method]
        if method.needs_drafter and self.drafter is None and not self.in_target:
            yield ("method",), f"method {self.method} needs a `drafter`: a hub name or a folder"
        if not method.needs_drafter and self.drafter is not None:
            fix = f"remove {self.drafter!r}, or leave `method` out to have it read from the drafter"
            yield ("method",), f"method {self.method} uses no `drafter`; {fix}"
        if self.is_separate and method.stays_colocated:
            yield ("placement",), f"'separate' is not supported: {method.stays_colocated}; use `colocated`"
        if self.pool and not self.is_separate:
            yield ("pool",), "a colocated drafter has no pool; set `placement: separate`, or remove this"
        if self.learn and (self.is_separate or self.drafter is None):
            yield ("learn",), "only a `drafter` that runs beside its target can be tuned; remove this"
        trims = is_true(self.engine.get("enable_adaptive_verification"))
        is_guessed = "method" not in self.model_fields_set
        if trims and (self.is_separate or not (is_guessed or method.reads_hidden_states)):
            text = "only a head beside its target tells vLLM which tokens to trim; remove this"
            yield ("engine", "enable_adaptive_verification"), text
        if self.is_separate and self.engine.get("draft_sample_method") == "probabilistic":
            yield (
                ("engine", "draft_sample_method"),
                "a pool measures whether to sample its drafts; remove this",
            )
        if self.k != "adaptive" and self.k > K_LIMIT:
            yield ("k",), f"k is {self.k}, above the limit of {K_LIMIT}; lower it"
        elif self.k != "adaptive" and self.k > self.max_k:
            yield ("k",), f"k is {self.k}, above max_k {self.max_k}; lower k or raise max_k"


def _printable(name: str) -> str:
    if not re.fullmatch(r"\w[\w.:/@+ -]{0,127}", name):
        raise ValueError(f"{name!r} must be 1 to 128 letters, digits or `_.:/@+-`, a letter or digit first")
    return name


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value or []


Name = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_printable)]


class Model(Section):
    """A target, and how it is served."""

    extendable = True

    name: Name
    """What clients pass as `model`."""
    aliases: Annotated[list[Name], BeforeValidator(_listed)] = Field(
        default=[], exclude_if=lambda names: not names
    )
    """Further names that clients may pass."""
    model: Checkpoint
    """The target's hub name or folder."""
    accelerator: Annotated[str, _one_of(ACCELERATORS, SIBLINGS)] | None = None
    """What it runs on; `gpu` is any GPU. If left out, whatever the installed vLLM is built for."""
    tensor_parallel: Count = 1
    """How many devices on one host share each layer."""
    engine: Annotated[dict[str, JsonValue], _vllm_options(_SET_ELSEWHERE)] = {}
    """Any `vllm serve` option, without its dashes."""
    env: Environment = {}
    """Environment variables for the engine."""
    speculation: Speculation | None = None
    """Leave it out for none. `{}` uses the target's own MTP layers."""
    autoscale: Autoscale = None
    """A shipped policy's name, a policy file, or a policy's keys. Leave it out for one replica."""
    max_queue: Annotated[int, Field(ge=0, le=QUEUE_LIMIT), BeforeValidator(_no_boolean)] | None = None
    """How many sequences may wait at a replica, beyond its batch. If left out, two batches, or 64."""
    frozen_after_s: Annotated[Count, Field(le=86_400)] = 30
    """An engine that has work, and neither steps nor computes for this long, is replaced."""

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.aliases]))

    @property
    def adapters(self) -> dict[str, str]:
        """The path of each LoRA adapter, by its name. vLLM's parser refuses malformed entries."""
        given = self.engine.get("lora_modules")
        entries = map(_adapter_fields, given if isinstance(given, list) else [given])
        named = (each for each in entries if isinstance(each, dict) and "name" in each)
        return {str(each["name"]): str(each.get("path") or "") for each in named}

    @property
    def on_cpu(self) -> bool:
        return self.accelerator == "cpu"

    @property
    def min_replicas(self) -> int:
        return self.autoscale.min_replicas if self.autoscale else 1

    @property
    def checkpoints(self) -> tuple[str, ...]:
        """The target, then its drafter if it has one."""
        drafter = self.speculation and self.speculation.drafter
        return (self.model, drafter) if drafter else (self.model,)

    @property
    def gpus(self) -> int:
        """How many GPUs one replica takes."""
        if self.on_cpu:
            return 0
        return (
            self.tensor_parallel * self.degree("pipeline_parallel_size") * self.degree("data_parallel_size")
        )

    def degree(self, option: str) -> int:
        value = str(self.engine.get(option))
        return int(value) if value.isdecimal() and len(value) < 7 else 1

    @model_validator(mode="after")
    def _one_scheduler_sets_k(self) -> Self:
        if self.speculation and self.degree("data_parallel_size") > 1:
            text = "data-parallel ranks cannot agree on K; remove data_parallel_size or speculation"
            _refuse([(("engine", "data_parallel_size"), text)])
        return self


def _adapter_fields(entry: JsonValue) -> object:
    if not isinstance(entry, str):
        return entry
    if "=" in entry and "," not in entry:
        return dict(zip(("name", "path"), entry.split("=", 1), strict=True))
    try:
        return json.loads(entry)
    except (ValueError, RecursionError):
        return None


def is_true(option: object) -> bool:
    """Whether an engine option is switched on, however the file spells that."""
    return str(option).lower() in ("true", "1")


class Fleet(Section):
    """The models that specfleet serves behind one endpoint."""

    extendable = True

    version: Annotated[Count, WithJsonSchema({"const": 1})] = 1
    """The version of this format."""
    models: list[Model] = Field(min_length=1)
    """Each with a name of its own."""

    @field_validator("version")
    @classmethod
    def _readable(cls, version: int) -> int:
        if version != 1:
            raise ValueError(f"this specfleet reads version 1, not {version}; upgrade specfleet")
        return version

    @field_validator("models")
    @classmethod
    def _distinct(cls, models: list[Model]) -> list[Model]:
        counts = Counter(name for model in models for name in model.names)
        repeated = [name for name, count in counts.items() if count > 1]
        _refuse(((), f"two models are named {name!r}; rename one") for name in repeated)
        return models

    def defaulting_to(self, accelerator: str) -> "Fleet":
        """This fleet, with `accelerator` for each model that names none."""
        models = [
            model.model_copy(update={"accelerator": model.accelerator or accelerator})
            for model in self.models
        ]
        return self.model_copy(update={"models": models})
