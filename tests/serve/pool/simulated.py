"""A simulated drafter. It sees its context only through the blocks it is given, as attention does."""

import zlib

from serve.protocol.drafts import DrafterCapacity, Guess

VOCABULARY = 50
CAPACITY = DrafterCapacity(200, 4, 400, VOCABULARY, state_bytes=0, tokens=24, rows=16, rows_ahead=16)


def guess_after(context):
    digest = zlib.crc32(repr(context).encode())
    first = 0.4 + 0.1 * (digest % 6)
    tokens = [(digest + rank) % VOCABULARY for rank in range(3)]
    return Guess(tokens, [first, (1 - first) * 0.6, (1 - first) * 0.3])


def continuation(text, length):
    tokens = []
    for _ in range(length):
        tokens.append(guess_after(text + tokens).tokens[0])
    return tokens


class Drafter:
    """With `state_bytes` it is a head, whose guess depends on the states beside its tokens too."""

    def __init__(self, capacity=CAPACITY):
        self.capacity, self.slots, self.passes = capacity, {}, []

    def __call__(self, work):
        size, width = self.capacity.block_size, self.capacity.state_bytes
        assert sum(len(row.tokens) for row in work.rows) <= self.capacity.tokens
        assert len(work.rows) <= self.capacity.rows
        self.passes.append(work)
        for source, copy in work.copies:
            self.slots |= {(copy, place): self.slots.get((source, place)) for place in range(size)}
        for row, table in zip(work.rows, work.tables, strict=True):
            assert len(row.states) == width * len(row.tokens)
            for index, token in enumerate(row.tokens):
                block, place = divmod(row.start + index, size)
                assert 0 < table[block] < self.capacity.blocks
                self.slots[table[block], place] = (token, row.states[index]) if width else token
        return [
            guess_after(
                [self.slots[table[at // size], at % size] for at in range(row.start + len(row.tokens))]
            )._replace(states=b"\xff" * width)
            for row, table in zip(work.rows, work.tables, strict=True)
        ]
