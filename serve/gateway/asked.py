"""The little that a gateway reads of a request: its model, its size and its prefix. vLLM judges the rest."""

import contextlib

import msgspec
from msgspec import Raw

from autoscale.routing import Prefix, prefix_of
from serve.errors import Refusal
from serve.launch import MAX_STOP_STRINGS

MAX_N = 256
MAX_SEQUENCES = 2048
MAX_STOP_CHARACTERS = 4096
_OPENING_BYTES = 512
_NOTHING = Raw(b"")


class _Turn(msgspec.Struct):
    role: str | None = None


class Asked(msgspec.Struct):
    model: str | None = None
    n: float | str | bool | None = None
    stop: str | list[str] | None = None
    stop_sequences: list[str] | None = None
    system: Raw = _NOTHING
    instructions: Raw = _NOTHING
    tools: Raw = _NOTHING
    messages: Raw = _NOTHING
    input: Raw = _NOTHING
    prompt: Raw = _NOTHING

    def check(self) -> None:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or self.stop_sequences or []
        if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
            limit = f"{MAX_STOP_STRINGS} stop strings, of {MAX_STOP_CHARACTERS} characters each"
            raise Refusal(400, f"the limit is {limit}", "stop")

    def sequences(self) -> int:
        try:
            n = float(1 if self.n is None else self.n)
        except ValueError:
            n = 0
        if not 1 <= n <= MAX_N:
            raise Refusal(400, f"`n` must be from 1 to {MAX_N}", "n")
        is_batch = bytes(memoryview(self.prompt)[:256]).lstrip(b"[ \t\r\n").startswith(b'"') or (
            b"[" in bytes(memoryview(self.prompt)[1:256])
        )
        sequences = int(n) * max(len(_items(self.prompt)) if is_batch else 1, 1)
        if sequences > MAX_SEQUENCES:
            raise Refusal(400, f"prompts times `n` is {sequences}, above the limit of {MAX_SEQUENCES}", "n")
        return sequences

    def prefix(self) -> Prefix | None:
        """Of the JSON as it was sent: a client writes a conversation's turns the same way each time."""
        preamble = b"".join((self.system, self.instructions, self.tools))
        text = self.messages or self.input or self.prompt
        turns = _items(self.messages or self.input)
        for count, turn in enumerate(turns, 1):
            with contextlib.suppress(msgspec.DecodeError):
                if msgspec.json.decode(turn, type=_Turn).role == "user":
                    opening = preamble + b"".join(turns[:count])
                    return prefix_of(preamble + b"".join(turns), opening, is_reply=count < len(turns))
        return prefix_of(preamble + text, preamble + memoryview(text)[:_OPENING_BYTES], is_reply=False)


def _items(array: Raw) -> list[Raw]:
    try:
        return msgspec.json.decode(array, type=list[Raw])
    except msgspec.DecodeError:
        return []
