"""Whether a request may have caused the loss of its replica, and whether it may try another."""

from dataclasses import dataclass
from typing import Literal

from serve.protocol.errors import Refusal
from serve.protocol.frames import Loss

MAX_DEATHS = 4
MAX_BLAMES = 2
MAX_ATTEMPTS = 32

HostState = Literal["healthy", "short of memory", "gone"]


def is_to_blame(loss: Loss, host: HostState, was_generating: bool) -> bool:
    """Whether the request may have caused the loss.

    A kill from outside looks the same as one that a request caused during parsing or prefill. So after a
    kill, only a request that was already generating is cleared.
    """
    if loss == "crashed":
        return True
    if loss == "absent" or host == "gone":
        return False
    return loss == "stalled" or host == "short of memory" or not was_generating


@dataclass
class FailureHistory:
    """The replicas that one request has lost."""

    is_suspect: bool = False
    """It may have harmed a replica, and has not generated a token since."""
    attempts: int = 0
    deaths: int = 0
    blames: int = 0
    _consecutive_blames: int = 0

    @property
    def is_poison(self) -> bool:
        return self._consecutive_blames > 1 or self.blames > MAX_BLAMES

    def clear(self) -> None:
        """The request is no longer a suspect: it is generating on its new replica, or was cleared."""
        self.is_suspect, self._consecutive_blames = False, 0

    def record(self, loss: Loss, is_blamed: bool) -> None:
        self.attempts += 1
        if loss != "absent":
            self.deaths += 1
        if is_blamed:
            self.is_suspect = True
            self.blames += 1
            self._consecutive_blames += 1

    def check_may_retry(self, replicas: int) -> None:
        """Raises if not. `replicas` is how many the model should have, including the lost one."""
        if self.is_suspect and replicas < 2:
            raise Refusal(500, "the engine failed with this request in it, and there is no other to try")
        if self.is_poison or self.deaths > MAX_DEATHS:
            raise Refusal(
                500, f"{self.deaths} engines died with this request in them, so it goes to no other"
            )
        if self.attempts > MAX_ATTEMPTS:
            raise Refusal(503, "no replica can be reached")
