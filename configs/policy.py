"""The policy file's schema: how many replicas a model may have, and the latency that they should hold."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from configs.fleet import Section
from configs.loading import validated
from configs.yaml_file import read_yaml

# As text, `true` is no number.
_NO_BOOLEAN = BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)
_Whole = Annotated[int, Field(ge=0), _NO_BOOLEAN]
_Positive = Annotated[int, Field(ge=1), _NO_BOOLEAN]
_Target = Annotated[float, Field(gt=0, allow_inf_nan=False), _NO_BOOLEAN]
_Delay = Annotated[float, Field(ge=0, allow_inf_nan=False), _NO_BOOLEAN]


class Policy(Section):
    version: _Positive = Field(description="The format's version.", json_schema_extra={"const": 1})
    min_replicas: _Whole = Field(description="The fewest replicas.")
    max_replicas: _Positive = Field(description="The most replicas.")
    first_token_ms: _Target = Field(1000, description="The target for the time to a first token.")
    per_token_ms: _Target = Field(50, description="The target for the time between tokens.")
    scale_up_delay_s: _Delay = Field(30, description="How long too few replicas are borne.")
    scale_down_delay_s: _Delay = Field(300, description="How long a spare replica is kept.")

    @field_validator("version")
    @classmethod
    def _readable(cls, version: int) -> int:
        if version != 1:
            raise ValueError(f"this specfleet reads version 1, not {version}; upgrade specfleet")
        return version

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(
                f"min_replicas is {self.min_replicas}, above max_replicas {self.max_replicas}; change one"
            )
        return self


def load_policy(path: str | Path) -> Policy:
    return validated(Policy, read_yaml(Path(path).expanduser()))
