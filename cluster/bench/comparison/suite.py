"""Contests: which work is compared with which rivals. A suite is a file of them, run on one fleet."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cluster.bench.comparison.rivals import TABLE, Rival
from cluster.bench.scenario import Phase, Scenario, check_prompts, load_trace, located
from configs.errors import UserError
from configs.files.section import Section
from configs.files.validation import validated
from configs.files.yaml_file import read_yaml
from configs.schema.fleet import Count, K, Model, parse_k

BUILT_IN_SUITE, POOL_SUITE = "standard", "pool"


@dataclass(frozen=True)
class Contest:
    scenario: Scenario
    rivals: tuple[Rival, ...]
    repeats: int
    k: K | None = None
    """Our own K, if it is not the fleet file's."""
    pool_dead: bool = False

    @property
    def name(self) -> str:
        name = self.scenario.name if self.k is None else f"{self.scenario.name}, K={self.k}"
        return f"{name}, pool dead" if self.pool_dead else name

    @property
    def requests(self) -> int:
        """How many requests the contest sends in all, to the fleet and to its rivals."""
        return 2 * self.repeats * len(self.rivals) * self.scenario.requests


def _rival_name(word: str) -> str:
    try:
        return str(Rival.parse(word))
    except UserError as error:
        raise ValueError(str(error)) from None


class SuiteEntry(Section):
    name: Annotated[str, Field(min_length=1)] | None = None
    work: Phase | None = None
    trace: str | None = None
    against: list[Annotated[str, AfterValidator(_rival_name)]] = Field(min_length=1)
    repeats: Annotated[Count, Field(le=1000)] | None = None
    k: Annotated[K, BeforeValidator(parse_k)] | None = None
    pool: Literal["dead"] | None = None

    @model_validator(mode="after")
    def _one_kind_of_work(self) -> Self:
        if (self.work is None) == (self.trace is None):
            raise ValueError("give either `work` or `trace`")
        return self

    def contest(self, folder: Path, repeats: int) -> Contest:
        if self.work:
            scenario = Scenario(self.work.label, (located(self.work, folder),))
        else:
            scenario = load_trace(self.trace or "", folder)
        named = Scenario(self.name or scenario.name, scenario.phases)
        return Contest(
            named, Rival.parse_all(self.against), self.repeats or repeats, self.k, self.pool == "dead"
        )


class Suite(Section):
    version: Annotated[Count, Field(le=1)] = 1
    contests: list[SuiteEntry] = Field(min_length=1)


def load_suite(name: str, repeats: int) -> list[Contest]:
    """`repeats` is for the contests that state none."""
    path = (
        Path(__file__).with_name(f"{name}.yaml")
        if name in (BUILT_IN_SUITE, POOL_SUITE)
        else Path(name).expanduser()
    )
    source = read_yaml(path)
    contests: dict[str, Contest] = {}
    for place, entry in enumerate(validated(Suite, source).contests):
        contest = entry.contest(path.parent, repeats)
        if contests.setdefault(contest.name, contest) is not contest:
            where = source.where(("contests", place))
            raise UserError(f"{where}: another contest is called {contest.name!r}; give this one a `name`")
    check_prompts([contest.scenario for contest in contests.values()])
    return list(contests.values())


def check_contests(model: Model, contests: Sequence[Contest]) -> None:
    """Refuse contests that this model cannot run, before any server starts."""
    rivals = dict.fromkeys(rival for contest in contests for rival in contest.rivals)
    pins = {f"the rival {rival}": rival.k for rival in rivals if rival.kind == "pinned"}
    pins |= {f"the contest {each.name!r}": each.k for each in contests if isinstance(each.k, int)}
    drafting = [f"the rival {rival}" for rival in rivals if rival.kind in ("vllm", "table")]
    drafting += [*pins, *(f"the contest {each.name!r}" for each in contests if each.k == "adaptive")]
    if drafting and model.speculation is None:
        raise UserError(f"{drafting[0]} needs a drafter, and {model.name} has no `speculation`")
    pooled = [f"the rival {rival}" for rival in rivals if rival.is_colocated]
    pooled += [f"the contest {each.name!r}" for each in contests if each.pool_dead]
    if pooled and not (model.speculation and model.speculation.is_separate):
        raise UserError(f"{pooled[0]} needs a model with `placement: separate`, such as the recipe cpu-pool")
    for who, k in pins.items():
        if model.speculation and k > model.speculation.max_k:
            raise UserError(f"{who} is above max_k, which is {model.speculation.max_k}")
    tunes_table = any(
        rival.kind == "vllm" and phase.concurrency
        for contest in contests
        if TABLE in contest.rivals
        for rival in contest.rivals
        for phase in contest.scenario.phases
    )
    if TABLE in rivals and not tunes_table:
        raise UserError("the rival `table` is tuned on fixed concurrencies, by vllm:K rivals listed with it")
