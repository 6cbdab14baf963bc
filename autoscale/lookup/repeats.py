"""Prompt lookup: which requests are repeating their own earlier text."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from autoscale.lookup.offers import LONGEST_MATCH, LookupPrices, MatchChances, Offer

SHORTEST_MATCH = 2
SEARCHES_PER_STEP = 16  # A search reads the whole text, so requests in a large batch take turns.
_WIDTH = array("I").itemsize


@dataclass
class Repeat:
    """One request's text. Its last `match` tokens also occur `distance` tokens earlier."""

    distance: int = 0
    match: int = 0
    text: bytearray = field(default_factory=bytearray)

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
        self.by_match = MatchChances()
        self.repeating: dict[str, Repeat] = {}
        self._by_request: dict[str, Repeat] = {}
        self._turn = 0

    def follow(self, texts: Sequence[tuple[str, Sequence[int]]]) -> None:
        """Read each request's new tokens."""
        self._turn += 1
        turns = 1 + (len(texts) - 1) // SEARCHES_PER_STEP
        self.repeating = {}
        for place, (request, tokens) in enumerate(texts):
            repeat = self._by_request.get(request) or self._by_request.setdefault(request, Repeat())
            known = len(repeat.text) // _WIDTH
            repeat.text += array("I", tokens[known:])
            for index in range(known, len(tokens)):
                if not repeat.match:
                    break
                went_on = tokens[index] == tokens[index - repeat.distance]
                self.by_match.record(repeat.match, went_on)
                repeat.match = min(repeat.match + 1, LONGEST_MATCH) if went_on else 0
            if not repeat.match and (place + self._turn) % turns == 0:
                repeat.search(tokens)
            if repeat.match:
                self.repeating[request] = repeat

    def offers(self, prices: LookupPrices, lag: int) -> dict[str, Offer]:
        by_match = self.by_match.offers(prices) if self.repeating else []
        return {
            name: offer for name, each in self.repeating.items() if (offer := by_match[each.match]).length
        }

    def continuation(self, request: str, length: int) -> list[int]:
        """A draft longer than its distance repeats itself."""
        repeat = self._by_request[request]
        start = len(repeat.text) - repeat.distance * _WIDTH
        cycle = array("I", repeat.text[start : start + length * _WIDTH]).tolist()
        return (cycle * (1 + length // repeat.distance))[:length]

    def forget(self, request: str) -> None:
        self._by_request.pop(request, None)
        self.repeating.pop(request, None)
