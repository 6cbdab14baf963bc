"""The link's messages, and their frames: a header with magic, version and size, then MessagePack.

A connection starts with this handshake. Only the two `Hello`s are sent in the clear.

    target -> pool   Hello
    pool -> target   Hello, DrafterInfo   If the target can decrypt this, the pool has the cluster's secret.
    target -> pool   Confirm              If the pool can decrypt this, the target has it too.
"""

import socket
import struct

import msgspec
from cryptography.exceptions import InvalidTag

from autoscale.speculation.marginal import MarginalCosts
from serve.link.encryption import Cipher, KeyExchange
from serve.protocol.drafts import Draft, Job

VERSION = 2
MAX_FRAME_BYTES = 64 << 20
MAX_HANDSHAKE_BYTES = 1024  # The largest frame from a peer that has not yet proved that it has the secret.

_MAGIC = b"SPFL"
_HEADER = struct.Struct("!4sHI")
# The kernel closes the connection to an unreachable peer after about 10 s, even while the link is idle.
_TCP_OPTIONS = {
    socket.TCP_NODELAY: 1,
    socket.TCP_KEEPIDLE: 4,
    socket.TCP_KEEPINTVL: 2,
    socket.TCP_USER_TIMEOUT: 10_000,
}


class LinkError(Exception):
    """The link must be closed. The message never quotes what was sent, which may be a user's text."""


class WrongKeyError(LinkError):
    """The first encrypted frame could not be decrypted: the peer has another secret or pool name."""


class Message(msgspec.Struct, array_like=True, tag=True, forbid_unknown_fields=True):
    pass


class Hello(Message):
    public_key: bytes


class DrafterInfo(Message):
    reach: int
    """The longest context that the drafter can draft for, in tokens."""
    state_bytes: int
    """The size of the target's hidden states for one token. 0 for a drafter that needs only tokens."""


class Confirm(Message):
    pass


class DraftQuery(Message):
    jobs: list[Job]
    """Each continues its request's tokens, or replaces them if it starts at 0."""
    ended: list[str]
    """The requests that the pool can free."""
    costs: MarginalCosts
    wait_s: float
    """How long the target waits for drafts. At 0 it wants no reply, and the pool only drafts ahead."""


class DraftReply(Message):
    drafts: list[Draft]
    prepared: int
    """How many of the drafts were ready before the query came."""
    working_s: float
    """The time from the query's arrival to this reply. The rest of the round trip is the link's."""


class Refused(Message):
    reason: str


_PLAIN_MESSAGES = msgspec.msgpack.Decoder(Hello | Refused)
_ENCRYPTED_MESSAGES = msgspec.msgpack.Decoder(DrafterInfo | Confirm | DraftQuery | DraftReply | Refused)


class Codec:
    """Turns one connection's messages into frames, and the bytes that it receives into messages."""

    def __init__(self) -> None:
        self.cipher: Cipher | None = None
        self.is_authenticated = False
        """Whether a frame from the peer has been decrypted, which proves that it has the secret."""
        self._buffer = bytearray()

    def start_encryption(self, exchange: KeyExchange, hello: Hello) -> None:
        """From now on, frames must be sent in the order in which they were encoded."""
        try:
            self.cipher = exchange.cipher(hello.public_key)
        except ValueError:
            raise LinkError("the peer's public key is not valid") from None

    def encode(self, message: Message) -> bytes:
        body = msgspec.msgpack.encode(message)
        if self.cipher is None:
            assert isinstance(message, Hello | Refused), "only these may be sent in the clear"
        else:
            body = self.cipher.encrypt(body)
        return _HEADER.pack(_MAGIC, VERSION, len(body)) + body

    def feed(self, data: bytes | memoryview) -> None:
        self._buffer += data

    def next_message(self) -> Message | None:
        """Returns None until a whole frame has been fed."""
        if len(self._buffer) < _HEADER.size:
            return None
        magic, version, size = _HEADER.unpack_from(self._buffer)
        limit = MAX_FRAME_BYTES if self.is_authenticated else MAX_HANDSHAKE_BYTES
        if magic != _MAGIC:
            raise LinkError("the peer does not speak specfleet's link")
        if version != VERSION:
            raise LinkError(f"the peer speaks version {version} of the link, not {VERSION}; run one release")
        if size > limit:
            raise LinkError(f"a frame of {size} bytes is above the limit of {limit}")
        end = _HEADER.size + size
        if len(self._buffer) < end:
            return None
        with memoryview(self._buffer)[_HEADER.size : end] as body:  # Hidden states are too large to copy.
            message = self._decode(body)
        del self._buffer[:end]
        return message

    def _decode(self, body: memoryview) -> Message:
        message: Message
        try:
            if self.cipher is None:
                message = _PLAIN_MESSAGES.decode(body)
            else:
                message = _ENCRYPTED_MESSAGES.decode(self.cipher.decrypt(body))
                self.is_authenticated = True
        except InvalidTag:
            if self.is_authenticated:
                raise LinkError("a frame was altered on the way") from None
            raise WrongKeyError("the link needs the cluster's secret") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError):
            raise LinkError("a frame is malformed") from None
        return message


def set_tcp_options(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _TCP_OPTIONS.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
