"""What passes between a gateway and a target replica."""

import msgspec

Headers = list[tuple[bytes, bytes]]


class Call(msgspec.Struct, frozen=True, array_like=True):
    """An HTTP request, whole."""

    method: str
    path: str
    headers: Headers
    body: bytes


class Tokens(msgspec.Struct, frozen=True, array_like=True):
    """New tokens of one choice of one of a request's prompts."""

    prompt: int
    choice: int
    ids: list[int]
    prompt_ids: list[int] | None = None
    """Sent with the prompt's first tokens only."""


class Frame(msgspec.Struct, frozen=True, array_like=True):
    """The next bytes of a response, and the tokens generated since the frame before.

    With the tokens, a gateway knows enough to have another replica continue the response.
    """

    body: bytes
    tokens: list[Tokens] = []
    last: bool = False
    status: int | None = None
    """On the first frame only, as are the headers."""
    headers: Headers = []


encode = msgspec.msgpack.encode
decode_call = msgspec.msgpack.Decoder(Call).decode
decode_frame = msgspec.msgpack.Decoder(Frame).decode
