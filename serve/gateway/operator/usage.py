"""`/key` and `/usage`: what a key may use, and the tokens used by day, key and model."""

from datetime import date

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from configs.schema.keys import Key
from serve.gateway.relay import json_response
from serve.gateway.teams.accounts import Accounts
from serve.protocol.errors import Refusal
from serve.protocol.reports import UsageReport


class UsageRoutes:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts

    def routes(self) -> list[Route]:
        return [Route("/key", _own_key), Route("/usage", self._usage)]

    async def _usage(self, request: Request) -> Response:
        """Without the right `metrics`, a key sees only its own."""
        key = request.scope["key"]
        rows = await self._accounts.by_day(_day(request, "since", date.min), _day(request, "until", date.max))
        if key and "metrics" not in key.rights:
            rows = [row for row in rows if row.key == key.name]
        return json_response(UsageReport(rows))


async def _own_key(request: Request) -> Response:
    """In a fleet without keys, everyone may do everything."""
    entry = (request.scope["key"] or Key("", "")).as_entry()
    del entry["sha256"]
    return json_response(entry)


def _day(request: Request, name: str, default: date) -> str:
    given = request.query_params.get(name)
    try:
        return (date.fromisoformat(given) if given else default).isoformat()
    except ValueError:
        raise Refusal(400, f"`{name}` must be a day, such as 2026-01-31", name) from None
