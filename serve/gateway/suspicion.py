"""Whether a request that lost its replica may try another. It may be what harmed the first."""

from dataclasses import dataclass
from typing import Literal

from serve.protocol.errors import Refusal
from serve.protocol.frames import Loss

MAX_DEATHS = 4
MAX_BLAMES = 2
MAX_ATTEMPTS = 32

HostState = Literal["well", "short of memory", "gone"]


def is_to_blame(loss: Loss, host: HostState, was_generating: bool) -> bool:
    """Whether the request may have caused the loss.

    A kill that came from outside looks like one that a request brought on while it was read or prefilled.
    So only a request that was past those stages is above suspicion.
    """
    if loss == "crashed":
        return True
    if loss == "absent" or host == "gone":
        return False
    return loss == "stalled" or host == "short of memory" or not was_generating


@dataclass
class Suspicion:
    is_suspect: bool = False
    """It may have harmed a replica, and has not run well since."""
    attempts: int = 0
    deaths: int = 0
    blames: int = 0
    _in_a_row: int = 0

    @property
    def is_deadly(self) -> bool:
        return self._in_a_row > 1 or self.blames > MAX_BLAMES

    def clear(self) -> None:
        """It has got further on its new replica."""
        self.is_suspect, self._in_a_row = False, 0

    def note(self, loss: Loss, is_blamed: bool) -> None:
        self.attempts += 1
        self.deaths += loss != "absent"
        if is_blamed:
            self.is_suspect = True
            self.blames += 1
            self._in_a_row += 1

    def check(self, replicas: int) -> None:
        """Raises if it must end here. `replicas` is how many the model should have, the lost one included."""
        if self.is_suspect and replicas < 2:
            raise Refusal(500, "the engine failed with this request in it, and there is no other to try")
        if self.is_deadly or self.deaths > MAX_DEATHS:
            raise Refusal(
                500, f"{self.deaths} engines died with this request in them, so it goes to no other"
            )
        if self.attempts > MAX_ATTEMPTS:
            raise Refusal(503, "no replica can be reached")
