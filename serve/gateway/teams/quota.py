"""One key's limits, as the gateway in charge of that key keeps them. It has no clock and does no I/O."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from configs.schema.keys import Limits

FORGET_S = 6.0  # A gateway that holds requests reports every 2 s. One that stays silent this long is gone.


class Claim(NamedTuple):
    """What a gateway tells the one in charge."""

    gateway: str
    held: int
    """How many of the key's requests it has open. A total, so that a lost message does no lasting harm."""
    correction: int
    """The tokens that its ended requests used beyond their estimates, since its last claim."""
    wanted: int | None = None
    """The estimated tokens of a new request, if it asks for one."""


class Grant(NamedTuple):
    exceeded: str | None
    """The limit that refused the request, if any."""
    retry_s: float
    requests_left: float
    tokens_left: float


@dataclass
class _Bucket:
    """Holds a minute's allowance, and refills evenly."""

    per_minute: int
    level: float

    def add(self, amount: float) -> None:
        self.level = min(self.level + amount, self.per_minute) if self.per_minute else 0

    def wait_s(self, amount: int) -> float:
        """A request that is larger than the bucket passes when it is full, and leaves a debt."""
        return 60 * max(min(amount, self.per_minute) - self.level, 0) / (self.per_minute or math.inf)


class Quota:
    def __init__(self, limits: Limits, now_s: float) -> None:
        self._limits, self._at_s = limits, now_s
        self._requests = _Bucket(limits.requests_per_minute, limits.requests_per_minute)
        self._tokens = _Bucket(limits.tokens_per_minute, limits.tokens_per_minute)
        self._held: dict[str, tuple[int, float]] = {}

    def answer(self, claim: Claim, now_s: float) -> Grant:
        for bucket in (self._requests, self._tokens):
            bucket.add(bucket.per_minute * (now_s - self._at_s) / 60)
        self._at_s = now_s
        self._tokens.add(-claim.correction)
        self._held = {name: each for name, each in self._held.items() if now_s - each[1] < FORGET_S}
        self._held[claim.gateway] = claim.held, now_s
        exceeded, retry_s = (None, 0.0) if claim.wanted is None else self._obstacle(claim.wanted)
        if claim.wanted is not None and not exceeded:
            self._held[claim.gateway] = claim.held + 1, now_s
            self._requests.add(-1)
            self._tokens.add(-claim.wanted)
        return Grant(exceeded, retry_s, self._requests.level, self._tokens.level)

    def _obstacle(self, tokens: int) -> tuple[str | None, float]:
        is_full = 0 < self._limits.max_concurrent <= sum(count for count, _ in self._held.values())
        waits_s = {
            "max_concurrent": float(is_full),
            "requests_per_minute": self._requests.wait_s(1),
            "tokens_per_minute": self._tokens.wait_s(tokens),
        }
        longest = max(waits_s, key=waits_s.__getitem__)
        return longest if waits_s[longest] else None, waits_s[longest]
