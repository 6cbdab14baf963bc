"""What the fleet reports: of each model and replica, of each key's usage, and of each request."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from configs.schema.fleet import K


@dataclass
class LinkState:
    """A target's link to its pool. Counts and seconds add up from the engine's start."""

    connected: bool = False
    problem: str | None = None
    answers: int = 0
    deadline_misses: int = 0
    round_trip_s: float = 0.0
    link_s: float = 0.0
    """The part of the round trips spent outside the pool's own work."""
    drafts: int = 0
    prepared_drafts: int = 0
    """Those that were drafted while the target was still verifying."""


class PoolLoad(msgspec.Struct, frozen=True):
    host: str
    port: int
    targets: int
    requests: int
    kv_use: float
    passes: int
    answering_s: float
    """Spent on passes that a target was waiting for. Cumulative, like `preparing_s`."""
    preparing_s: float


class PoolReport(msgspec.Struct, frozen=True):
    replica: str
    load: PoolLoad


class SpeculationState(msgspec.Struct, frozen=True):
    """The scheduler's statistics. Lists are indexed by draft position, and counts are cumulative."""

    k: int
    """What the controller has settled on, or the pin. A probe may differ for a step or two."""
    mode: K
    reason: str
    tokens_per_s: dict[int, float]
    acceptance: list[float]
    estimated_gain: float | None
    """The throughput of recent steps over that at K=0. None until K=0 has been timed at such a load."""
    drafter_useless: bool
    drafted_tokens: list[int]
    accepted_tokens: list[int]
    lookup_tokens: int
    lookup_accepted_tokens: int
    steps_by_k: list[int]
    accepted_length: float | None
    """Recent mean of the tokens that a request gains in a step: 1 without speculation."""
    link: LinkState | None = None
    steps_by_launch: dict[str, int] = {}
    """Steps with a `prefill`, and decoding steps in `full` graphs, in `piecewise` ones, or `eager`."""
    saved_s: float = 0.0
    """How much longer the engine would have taken at K=0, since it started. Negative if drafts have lost."""
    acceptance_by_adapter: dict[str, list[float]] = {}
    """Like `acceptance`, which is the base model's."""
    remembered_tokens: int | None = None
    """None without `memory`."""


class Traffic(msgspec.Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    kv_use: float = 0.0
    time_to_first_token_s: float | None = None
    time_per_token_s: float | None = None


class LearningRound(msgspec.Struct, frozen=True):
    number: int
    began_s: float
    """In seconds since 1970."""
    outcome: Literal["running", "failed", "refused", "promoted", "replaced", "rolled back"]
    note: str = ""
    samples: int = 0
    held_out: tuple[float, float] | None = None
    """The share of later text that the drafter before it would have guessed, and that its own would."""
    live: tuple[float, float] | None = None
    """The share of drafts' first tokens that one replica accepted before the change, and after."""


class LearningState(msgspec.Struct, frozen=True):
    round: int = 0
    """The one whose drafter this replica uses. 0 is the fleet file's own."""
    samples: int = 0
    rounds: list[LearningRound] = []
    """The latest."""
    gain: float = 0.0
    """What the rounds behind its drafter added to the acceptance on held-out text."""


class ReplicaReport(msgspec.Struct, frozen=True):
    replica: str
    runner: str
    traffic: Traffic
    speculation: SpeculationState | None
    warnings: list[str]
    node: str = ""
    drafter_disabled: bool = False
    """It came back without its drafter, after too many crashes."""
    learning: LearningState | None = None


class Scaling(msgspec.Struct, frozen=True):
    """A policy's last decision."""

    wanted: int
    granted: int
    """Fewer than wanted, if the cluster is full."""
    reason: str
    capacity_per_s: float | None
    """Requests that one replica can take within the latency targets."""
    proven: str
    """The last version that was seen to run."""


class GatewayReport(msgspec.Struct, frozen=True):
    gateway: str
    requests: dict[tuple[str, str, int, bool], int]
    """By model, key, status, and whether it was throttled."""
    failovers: dict[str, dict[str, int]]
    """By model and outcome."""
    waiting: dict[str, int]


class ModelReport(msgspec.Struct, frozen=True):
    name: str
    method: str | None
    drafter: str | None
    k: K | None
    max_k: int | None
    replicas: list[ReplicaReport]
    pool: list[PoolReport] | None = None
    """The replicas that answer, if its drafter is separate."""
    scaling: Scaling | None = None


class FleetReport(msgspec.Struct, frozen=True):
    models: list[ModelReport]


class UsageRow(msgspec.Struct, frozen=True):
    day: str
    """In UTC, when the requests ended."""
    key: str
    model: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    """A part of the prompt tokens."""
    generated_tokens: int


class UsageReport(msgspec.Struct, frozen=True):
    usage: list[UsageRow]


class LoggedRequest(msgspec.Struct, frozen=True):
    """One line of the access log."""

    id: str
    time: str
    """When it ended."""
    route: str
    model: str
    key: str
    status: int
    """For a stream that ends with an error event, the status of that error."""
    seconds: float
    replicas: list[str]
    """More than one after a failover."""
    queue_s: float | None = None
    """Spent waiting, for a replica and then for room in its batch."""
    first_token_s: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    accepted_tokens: int = 0
    """The generated tokens that were drafts."""


class LogPage(msgspec.Struct, frozen=True):
    requests: list[LoggedRequest]
    cursor: str = ""
    """Pass it as `after` for the requests that have ended since."""
    skipped: int = 0
    """Requests that ended since the last cursor, and that were too many to keep for it."""
