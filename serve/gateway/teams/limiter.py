"""Holds each key to its limits across all gateways. One is in charge of a key, and the others ask it."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from configs.schema.keys import Key, Limits
from serve.gateway.access_log import current_record
from serve.gateway.gateways import Gateways
from serve.gateway.teams.quota import Claim, Grant, Quota
from serve.protocol.errors import Refusal, Unreachable

Account = tuple[str, Limits]
"""A key's name and limits. While a key is rotated, its old and new secrets share them."""


@dataclass
class _Share:
    """This gateway's part in one account."""

    held: int = 0
    correction: int = 0
    in_order: asyncio.Lock = field(default_factory=asyncio.Lock)


class Limiter:
    def __init__(self, gateways: Gateways) -> None:
        self._gateways = gateways
        self._shares: defaultdict[Account, _Share] = defaultdict(_Share)
        self._quotas: dict[Account, Quota] = {}
        self._reporting: set[asyncio.Task[None]] = set()
        gateways.offer(self._answer)

    @contextlib.asynccontextmanager
    async def admit(
        self, key: Key | None, estimate: int, used: Callable[[], int]
    ) -> AsyncIterator[dict[str, str]]:
        """Raises 429, or yields the response's headers. `used` gives the tokens that it took in the end."""
        if not (key and any(key.limits)):
            yield {}
            return
        account = key.name, key.limits
        share = self._shares[account]
        async with share.in_order:
            try:
                grant = await self._claim(account, estimate)
            except asyncio.CancelledError:  # It may have been granted all the same.
                share.correction -= estimate
                self._report_soon(account)
                raise
            share.held += not grant.exceeded
        headers = _headers(key.limits, grant)
        if grant.exceeded:
            retry_s, limit = math.ceil(grant.retry_s), getattr(key.limits, grant.exceeded)
            message = (
                f"the key {key.name} has reached its {grant.exceeded} of {limit:,}; try again in {retry_s} s"
            )
            current_record.get().is_throttled = True
            raise Refusal(429, message, headers=headers | {"retry-after": str(retry_s)})
        try:
            yield headers
        finally:
            share.held -= 1
            share.correction += used() - estimate
            await asyncio.shield(self._report_soon(account))  # Before the client can send its next request.

    async def report_all(self) -> None:
        """Call it every 2 s. It tells a gateway that has just taken charge of a key what is open here."""
        await asyncio.gather(
            *(self._report(account) for account, share in self._shares.items() if share.held)
        )

    def _report_soon(self, account: Account) -> asyncio.Task[None]:
        self._reporting.add(task := asyncio.create_task(self._report(account)))
        task.add_done_callback(self._reporting.discard)
        return task

    async def _report(self, account: Account) -> None:
        async with self._shares[account].in_order:
            await self._claim(account, None)

    async def _claim(self, account: Account, wanted: int | None) -> Grant:
        share = self._shares[account]
        claim, share.correction = Claim(self._gateways.own, share.held, share.correction, wanted), 0
        for gateway in self._gateways.ranked(account[0])[:2]:
            with contextlib.suppress(Unreachable):
                return await self._gateways.call(gateway, self._answer, account, claim)
        return await self._answer(account, claim)

    async def _answer(self, account: Account, claim: Claim) -> Grant:
        now = time.monotonic()
        if account not in self._quotas:
            self._quotas[account] = Quota(account[1], now)
        return self._quotas[account].answer(claim, now)


def _headers(limits: Limits, grant: Grant) -> dict[str, str]:
    """OpenAI's. A reset is the time until the allowance is whole again."""
    headers = {}
    for unit, limit, left in (
        ("requests", limits.requests_per_minute, grant.requests_left),
        ("tokens", limits.tokens_per_minute, grant.tokens_left),
    ):
        if limit:
            headers[f"x-ratelimit-limit-{unit}"] = str(limit)
            headers[f"x-ratelimit-remaining-{unit}"] = str(max(int(left), 0))
            headers[f"x-ratelimit-reset-{unit}"] = f"{round(60 * (limit - left) / limit, 3):g}s"
    return headers
