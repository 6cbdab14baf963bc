"""One request to `/v1/responses`, as JSON. A replica keeps nothing, so it is sent the whole conversation."""

import re
from collections.abc import Mapping

import msgspec
from msgspec import Raw

from serve.gateway.responses.cache import Stored

EVENT_END = b"\n\n"
_WHOLE_RESPONSE = re.compile(rb"event: response\.(created|in_progress|completed|incomplete|failed)\ndata: ")
_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_items = msgspec.json.Decoder(list[Raw]).decode


class StateFields(msgspec.Struct):
    input: str | list[Raw] = []
    previous_response_id: str | None = None
    store: bool | None = True
    background: bool | None = False
    stream: bool | None = False


class Summary(msgspec.Struct):
    id: str
    status: str
    output: list[Raw]


def summary_of(response: bytes) -> Summary:
    return msgspec.json.decode(response, type=Summary)


def with_fields(json: bytes | Raw, changes: Mapping[str, object]) -> bytes:
    return msgspec.json.encode({**_fields(json), **changes})


class Turn:
    def __init__(self, body: bytes, asked: StateFields, previous: Stored | None) -> None:
        given = [{"role": "user", "content": asked.input}] if isinstance(asked.input, str) else asked.input
        self._inputs: list[object] = [*(_items(previous.conversation) if previous else ()), *given]
        self._own_fields: dict[str, object] = {}  # What the replica is not told, and so cannot repeat.
        changes: dict[str, object] = {}
        if previous:
            self._own_fields["previous_response_id"] = asked.previous_response_id
            changes |= {"input": self._inputs, "previous_response_id": None}
        if asked.background:
            self._own_fields["background"] = True
            changes |= {"background": False, "stream": True}
        self.body = with_fields(body, changes) if changes else body
        self.response = b""
        """The latest that the replica has sent."""
        self.is_finished = False

    def read_answer(self, answer: bytes) -> bytes:
        """Returns it as the client should get it."""
        self.response = with_fields(answer, self._own_fields) if self._own_fields else answer
        self.is_finished = True
        return self.response

    def read_events(self, chunk: bytes) -> list[bytes]:
        """Returns them as the client should get them. Only the first two and the last hold a response."""
        events = [event + EVENT_END for event in chunk.split(EVENT_END) if event]
        for index, event in enumerate(events):
            if whole := _WHOLE_RESPONSE.match(event):
                data = event[whole.end() :]
                self.response = with_fields(_fields(data)["response"], self._own_fields)
                self.is_finished = whole[1] not in (b"created", b"in_progress")
                events[index] = whole[0] + with_fields(data, {"response": Raw(self.response)}) + EVENT_END
        return events

    def stored(self) -> tuple[str, Stored]:
        summary = summary_of(self.response)
        return summary.id, Stored(self.response, msgspec.json.encode([*self._inputs, *summary.output]))
