"""What passes between a gateway and a target replica."""

from typing import Literal

import msgspec

from autoscale.routing import Prefix

Headers = list[tuple[bytes, bytes]]
Logprob = tuple[int, float, int | None, str | None]
"""A token's id, log probability, rank and text."""
Loss = Literal["absent", "killed", "crashed", "stalled"]
"""The replica was gone before the request came; or was killed; or failed by itself; or fell silent."""


class Call(msgspec.Struct, frozen=True, array_like=True):
    """An HTTP request, whole."""

    method: str
    path: str
    headers: Headers
    body: bytes
    sequences: int = 0
    """How many texts it has the engine write."""
    prefix: Prefix | None = None
    is_retry: bool = False
    """It has had its place in a queue once, so no queue refuses it."""
    transcript: list[bytes] = []
    """What another replica had answered before it was lost, from `Transcript.packed`."""
    refused: int = 0
    """Requests that the gateway has turned away since its last call. The replica policy counts them."""
    tenant: str = ""
    """Stands for its key. Tenants share nothing that is cached."""


class Tokens(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """New tokens of one choice of one of a request's prompts."""

    prompt: int
    choice: int
    ids: list[int]
    prompt_ids: list[int] | None = None
    """Sent with the prompt's first tokens only, as is the next."""
    cached: tuple[int | None, int | None] | None = None
    """The prompt tokens that were read from the cache, and written to it."""
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    logprobs: list[list[Logprob]] | None = None


class Capacity(msgspec.Struct, frozen=True, array_like=True):
    places: int
    """For the sequences that a replica runs or queues."""
    per_request: int
    """A request's further sequences wait for its earlier ones, and hold no place."""

    def places_for(self, call: Call) -> int:
        return min(call.sequences, self.per_request)


class Admission(msgspec.Struct, frozen=True, array_like=True):
    admitted: bool
    held: int
    capacity: Capacity


class Frame(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The next bytes of a response, and the tokens generated since the frame before.

    With the tokens, a gateway knows enough to have another replica continue the response.
    An empty frame says only that the replica lives.
    """

    body: bytes
    tokens: list[Tokens] = []
    last: bool = False
    status: int | None = None
    """On the response's first frame only, as are the headers."""
    headers: Headers = []
    admission: Admission | None = None
    """In a frame of its own, before the response."""
    lost: Loss | None = None
    is_generating: bool = False
    """Said once by an answer that is not streamed, which has no tokens to show it."""


encode = msgspec.msgpack.encode
decode_call = msgspec.msgpack.Decoder(Call).decode
decode_frame = msgspec.msgpack.Decoder(Frame).decode
