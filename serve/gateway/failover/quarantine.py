"""Remembers the requests that may have harmed a replica, in case a client sends them again."""

import enum
import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping

from serve.protocol.frames import Call

QUARANTINE_S = 1800
MAX_ENTRIES = 1 << 16


class Verdict(enum.IntEnum):
    CLEAR = 0
    BYSTANDER = 1
    """It was in a replica that failed, but others are as likely to be the cause."""
    SUSPECT = 2
    """It is the likely cause of a failure. It may not go to a model's last replica."""
    POISON = 3
    """It has killed several replicas, and is refused."""


def fingerprint_of(call: Call) -> bytes:
    """Includes the tenant, so one key cannot get another key's request quarantined."""
    digest = hashlib.sha256(f"{call.tenant} {call.path} ".encode())
    digest.update(call.body)
    return digest.digest()[:16]


class Quarantine:
    def __init__(self, share: Callable[[bytes, Verdict], None]) -> None:
        """`share` tells the other gateways of a change."""
        self._share = share
        self._verdicts: OrderedDict[bytes, tuple[Verdict, float]] = OrderedDict()
        self._succeeded: OrderedDict[bytes, None] = OrderedDict()

    def verdict(self, fingerprint: bytes) -> Verdict:
        verdict, until_s = self._verdicts.get(fingerprint, (Verdict.CLEAR, 0.0))
        return verdict if time.monotonic() < until_s else Verdict.CLEAR

    def blame(self, fingerprint: bytes, is_likely: bool, is_poison: bool) -> None:
        """A first failure makes it only a bystander, unless it `is_likely` the cause and never succeeded."""
        is_first_time = self.verdict(fingerprint) is Verdict.CLEAR
        if is_poison:
            self._set(fingerprint, Verdict.POISON)
        elif is_first_time and (not is_likely or fingerprint in self._succeeded):
            self._set(fingerprint, Verdict.BYSTANDER)
        else:
            self._set(fingerprint, max(self.verdict(fingerprint), Verdict.SUSPECT))

    def record_success(self, fingerprint: bytes) -> None:
        self._succeeded[fingerprint] = None
        self._succeeded.move_to_end(fingerprint)
        if len(self._succeeded) > MAX_ENTRIES:
            self._succeeded.popitem(last=False)
        if self.verdict(fingerprint) is not Verdict.CLEAR:
            self._set(fingerprint, Verdict.CLEAR)

    def adopt(self, verdicts: Mapping[bytes, Verdict]) -> None:
        for fingerprint, verdict in verdicts.items():
            self._verdicts[fingerprint] = verdict, time.monotonic() + QUARANTINE_S
            self._verdicts.move_to_end(fingerprint)
        while len(self._verdicts) > MAX_ENTRIES:
            self._verdicts.popitem(last=False)

    def _set(self, fingerprint: bytes, verdict: Verdict) -> None:
        self.adopt({fingerprint: verdict})
        self._share(fingerprint, verdict)
