"""The policy file's schema: how many replicas a model may have, and the latency that they should hold."""

import re
from datetime import time
from pathlib import Path
from typing import Annotated, Literal, Self, get_args
from zoneinfo import ZoneInfo, available_timezones

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator, model_validator

from configs.errors import UserError
from configs.files.section import Section, suggestion
from configs.files.validation import validated
from configs.files.yaml_file import read_yaml

SHIPPED = Path(__file__).parents[2] / "autoscale" / "policies"
MAX_REPLICAS = 100_000
MAX_WINDOWS = 64

Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
DAYS: tuple[Day, ...] = get_args(Day)
_DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_CLOCK = r"^(([01]?\d|2[0-3]):[0-5]\d|24:00)$"


def _day(value: object) -> object:
    word = str(value).strip().lower()
    return word[:3] if len(word) >= 3 and any(name.startswith(word) for name in _DAY_NAMES) else value


def _time_of_day(value: object) -> time:
    text = str(value).strip()
    text = text.removesuffix(":00") if text.count(":") == 2 else text
    if not re.match(_CLOCK, text):
        raise ValueError(f"expected a time on the 24-hour clock, such as 08:30; found {value!r:.60}")
    hour, minute = map(int, text.split(":"))
    return time(hour % 24, minute)


# As text, `true` is no number.
_NO_BOOLEAN = BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)
_Whole = Annotated[int, Field(ge=0), _NO_BOOLEAN]
_Positive = Annotated[int, Field(ge=1, le=MAX_REPLICAS), _NO_BOOLEAN]
_Target = Annotated[float, Field(gt=0, allow_inf_nan=False), _NO_BOOLEAN]
_Delay = Annotated[float, Field(ge=0, allow_inf_nan=False), _NO_BOOLEAN]
_Start = Annotated[float, Field(ge=0, le=86_400), _NO_BOOLEAN]
_Share = Annotated[float, Field(ge=0, le=0.9), _NO_BOOLEAN]
_Factor = Annotated[float, Field(ge=1, le=10), _NO_BOOLEAN]
_Time = Annotated[time, BeforeValidator(_time_of_day), WithJsonSchema({"type": "string", "pattern": _CLOCK})]


class Window(Section):
    """Hours of the week with a higher minimum."""

    days: tuple[Annotated[Day, BeforeValidator(_day)], ...] = Field(
        DAYS, min_length=1, description="The days on which it starts."
    )
    start: _Time = Field(description="When the replicas should be ready.")
    end: _Time = Field(description="If it is not after the start, it is on the next day.")
    min_replicas: _Positive = Field(description="The fewest replicas meanwhile.")


class Policy(Section):
    version: _Positive = Field(description="The format's version.", json_schema_extra={"const": 1})
    min_replicas: _Whole = Field(description="The fewest replicas.")
    max_replicas: _Positive = Field(description="The most replicas.")
    first_token_ms: _Target = Field(1000, description="The target for the time to a first token.")
    per_token_ms: _Target = Field(50, description="The target for the time between tokens.")
    scale_up_delay_s: _Delay = Field(30, description="How long too few replicas are borne.")
    scale_down_delay_s: _Delay = Field(300, description="How long a spare replica is kept.")
    replica_start_s: _Start = Field(180, description="How long a replica takes to start.")
    latency_headroom: _Share = Field(0.3, description="How far below the target the mean latency is held.")
    load_headroom: _Share = Field(0.1, description="The share of capacity that is kept free.")
    burst_factor: _Factor = Field(1, description="Keep capacity for this many times the usual load.")
    priority: Annotated[int, _NO_BOOLEAN] = Field(0, description="On a full cluster, the higher one wins.")
    schedule: tuple[Window, ...] = Field((), max_length=MAX_WINDOWS, description="Scheduled minimums.")
    timezone: str = Field("UTC", description="The schedule's, such as Europe/Paris.")

    @field_validator("version")
    @classmethod
    def _readable(cls, version: int) -> int:
        if version != 1:
            raise ValueError(f"this specfleet reads version 1, not {version}; upgrade specfleet")
        return version

    @field_validator("timezone")
    @classmethod
    def _known(cls, name: str) -> str:
        try:
            return ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            fix = suggestion(name, sorted(available_timezones()), "use a name such as Europe/Paris")
            raise ValueError(f"{name!r:.60} is not a time zone; {fix}") from None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        minimums = {"min_replicas": self.min_replicas} | {
            f"schedule[{index}].min_replicas": each.min_replicas for index, each in enumerate(self.schedule)
        }
        for key, minimum in minimums.items():
            if minimum > self.max_replicas:
                raise ValueError(f"{key} is {minimum}, above max_replicas {self.max_replicas}; change one")
        return self


def load_policy(path: str | Path) -> Policy:
    return validated(Policy, read_yaml(Path(path).expanduser()))


def policy_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def resolve_policy(name_or_path: str, folder: Path = Path()) -> Policy:
    """A shipped policy, or else a file, looked for from `folder`. `./cost` is a file named like a policy."""
    if (name := name_or_path.strip().lower()) in policy_names():
        return load_policy(SHIPPED / f"{name}.yaml")
    try:
        path = folder / Path(name_or_path).expanduser()
        exists = path.exists()
    except (OSError, ValueError, RuntimeError):
        raise UserError(f"{name_or_path!r:.80} is not a usable path") from None
    if not exists:
        raise UserError(f"{name_or_path}: no such file or policy; {suggestion(name, policy_names())}")
    return load_policy(path)
