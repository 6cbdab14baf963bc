"""Resuming a stream on another replica.

The gateway keeps a `Transcript` of the frames sent so far, and gives it to the new replica. That replica
replays the old tokens, so vLLM writes the whole stream again. `ReplayFilter` drops what the client has.
"""

import re
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable

import msgspec

from serve.protocol.frames import Frame, decode_frame, encode

FRAMES_IN_A_PACK = 128  # Chunks repeat each other, so a pack shrinks to about a tenth.
MAX_PACKED_BYTES = 64 << 20

_decode_pack = msgspec.msgpack.Decoder(list[bytes]).decode
_END = b"\n\n"
_CHOICE = re.compile(rb'"choices":\[\{"index":(\d+)')
# Neither pattern can match within a user's or a model's text, where quotation marks are escaped.
_ID_FIELD = re.compile(rb'("(?:id|item_id|call_id|system_fingerprint|(created)(?:_at)?)": ?)("[^"\\]*"|\d+)')


class Transcript:
    def __init__(self) -> None:
        self._packs: list[bytes] = []
        self._unpacked: list[bytes] = []
        self._packed_bytes = 0

    def add(self, encoded_frame: bytes) -> None:
        self._unpacked.append(encoded_frame)
        if len(self._unpacked) == FRAMES_IN_A_PACK:
            self._pack()

    def packed(self) -> list[bytes] | None:
        """None if the stream has outgrown the limit."""
        self._pack()
        return self._packs if self._packed_bytes <= MAX_PACKED_BYTES else None

    def _pack(self) -> None:
        if self._unpacked and self._packed_bytes <= MAX_PACKED_BYTES:
            self._packs.append(zlib.compress(encode(self._unpacked), 1))
            self._packed_bytes += len(self._packs[-1])
        self._unpacked = []


def unpack_transcript(packs: Iterable[bytes]) -> list[Frame]:
    return [decode_frame(frame) for pack in packs for frame in _decode_pack(zlib.decompress(pack))]


class ReplayMismatch(Exception):
    """The replay is not what the client was sent."""


class ReplayFilter:
    """Compares each replayed event with the one that was sent, and drops it.

    The two may differ only in ids and timestamps. Later events get the original values of those.
    """

    def __init__(self, sent: bytes) -> None:
        self._sent: defaultdict[bytes, deque[bytes]] = defaultdict(deque)
        for event in _events(sent):
            self._sent[_choice_of(event)].append(event)
        self._original_ids: dict[tuple[bytes, bytes], bytes] = {}

    def unsent(self, chunk: bytes) -> bytes:
        """The part of `chunk` that the client does not have yet. `chunk` must hold whole events."""
        new_events = []
        for event in _events(chunk):
            sent = self._sent[_choice_of(event)]
            if not sent:
                new_events.append(self._with_original_ids(event) + _END)
                continue
            original = sent.popleft()
            for new, old in zip(_ID_FIELD.finditer(event), _ID_FIELD.finditer(original), strict=False):
                self._original_ids[new[2], new[3]] = old[3]
            if self._with_original_ids(event) != original:
                raise ReplayMismatch
        return b"".join(new_events)

    def _with_original_ids(self, event: bytes) -> bytes:
        return _ID_FIELD.sub(
            lambda name: name[1] + self._original_ids.get((name[2], name[3]), name[3]), event
        )


def _events(stream: bytes) -> list[bytes]:
    return [event for event in stream.split(_END) if event and not event.startswith(b":")]


def _choice_of(event: bytes) -> bytes:
    """A choice's events keep their order, but a replay may interleave the choices differently."""
    choice = _CHOICE.search(event)
    return choice[1] if choice else b""
