"""The link's frames: a header with magic, version and size, then one MessagePack message."""

import hmac
import socket
import struct
from typing import Any

import msgspec

from autoscale.speculation.marginal import MarginalCosts
from serve.protocol.drafts import Draft, Job

VERSION = 1
MAX_FRAME_BYTES = 64 << 20
MAX_GREETING_BYTES = 1024  # All that is held for a peer that has yet to show the secret.
NONCE_BYTES = 16

_MAGIC = b"SPFL"
_HEADER = struct.Struct("!4sHI")
# A peer that is cut off is given up after about 10 s, even while the link is idle.
_TCP = {
    socket.TCP_NODELAY: 1,
    socket.TCP_KEEPIDLE: 4,
    socket.TCP_KEEPINTVL: 2,
    socket.TCP_USER_TIMEOUT: 10_000,
}


class LinkError(Exception):
    """The link cannot go on. The message never quotes what was sent, which may be a user's text."""


class Message(msgspec.Struct, array_like=True, tag=True, forbid_unknown_fields=True):
    pass


class Hello(Message):
    nonce: bytes


class Challenge(Message):
    nonce: bytes
    proof: bytes
    """The pool proves itself first, so that no text goes to an impostor."""


class Proof(Message):
    proof: bytes


class Welcome(Message):
    reach: int
    """The longest text that it can draft for."""
    state_bytes: int
    """Of the target's hidden states, for each token. 0 for a drafter that needs only tokens."""


class Ask(Message):
    jobs: list[Job]
    """Each continues its request's text, or starts it afresh from 0."""
    ended: list[str]
    costs: MarginalCosts
    wait_s: float
    """How long the target waits for drafts. At 0 it wants no answer, and the pool only prepares."""


class Answer(Message):
    drafts: list[Draft]
    prepared: int
    """How many of them were ready before they were asked for."""
    working_s: float
    """From the ask's arrival until this answer. The rest of the round trip is the link's."""


class Refused(Message):
    reason: str


def encode(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _HEADER.pack(_MAGIC, VERSION, len(body)) + body


def tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _TCP.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def proof(secret: bytes, role: str, pool: str, nonces: bytes) -> bytes:
    """It holds for one connection to one pool, and from one side."""
    return hmac.digest(secret, f"{role} {pool} ".encode() + nonces, "sha256")


class Parser:
    """Takes bytes as they come, and gives whole messages."""

    _GREETINGS = msgspec.msgpack.Decoder(Hello | Challenge | Proof | Welcome | Refused)
    _BUSINESS = msgspec.msgpack.Decoder(Ask | Answer | Refused)

    def __init__(self) -> None:
        self.trusted = False
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def take(self) -> Any:
        """The next message, or None until all of it has come."""
        if len(self._buffer) < _HEADER.size:
            return None
        magic, version, size = _HEADER.unpack_from(self._buffer)
        limit = MAX_FRAME_BYTES if self.trusted else MAX_GREETING_BYTES
        if magic != _MAGIC:
            raise LinkError("the peer does not speak specfleet's link")
        if version != VERSION:
            raise LinkError(f"the peer speaks version {version} of the link, not {VERSION}; run one release")
        if size > limit:
            raise LinkError(f"a frame of {size} bytes is above the limit of {limit}")
        if len(self._buffer) < (end := _HEADER.size + size):
            return None
        body = self._buffer[_HEADER.size : end]
        del self._buffer[:end]
        try:
            return (self._BUSINESS if self.trusted else self._GREETINGS).decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError):
            raise LinkError("a frame is malformed") from None
