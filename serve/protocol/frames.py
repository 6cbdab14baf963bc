"""The messages between a gateway and a replica: one `Call` in, a stream of `Frame`s out."""

from typing import Literal

import msgspec

from autoscale.routing import Prefix

Headers = list[tuple[bytes, bytes]]
Logprob = tuple[int, float, int | None, str | None]
"""A token's id, log probability, rank and text."""
Loss = Literal["absent", "killed", "crashed", "stalled"]
"""How a replica was lost: gone before the request came, killed, crashed, or no longer sending frames."""


class Call(msgspec.Struct, frozen=True, array_like=True):
    """A complete HTTP request."""

    method: str
    path: str
    headers: Headers
    body: bytes
    sequences: int = 0
    """The number of prompts times `n`."""
    prefix: Prefix | None = None
    is_retry: bool = False
    """A lost replica had admitted it, so the next one admits it even with a full queue."""
    transcript: list[bytes] = []
    """What another replica had answered before it was lost, from `Transcript.packed`."""
    refused: int = 0
    """Sequences that the gateway has refused since its last call. The autoscaler counts them as load."""
    tenant: str = ""
    """Identifies the API key. Tenants share no caches."""
    is_batch: bool = False
    """Its key has batch priority, and gets only what interactive keys leave."""
    may_learn: bool = False
    """Its key allows its text to be kept, to tune the drafter on."""


class Tokens(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """New tokens of one choice of one of a request's prompts."""

    prompt: int
    choice: int
    ids: list[int]
    prompt_ids: list[int] | None = None
    """Sent only with the prompt's first tokens, like `cached`."""
    cached: tuple[int | None, int | None] | None = None
    """The prompt tokens that were read from the cache, and written to it."""
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    logprobs: list[list[Logprob]] | None = None


class Usage(msgspec.Struct, array_like=True, gc=False):
    """A request's tokens so far, including those that a lost replica had sent."""

    prompt: int = 0
    cached: int = 0
    generated: int = 0
    accepted: int = 0
    """The generated tokens that were drafts."""
    queue_s: float = 0.0
    """How long it waited for room in this replica's batch."""


class Capacity(msgspec.Struct, frozen=True, array_like=True):
    slots: int
    """How many sequences the replica can run and queue in all."""
    per_request: int
    """The most slots that one request holds. Its other sequences wait for those to finish."""

    def slots_for(self, call: Call) -> int:
        return min(call.sequences, self.per_request)


class Admission(msgspec.Struct, frozen=True, array_like=True):
    admitted: bool
    held: int
    """Slots in use, including this request's."""
    capacity: Capacity
    held_by_batch: int = 0


class Frame(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The next bytes of a response, and the tokens generated since the frame before.

    With the tokens, a gateway knows enough to have another replica continue the response.
    An empty frame is a heartbeat.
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
    usage: Usage | None = None
    """On every frame once the request has got past prefill. If it is not streamed, a heartbeat says so."""


encode = msgspec.msgpack.encode
decode_call = msgspec.msgpack.Decoder(Call).decode
decode_frame = msgspec.msgpack.Decoder(Frame).decode
