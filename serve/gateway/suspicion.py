"""Whether a request that lost its replica may try another. It may be what killed the first."""

from dataclasses import dataclass

from serve.errors import Refusal
from serve.frames import Loss

MAX_DEATHS = 4
MAX_CRASHES = 2
MAX_ATTEMPTS = 32


@dataclass
class Suspicion:
    attempts: int = 0
    deaths: int = 0
    crashes: int = 0
    is_suspect: bool = False
    """It was in an engine that crashed, and has not run well since."""
    _in_a_row: int = 0

    def clear(self) -> None:
        """It has got further on its new replica."""
        self.is_suspect, self._in_a_row = False, 0

    def note(self, loss: Loss, replicas: int) -> None:
        """Raises if it must end here. `replicas` is how many the model should have, the lost one included."""
        self.attempts += 1
        if loss != "absent":
            self.deaths += 1
            self._in_a_row += 1
        if loss == "crashed":
            self.crashes += 1
            self.is_suspect = True
        if loss == "crashed" and replicas < 2:
            raise Refusal(500, "the engine crashed with this request in it, and there is no other to try")
        if self._in_a_row > 1 or self.deaths > MAX_DEATHS or self.crashes > MAX_CRASHES:
            raise Refusal(
                500, f"{self.deaths} engines died with this request in them, so it goes to no other"
            )
        if self.attempts > MAX_ATTEMPTS:
            raise Refusal(503, "no replica can be reached")
