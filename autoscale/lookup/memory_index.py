"""The memory's compiled loops: a ring of tokens with hash chains, and a vote on what comes next.

The ring overwrites its oldest tokens, and a chain ends where it reaches those, so evicting takes no work.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

ORDERS = (4, 2, 1)  # Each place is chained to the last that followed the same 4, 2 and 1 tokens.
CONTEXT = 32  # The most tokens that count towards a match.
CANDIDATES, ENOUGH_CANDIDATES, LONGEST_WALK = 24, 3, 48
LEAST_SURVIVAL = 0.05
MEMORY_TRIALS = 400
NOBODY = 0  # The owner of a token that is only context, and is never drafted.

# A guess's kind is its bands of these three. Each kind has its own chance of being right.
MATCH_BANDS, SHARE_BANDS, COUNT_BANDS = (2, 3, 4, 6, 8, 12, 20), (0.5, 0.7, 0.9, 0.999), (2, 4, 12)
_WEIGHTS = 1.5 ** np.minimum(np.arange(CONTEXT + 1), 12)  # Of a vote, by the length of its match.


class Ring(NamedTuple):
    tokens: Any
    owners: Any
    newest: Any
    """By order and hash: the last place that followed such tokens, counted from the ring's first token."""
    gaps: Any
    """By place and order: how far back the place before it in its chain is."""


class Rows(NamedTuple):
    """One row for each request."""

    owners: Any
    tails: Any
    guesses: Any
    kinds: Any
    """Of each guess."""
    starts: Any
    ends: Any
    """The guesses from `starts` up to here are still to come."""


@numba.njit(inline="always")
def _bucket(ring: Ring, owner: int, text: Any, end: int, order: int) -> int:
    mixed = owner
    for place in range(end - order, end):
        mixed = (mixed ^ text[place & (len(text) - 1)]) * 0x2545F4914F6CDD1D
    return (mixed >> 32) & (ring.newest.shape[1] - 1)  # type: ignore[no-any-return]


@numba.njit(inline="always")
def _band(edges: tuple[float, ...], value: float) -> int:
    band = 0
    for edge in edges:
        band += value >= edge
    return band


@numba.njit
def append(ring: Ring, written: int, tokens: Any, owners: Any) -> None:
    size = len(ring.tokens)
    for offset in range(len(tokens)):
        place, owner = written + offset, owners[offset]
        at = place & (size - 1)
        ring.tokens[at], ring.owners[at] = tokens[offset], owner
        for chain in range(len(ORDERS) if owner != NOBODY else 0):
            bucket = _bucket(ring, owner, ring.tokens, place, ORDERS[chain])
            ring.gaps[at, chain] = min(place - ring.newest[chain, bucket], size)
            ring.newest[chain, bucket] = place


@numba.njit
def _find(ring: Ring, written: int, owner: int, tail: Any, places: Any, matches: Any) -> int:
    """The owner's latest places that followed the same tokens as the tail. Returns how many there are."""
    mask, count = len(ring.tokens) - 1, 0
    oldest, too_long = max(written - mask + CONTEXT, 1), CONTEXT + 1
    for chain in range(len(ORDERS)):
        place = ring.newest[chain, _bucket(ring, owner, tail, CONTEXT, ORDERS[chain])]
        for _ in range(LONGEST_WALK):
            if place < oldest or count == CANDIDATES:
                break
            if ring.owners[place & mask] == owner:
                match = 0
                while (
                    match < CONTEXT and ring.tokens[(place - match - 1) & mask] == tail[CONTEXT - match - 1]
                ):
                    match += 1
                if ORDERS[chain] <= match < too_long:  # A longer match was in the chain before.
                    places[count], matches[count] = place, match
                    count += 1
            place -= ring.gaps[place & mask, chain]
        if count >= ENOUGH_CANDIDATES:
            break
        too_long = ORDERS[chain]
    return count


@numba.njit
def _guess(ring: Ring, written: int, rows: Rows, row: int, chances: Any, scratch: Any) -> None:
    """The places vote on each token in turn, and those that lose drop out."""
    places, matches, votes = scratch[0], scratch[1], scratch[2]
    owner, mask = rows.owners[row], len(ring.tokens) - 1
    count = _find(ring, written, owner, rows.tails[row], places, matches)
    length, survival = 0, 1.0
    while count and length < rows.guesses.shape[1] and survival > LEAST_SURVIVAL:
        total = 0.0
        for each in range(count):
            at = (places[each] + length) & mask
            votes[each] = ring.tokens[at] if ring.owners[at] == owner else -1
            total += _WEIGHTS[matches[each]]
        winner, most = -1, 0.0
        for each in range(count):
            if votes[each] != winner and votes[each] >= 0 and 2 * most < total:
                weight = 0.0
                for other in range(each, count):
                    weight += _WEIGHTS[matches[other]] if votes[other] == votes[each] else 0.0
                if weight > most:
                    winner, most = votes[each], weight
        if winner < 0:
            break
        kept = longest = 0
        for each in range(count):
            if votes[each] == winner:
                longest = max(longest, matches[each])
                places[kept], matches[kept] = places[each], min(matches[each] + 1, CONTEXT)
                kept += 1
        kind = _band(MATCH_BANDS, longest) * (len(SHARE_BANDS) + 1) + _band(SHARE_BANDS, most / total)
        kind = kind * (len(COUNT_BANDS) + 1) + _band(COUNT_BANDS, kept)
        rows.guesses[row, length], rows.kinds[row, length] = winner, kind
        count, length, survival = kept, length + 1, survival * chances[kind]
    rows.starts[row], rows.ends[row] = 0, length


@numba.njit
def read(rows: Rows, batch: Any, counts: Any, tokens: Any, chances: Any, trials: Any) -> None:
    """Score each row's guesses against its new tokens. A row of -1 is a request that is not followed."""
    ends = counts.cumsum()
    for place in range(len(batch)):
        row, new = batch[place], tokens[ends[place] - counts[place] : ends[place]]
        if row < 0:
            continue
        for token in new:
            at = rows.starts[row]
            if at < rows.ends[row]:
                kind, is_right = rows.kinds[row, at], rows.guesses[row, at] == token
                trials[kind] = min(trials[kind] + 1, MEMORY_TRIALS)
                chances[kind] += (is_right - chances[kind]) / trials[kind]
                rows.starts[row] = at + 1 if is_right else rows.ends[row]
        tail = rows.tails[row]
        for source in range(len(new), CONTEXT + len(new)):
            tail[source - len(new)] = tail[source] if source < CONTEXT else new[source - CONTEXT]


@numba.njit
def guess(ring: Ring, written: int, rows: Rows, batch: Any, chances: Any, turn: int, searches: int) -> None:
    """In a batch of more than `searches`, the rows that are running out of guesses take turns."""
    scratch, is_large = np.empty((3, CANDIDATES), np.int64), len(batch) > searches
    for place in range(len(batch)):
        row = batch[(place + turn) % len(batch)]
        if row >= 0 and searches and not (is_large and rows.ends[row] - rows.starts[row] > ORDERS[0]):
            _guess(ring, written, rows, row, chances, scratch)
            searches -= 1


@numba.njit
def appraise(rows: Rows, chances: Any, costs: Any, lag: int) -> tuple[Any, Any, Any]:
    """For each row, the fields of its `Offer`."""
    lengths = np.zeros(len(rows.ends), np.int64)
    worths, reaches = np.zeros(len(lengths)), np.ones(len(lengths))
    for row in range(len(lengths)):
        start, end, survival, gained = rows.starts[row] + lag, rows.ends[row], 1.0, 0.0
        if start >= end:
            continue
        for at in range(start - lag, start):
            reaches[row] *= chances[rows.kinds[row, at]]
        for length in range(1, len(costs)):
            survival *= chances[rows.kinds[row, start + length - 1]] if start + length <= end else 0.0
            gained += survival
            if gained - costs[length] > worths[row]:
                lengths[row], worths[row] = length, gained - costs[length]
    return lengths, worths, reaches
