"""Remembers the requests that may have harmed a replica, for when a client sends them again."""

import enum
import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping

from serve.protocol.frames import Call

QUARANTINE_S = 1800
REMEMBERED = 1 << 16


class Standing(enum.IntEnum):
    CLEAR = 0
    BYSTANDER = 1
    """It was in a replica that failed, but others are as likely to be the cause."""
    SUSPECT = 2
    DEADLY = 3


def fingerprint(call: Call) -> bytes:
    """With the tenant in it, no key can have another's request refused."""
    digest = hashlib.sha256(f"{call.tenant} {call.path} ".encode())
    digest.update(call.body)
    return digest.digest()[:16]


class Quarantine:
    def __init__(self, share: Callable[[bytes, Standing], None]) -> None:
        """`share` tells the other gateways of a change."""
        self._share = share
        self._standings: OrderedDict[bytes, tuple[Standing, float]] = OrderedDict()
        self._answered: OrderedDict[bytes, None] = OrderedDict()

    def standing(self, request: bytes) -> Standing:
        standing, until_s = self._standings.get(request, (Standing.CLEAR, 0.0))
        return standing if time.monotonic() < until_s else Standing.CLEAR

    def blame(self, request: bytes, is_likely: bool, is_deadly: bool) -> None:
        """`is_likely` to be the cause, rather than a bystander. One that has been answered before is not."""
        is_first_time = self.standing(request) is Standing.CLEAR
        if is_deadly:
            self._set(request, Standing.DEADLY)
        elif is_first_time and (not is_likely or request in self._answered):
            self._set(request, Standing.BYSTANDER)
        else:
            self._set(request, max(self.standing(request), Standing.SUSPECT))

    def answered(self, request: bytes) -> None:
        self._answered[request] = None
        self._answered.move_to_end(request)
        if len(self._answered) > REMEMBERED:
            self._answered.popitem(last=False)
        if self.standing(request):
            self._set(request, Standing.CLEAR)

    def adopt(self, standings: Mapping[bytes, Standing]) -> None:
        for request, standing in standings.items():
            self._standings[request] = standing, time.monotonic() + QUARANTINE_S
            self._standings.move_to_end(request)
        while len(self._standings) > REMEMBERED:
            self._standings.popitem(last=False)

    def _set(self, request: bytes, standing: Standing) -> None:
        self.adopt({request: standing})
        self._share(request, standing)
