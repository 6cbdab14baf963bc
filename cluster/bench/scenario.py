"""What a benchmark sends: phases of load, one after another."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, ValidationError, model_validator

from cluster.bench.workloads import built_in, load_prompts
from cluster.traces.requests import load_requests
from configs.errors import UserError
from configs.files.section import Section
from configs.files.validation import validated
from configs.files.yaml_file import read_yaml
from configs.schema.fleet import Count

BUILT_IN_TRACE = "shifting"
MAX_CONCURRENCY = 4096
MAX_REQUESTS = 1_000_000
REPLAYED_REQUESTS = 1000


class Phase(Section):
    """A fixed amount of work. It ends when the last of its requests has been answered."""

    workload: str
    concurrency: Annotated[Count, Field(le=MAX_CONCURRENCY)] | None = None
    rate: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Poisson arrivals, in requests a second."""
    requests: Annotated[Count, Field(le=MAX_REQUESTS)]
    max_tokens: Count = 64
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.0

    @model_validator(mode="after")
    def _one_kind_of_load(self) -> Self:
        if (self.concurrency is None) == (self.rate is None):
            raise ValueError("give either `concurrency` or `rate`")
        return self

    @property
    def label(self) -> str:
        return f"{Path(self.workload).name}, " + (
            f"{self.concurrency} at once" if self.concurrency else f"{self.rate:g}/s"
        )


class Replay(Phase):
    """A trace's own requests, at their own times. The workload supplies only their words."""

    schedule: tuple[tuple[float, int, int], ...]
    """Each one's arrival in seconds, and the tokens of its prompt and of its answer."""


class Scales(NamedTuple):
    rate: float = 1.0
    lengths: float = 1.0


class PhaseTrace(Section):
    version: Annotated[Count, Field(le=1)] = 1
    phases: list[Phase] = Field(min_length=1)


@dataclass(frozen=True)
class Scenario:
    name: str
    phases: tuple[Phase, ...]

    @property
    def requests(self) -> int:
        return sum(phase.requests for phase in self.phases)


def scenarios_for(
    workloads: Sequence[str],
    concurrency: str | None,
    rate: str | None,
    trace: str | None,
    sizes: Mapping[str, object],
    scales: Scales | None = None,
) -> list[Scenario]:
    """One scenario for each workload and load, then the trace. Values in `sizes` override every phase's."""
    given = {key: value for key, value in sizes.items() if value is not None}
    loads = [("concurrency", word) for word in _words(concurrency)] + [
        ("rate", word) for word in _words(rate)
    ]
    names = [name for each in workloads for name in ([each] if Path(each).exists() else _words(each))]
    scenarios = []
    if loads or names or not trace:
        for name, (kind, word) in itertools.product(names or ["chat"], loads or [("concurrency", "1")]):
            try:
                phase = Phase.model_validate({"workload": name, kind: word, "requests": 1} | given)
            except ValidationError as invalid:
                error = invalid.errors()[0]
                raise UserError(f"--{error['loc'][0]} {error['input']}: {error['msg'].lower()}") from None
            phase = phase.model_copy(update={"requests": 2 * (phase.concurrency or 8)} | given)
            scenarios.append(Scenario(phase.label, (phase,)))
    if trace and (replay := _replay(Path(trace).expanduser(), given, scales or Scales())):
        scenarios.append(replay)
    elif scales:
        raise UserError("--scale-rate and --scale-lengths need a --trace with a row for each request")
    elif trace:
        loaded = load_trace(trace)
        scenarios.append(
            Scenario(loaded.name, tuple(phase.model_copy(update=given) for phase in loaded.phases))
        )
    check_prompts(scenarios)
    return scenarios


def _replay(path: Path, given: Mapping[str, Any], scales: Scales) -> Scenario | None:
    """Its first requests. Those that got no answer are left out, since their lengths are not known."""
    if not (path.exists() and (trace := load_requests(path))):
        return None
    rows = trace.answer_tokens.nonzero()[0][: min(given.get("requests", REPLAYED_REQUESTS), MAX_REQUESTS)]
    if not len(rows):
        raise UserError(f"{path}: holds no answered request")
    times_s = (trace.times_s[rows] - trace.times_s[rows[0]]) / scales.rate
    prompts, answers = (
        (each[rows] * scales.lengths).round().astype(int)
        for each in (trace.prompt_tokens, trace.answer_tokens)
    )
    schedule = zip(
        times_s.tolist(),
        prompts.clip(1).tolist(),
        answers.clip(1, given.get("max_tokens")).tolist(),
        strict=True,
    )
    load = {
        "workload": "chat",
        "rate": len(rows) / max(times_s[-1], 1),
        "requests": len(rows),
        "schedule": tuple(schedule),
    }
    return Scenario(f"trace {path.stem}", (Replay.model_validate({**given, **load}),))


def check_prompts(scenarios: Sequence[Scenario]) -> None:
    """A bad file should be refused before any server starts."""
    for workload in {phase.workload for scenario in scenarios for phase in scenario.phases}:
        load_prompts(workload)


def _words(listing: str | None) -> list[str]:
    return [word.strip() for word in (listing or "").split(",") if word.strip()]


def load_trace(name: str, folder: Path = Path()) -> Scenario:
    shipped = Path(__file__).with_name(f"{BUILT_IN_TRACE}.yaml")
    path = shipped if name == BUILT_IN_TRACE else folder / Path(name).expanduser()
    phases = validated(PhaseTrace, read_yaml(path)).phases
    return Scenario(f"trace {path.stem}", tuple(located(phase, path.parent) for phase in phases))


def located(phase: Phase, folder: Path) -> Phase:
    """Resolve a phase's workload relative to the folder of the file that names it."""
    workload = built_in(phase.workload) or str(folder / Path(phase.workload).expanduser())
    return phase.model_copy(update={"workload": workload})
