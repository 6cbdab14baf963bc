"""The frames of a stream so far, kept by the gateway in case another replica has to go on with it."""

import zlib
from collections.abc import Iterable

import msgspec

from serve.protocol.frames import Frame, decode_frame, encode

FRAMES_IN_A_PACK = 128  # Chunks repeat each other, so a pack shrinks to about a tenth.
MAX_PACKED_BYTES = 64 << 20

_decode_pack = msgspec.msgpack.Decoder(list[bytes]).decode


class Transcript:
    def __init__(self) -> None:
        self._packs: list[bytes] = []
        self._loose: list[bytes] = []
        self._packed_bytes = 0

    def add(self, encoded_frame: bytes) -> None:
        self._loose.append(encoded_frame)
        if len(self._loose) == FRAMES_IN_A_PACK:
            self._pack()

    def packed(self) -> list[bytes] | None:
        """None if the stream has outgrown the limit."""
        self._pack()
        return self._packs if self._packed_bytes <= MAX_PACKED_BYTES else None

    def _pack(self) -> None:
        if self._loose and self._packed_bytes <= MAX_PACKED_BYTES:
            self._packs.append(zlib.compress(encode(self._loose), 1))
            self._packed_bytes += len(self._packs[-1])
        self._loose = []


def unpacked(packs: Iterable[bytes]) -> list[Frame]:
    return [decode_frame(frame) for pack in packs for frame in _decode_pack(zlib.decompress(pack))]
