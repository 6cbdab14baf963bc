"""Remembering a model's crashes, so that one which keeps crashing comes back without its drafter."""

import msgspec

WINDOW_S = 1800
TOO_MANY = 3


class Crashes(msgspec.Struct, frozen=True):
    version: str = ""
    """An update starts with a clean record."""
    times_s: list[float] = []

    def recent(self, now_s: float) -> list[float]:
        return [at_s for at_s in self.times_s if now_s - at_s < WINDOW_S]

    def with_one_at(self, now_s: float, version: str) -> "Crashes":
        return Crashes(version, [*(self.recent(now_s) if version == self.version else ()), now_s])

    def are_too_many(self, now_s: float, version: str) -> bool:
        return version == self.version and len(self.recent(now_s)) >= TOO_MANY
