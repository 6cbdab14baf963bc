"""`/logs`: the whole fleet's latest requests from the gateways' memory, or one request from their files."""

import asyncio
import contextlib
import logging
import re
from itertools import islice
from logging.handlers import RotatingFileHandler
from pathlib import Path

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from serve.gateway import access_log
from serve.gateway.access_log import RECENT_REQUESTS, USABLE_ID, AccessLog
from serve.gateway.gateways import Gateways
from serve.gateway.relay import json_response
from serve.protocol.errors import Refusal
from serve.protocol.reports import LoggedRequest, LogPage

LOG_BYTES, OLD_LOGS = 64 << 20, 4
DEFAULT_LINES, MAX_FOUND = 20, 100
SEARCH_TIMEOUT_S = 30.0
_ANSWER_PREFIX = re.compile(r"[a-z]+-")  # vLLM puts one, such as `chatcmpl-`, before the request's id.


def write_log_to(folder: Path, gateway: str) -> None:
    path = folder / f"requests-{gateway}.jsonl"
    access_log.logger.addHandler(
        RotatingFileHandler(path, maxBytes=LOG_BYTES, backupCount=OLD_LOGS, delay=True)
    )
    access_log.logger.setLevel(logging.INFO)
    access_log.logger.propagate = False


class LogRoutes:
    def __init__(self, log: AccessLog, folder: Path, gateways: Gateways) -> None:
        self._log, self._folder, self._gateways = log, folder, gateways
        gateways.offer(self._recent_here, self._find_here)

    def routes(self) -> list[Route]:
        return [Route("/logs", self._logs)]

    async def _logs(self, request: Request) -> Response:
        query = request.query_params
        page = await (
            self._find(query["id"]) if "id" in query else self._recent(query.get("after"), query.get("lines"))
        )
        return json_response(page)

    async def _find(self, name: str) -> LogPage:
        if not USABLE_ID.fullmatch(name):
            raise Refusal(400, "an id has at most 128 letters, digits and `_.:-`", "id")
        gateways = self._gateways
        found = await gateways.call_each(
            gateways.one_on_each_node(), self._find_here, name, timeout_s=SEARCH_TIMEOUT_S
        )
        return LogPage(_in_order(list(found.values())))

    async def _recent(self, after: str | None, lines: str | None) -> LogPage:
        """A cursor says how many requests each gateway had logged, since their clocks may differ."""
        try:
            seen = {name: int(count) for name, count in re.findall(r"([^,:]+):([^,]*)", after or "")}
            most = (
                RECENT_REQUESTS
                if after is not None
                else min(max(int(lines or DEFAULT_LINES), 0), RECENT_REQUESTS)
            )
        except ValueError:
            raise Refusal(
                400, "`lines` must be a number, and `after` the `cursor` of an earlier answer"
            ) from None
        answers = await self._gateways.call_each(self._gateways.nodes, self._recent_here, seen, most)
        requests = _in_order([found for _, found in answers.values()])
        now = {name: seen.get(name, 0) for name in self._gateways.nodes} | {
            name: each[0] for name, each in answers.items()
        }
        cursor = ",".join(f"{name}:{count}" for name, count in now.items())
        if after is None:
            return LogPage(requests[-most:], cursor)
        return LogPage(
            requests, cursor, sum(count - seen.get(name, 0) for name, count in now.items()) - len(requests)
        )

    async def _recent_here(self, seen: dict[str, int], most: int) -> tuple[int, list[LoggedRequest]]:
        new = max(self._log.total - seen.get(self._gateways.own, 0), 0)
        return self._log.total, list(islice(reversed(self._log.recent), min(new, most)))

    async def _find_here(self, name: str) -> list[LoggedRequest]:
        """It reads the files of all the node's gateways, including those that have died."""
        found = await asyncio.to_thread(_search, self._folder, name)
        if not found and (prefix := _ANSWER_PREFIX.match(name)):
            found = await asyncio.to_thread(_search, self._folder, name[prefix.end() :])
        return found


def _in_order(lists: list[list[LoggedRequest]]) -> list[LoggedRequest]:
    return sorted((line for lines in lists for line in lines), key=lambda line: line.time)


def _search(folder: Path, name: str) -> list[LoggedRequest]:
    opening = b'{"id":"%s"' % name.encode()
    found: list[LoggedRequest] = []
    for path in folder.glob("requests-*.jsonl*"):
        # A file may be rotated away, and a gateway that was killed may have left half a line.
        with contextlib.suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
            while len(found) < MAX_FOUND and (part := file.read(1 << 20) + file.readline()):
                if opening in part:
                    lines = (line for line in part.splitlines() if line.startswith(opening))
                    found += [msgspec.json.decode(line, type=LoggedRequest) for line in lines]
    return found[:MAX_FOUND]
