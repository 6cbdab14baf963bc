"""Prompt lookup: which requests are repeating earlier text, and how likely a repeat is to go on.

Every repeat is scored against the tokens that follow, whether or not it was drafted. So the chances
stay current at no cost to the engine, and need no probes.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

SHORTEST_MATCH, LONGEST_MATCH = 2, 16  # Longer matches count as the longest.
SEARCHES_PER_STEP = 16  # A search reads the whole text, so requests in a large batch take turns.
PRIOR_TRIALS, MEMORY_TRIALS = 8, 200
_WIDTH = array("I").itemsize


@dataclass
class Repeat:
    """One request's text. Its last `match` tokens also occur `distance` tokens earlier."""

    distance: int = 0
    match: int = 0
    text: bytearray = field(default_factory=bytearray)

    def continuation(self, tokens: Sequence[int], length: int) -> list[int]:
        return [tokens[len(tokens) - self.distance + index % self.distance] for index in range(length)]

    def search(self, tokens: Sequence[int]) -> None:
        """Find the latest earlier place that ends as the text does, preferring long matches."""
        end, size = len(tokens), SHORTEST_MATCH
        while size <= min(LONGEST_MATCH, end - 1):
            found = self.text.rfind(self.text[-size * _WIDTH :], 0, -_WIDTH)
            if found < 0 or found % _WIDTH:
                return
            self.distance = end - size - found // _WIDTH
            while size < min(LONGEST_MATCH, end - self.distance):
                if tokens[end - size - 1] != tokens[end - size - 1 - self.distance]:
                    break
                size += 1
            self.match, size = size, size + 1


class Repeats:
    def __init__(self) -> None:
        self._by_request: dict[str, Repeat] = {}
        self._trials = [float(PRIOR_TRIALS)] * (LONGEST_MATCH + 1)
        self._chances = [match / (match + 2) for match in range(LONGEST_MATCH + 1)]
        self._turn = 0

    @property
    def chances(self) -> tuple[float, ...]:
        """The chance that a repeat continues for one more token, by the length of its match."""
        return tuple(self._chances)

    def follow(self, texts: Sequence[tuple[str, Sequence[int]]]) -> dict[str, Repeat]:
        """Read each request's new tokens, and return the requests that are repeating."""
        self._turn += 1
        turns = 1 + (len(texts) - 1) // SEARCHES_PER_STEP
        repeating = {}
        for place, (request, tokens) in enumerate(texts):
            repeat = self._by_request.get(request) or self._by_request.setdefault(request, Repeat())
            known = len(repeat.text) // _WIDTH
            repeat.text += array("I", tokens[known:])
            for index in range(known, len(tokens)):
                if not repeat.match:
                    break
                self._score(repeat, tokens[index] == tokens[index - repeat.distance])
            if not repeat.match and (place + self._turn) % turns == 0:
                repeat.search(tokens)
            if repeat.match:
                repeating[request] = repeat
        return repeating

    def forget(self, request: str) -> None:
        self._by_request.pop(request, None)

    def _score(self, repeat: Repeat, went_on: bool) -> None:
        match = repeat.match
        self._trials[match] = min(self._trials[match] + 1, MEMORY_TRIALS)
        self._chances[match] += (went_on - self._chances[match]) / self._trials[match]
        repeat.match = min(match + 1, LONGEST_MATCH) if went_on else 0
