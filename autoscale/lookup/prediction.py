"""Predicted outputs: follows an answer through the text that its client expects, across edits."""

from collections.abc import Sequence

from autoscale.lookup.offers import LONGEST_MATCH, LookupPrices, MatchChances, Offer

FIRM_MATCH = 4  # A match this long is taken for the right place, and may be anywhere.
HORIZONS = {3: 2048, 2: 128, 1: 8}  # How far ahead of the last firm place a shorter one may be.
TRUSTED_SHARE, SHARE_TOKENS = 0.3, 16


class Prediction:
    """Texts are held with one character for each token, so that `str.find` does the searching."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._text, self._tail = "".join(map(chr, tokens)), ""
        self._place: int | None = 0
        self._firm_place = 0
        self._used = bytearray(len(tokens))
        self._hit_share = 0.5
        self.match = self.read_tokens = 0

    @property
    def left(self) -> int:
        """The predicted tokens that are still to come. 0 while it has lost its place."""
        return 0 if self._place is None else len(self._text) - self._place

    @property
    def is_trusted(self) -> bool:
        """Whether much of the recent answer was in it."""
        return self._hit_share > TRUSTED_SHARE

    @property
    def accepted(self) -> int:
        """How many of its tokens have appeared in the answer."""
        return self._used.count(1)

    def continuation(self, length: int) -> list[int]:
        start = self._place or 0
        return list(map(ord, self._text[start : start + length].ljust(length, "\0")))

    def read(self, token: int) -> bool:
        """Returns whether it is the token that was expected."""
        self._tail, self.read_tokens = self._tail[1 - FIRM_MATCH :] + chr(token), self.read_tokens + 1
        place = self._place
        is_hit = place is not None and self._text.startswith(self._tail[-1], place)
        self._hit_share += (is_hit - self._hit_share) / SHARE_TOKENS
        if place is not None and is_hit:
            self._place, self.match = place + 1, min(self.match + 1, LONGEST_MATCH)
        else:
            self._place, self.match = self._search()
        if self._place and self.match >= min(FIRM_MATCH, self.read_tokens):
            self._firm_place = self._place
            self._used[self._place - self.match : self._place] = b"\1" * self.match
        return is_hit

    def _search(self) -> tuple[int | None, int]:
        """The nearest place that ends as the answer does, and the length of that match."""
        text, tail, firm = self._text, self._tail, self._firm_place
        if self._place == firm < len(text):  # Most edits replace one token with another.
            return firm + 1, 0
        if self.is_trusted or self.read_tokens % FIRM_MATCH == 0:  # This search may read the whole text.
            found = text.find(tail, firm)
            if found >= 0 or (found := text.rfind(tail, 0, firm + len(tail))) >= 0:
                return found + len(tail), len(tail)
        for size, horizon in HORIZONS.items():
            if size <= len(tail) and (found := text.find(tail[-size:], firm, firm + horizon)) >= 0:
                return found + size, size
        return None, 0


class Predictions:
    def __init__(self) -> None:
        self.by_request: dict[str, Prediction] = {}
        self._chances = {False: MatchChances(), True: MatchChances(head_start=2)}  # By `is_trusted`.

    def follow(self, request: str, answer: Sequence[int]) -> None:
        prediction = self.by_request[request]
        for token in answer[prediction.read_tokens :]:
            chances, match, has_place = (
                self._chances[prediction.is_trusted],
                prediction.match,
                prediction.left,
            )
            went_on = prediction.read(token)
            if has_place:
                chances.record(match, went_on)

    def offers(self, prices: LookupPrices, lag: int) -> dict[str, Offer]:
        offers = {}
        for request, prediction in self.by_request.items():
            offer = self._chances[prediction.is_trusted].offers(prices)[prediction.match]
            if (length := min(offer.length, prediction.left - lag)) > 0:
                offers[request] = Offer(length, offer.worth * length / offer.length)
        return offers

    def continuation(self, request: str, length: int) -> list[int]:
        return self.by_request[request].continuation(length)

    def forget(self, request: str) -> None:
        self.by_request.pop(request, None)
