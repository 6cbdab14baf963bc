"""Drafts from a tenant's earlier answers, by how often each continuation followed.

The idea is SuffixDecoding's (Oliaro et al., arXiv 2411.04975). `memory_index.py` holds the data structure.
"""

import hashlib
from collections.abc import Sequence
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from autoscale.lookup import memory_index as index
from autoscale.lookup.memory_index import CONTEXT, NOBODY, Ring, Rows
from autoscale.lookup.offers import PRIOR_TRIALS, LookupPrices, Offer

CAPACITY = 1 << 21
SEARCHES_PER_STEP = 24
MOST_GUESSES = 48
_BOUNDARY, _PADDING = -1, -2  # Between answers, and before a short prompt. Neither matches any token.


class Snapshot(NamedTuple):
    """A memory's contents, oldest first, for another replica of the same model."""

    tokens: bytes
    owners: bytes
    chances: bytes


class Memory:
    def __init__(self, capacity: int = CAPACITY) -> None:
        """`capacity` is in tokens, and is a power of two."""
        chains = len(index.ORDERS)
        self._ring = Ring(
            np.full(capacity, _BOUNDARY, np.int32),
            np.zeros(capacity, np.int64),
            np.zeros((chains, capacity // 4), np.int64),
            np.zeros((capacity, chains), np.int32),
        )
        self._written = self._turn = 0
        self._rows = _empty_rows(1)
        self._row_of: dict[str, int] = {}
        self._names, self._free = [""], [0]
        self._chances = _prior_chances()
        self._trials = np.full(len(self._chances), PRIOR_TRIALS)
        self.remember("", [], [])  # Compile everything now, and not in a user's step.
        self.follow([], [])
        self.offers(LookupPrices(), 0)

    @property
    def tokens(self) -> int:
        return min(self._written, len(self._ring.tokens))

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for each in (*self._ring, *self._rows))

    def begin(self, request: str, tenant: str, text: Sequence[int]) -> None:
        """Follow a request, whose text so far ends like this. Only `tenant`'s answers will draft for it."""
        if not self._free:
            self._free = list(range(len(self._names), 2 * len(self._names)))
            self._rows = Rows(
                *map(np.concatenate, zip(self._rows, _empty_rows(len(self._free)), strict=True))
            )
            self._names += [""] * len(self._free)
        row = self._row_of[request] = self._free.pop()
        self._names[row], self._rows.owners[row] = request, _owner(tenant)
        self._rows.tails[row] = [*repeat(_PADDING, CONTEXT - len(text)), *text[-CONTEXT:]]

    def remember(self, tenant: str, prompt: Sequence[int], answer: Sequence[int]) -> None:
        """The prompt's end is kept too, since it tells how an answer begins. It is never drafted."""
        context = prompt[-CONTEXT:]
        tokens = np.array([*context, *answer, _BOUNDARY], np.int32)
        owners = np.full(len(tokens), NOBODY, np.int64)
        owners[len(context) : -1] = _owner(tenant)
        self._append(tokens, owners)

    def follow(self, requests: Sequence[str], new_tokens: Sequence[Sequence[int]]) -> None:
        """Read a step's output, and guess what comes next."""
        batch = np.fromiter(map(self._row_of.get, requests, repeat(-1)), np.int64, len(requests))
        counts = np.fromiter(map(len, new_tokens), np.int64, len(requests))
        tokens = np.fromiter(chain.from_iterable(new_tokens), np.int32)
        index.read(self._rows, batch, counts, tokens, self._chances, self._trials)
        self._turn += SEARCHES_PER_STEP
        index.guess(
            self._ring, self._written, self._rows, batch, self._chances, self._turn, SEARCHES_PER_STEP
        )

    @property
    def guessing(self) -> int:
        """How many requests it has a guess for."""
        return int(np.count_nonzero(self._rows.starts < self._rows.ends))

    def offers(self, prices: LookupPrices, lag: int) -> dict[str, Offer]:
        fields = index.appraise(self._rows, self._chances, np.array(prices.costs), lag)
        rows = np.flatnonzero(fields[0])
        offers = map(Offer._make, zip(*(each[rows].tolist() for each in fields), strict=True))
        return dict(zip(map(self._names.__getitem__, rows.tolist()), offers, strict=True))

    def continuation(self, request: str, length: int) -> list[int]:
        tokens: list[int] = self._rows.guesses[self._coming(request)].tolist()[:length]
        return tokens + [0] * (length - len(tokens))

    def chances(self, request: str) -> list[float]:
        """That each token of the continuation is right, if those before it are."""
        chances: list[float] = self._chances[self._rows.kinds[self._coming(request)]].tolist()
        return chances

    def forget(self, request: str) -> None:
        if (row := self._row_of.pop(request, None)) is not None:
            self._rows.ends[row] = 0
            self._free.append(row)

    def snapshot(self) -> Snapshot:
        oldest = self._written - self.tokens
        tokens, owners = (np.roll(each[: self.tokens], -oldest).tobytes() for each in self._ring[:2])
        return Snapshot(tokens, owners, self._chances.tobytes())

    def adopt(self, snapshot: Snapshot) -> None:
        self._append(
            np.frombuffer(snapshot.tokens, np.int32).copy(), np.frombuffer(snapshot.owners, np.int64).copy()
        )
        self._chances[:] = np.frombuffer(snapshot.chances)

    def _append(self, tokens: np.ndarray, owners: np.ndarray) -> None:
        index.append(self._ring, self._written, tokens, owners)
        self._written += len(tokens)

    def _coming(self, request: str) -> tuple[int, slice]:
        row = self._row_of[request]
        return row, slice(self._rows.starts.item(row), self._rows.ends.item(row))


def _owner(tenant: str) -> int:
    digest = hashlib.blake2b(tenant.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True) | 1  # Never `NOBODY`.


def _empty_rows(count: int) -> Rows:
    tails, guesses, kinds = (
        np.zeros((count, width), np.int32) for width in (CONTEXT, MOST_GUESSES, MOST_GUESSES)
    )
    owners, starts, ends = np.zeros((3, count), np.int64)
    return Rows(owners, tails, guesses, kinds, starts, ends)


def _prior_chances() -> np.ndarray:
    """By kind: the winner's share of the vote, discounted for a short match and for few voters."""
    matches, shares, counts = np.meshgrid(
        (1, *index.MATCH_BANDS), (0.3, *index.SHARE_BANDS), (1, *index.COUNT_BANDS), indexing="ij"
    )
    evidence = matches * np.sqrt(counts)
    chances: np.ndarray = (shares * evidence / (evidence + 3)).flatten()
    return chances
