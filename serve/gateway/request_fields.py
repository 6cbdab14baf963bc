"""The fields of a request that the gateway reads: its model, size and prefix. vLLM validates the rest."""

import contextlib
import re

import msgspec
from msgspec import Raw

from autoscale.routing import Prefix, prefix_of
from serve.engine.options import MAX_STOP_STRINGS
from serve.protocol.errors import Refusal

MAX_N = 256
MAX_SEQUENCES = 2048
MAX_STOP_CHARACTERS = 4096
MAX_BAD_WORDS_BYTES = 16 << 10
MAX_ID_CHARACTERS = 1024
MAX_COPIED_BYTES = 64 << 20
_OPENING_BYTES = 512
_OPENING_TURNS = 64
_NOTHING = Raw(b"")
_BATCH = re.compile(rb'\[\s*["[]')  # A list of prompts, as opposed to one prompt's token ids.


class _Turn(msgspec.Struct):
    role: str | None = None


class RequestFields(msgspec.Struct):
    model: str | None = None
    n: float | str | bool | None = None
    stop: str | list[str] | None = None
    stop_sequences: list[str] | None = None
    request_id: str | None = None
    bad_words: Raw = _NOTHING
    system: Raw = _NOTHING
    instructions: Raw = _NOTHING
    tools: Raw = _NOTHING
    messages: Raw = _NOTHING
    input: Raw = _NOTHING
    prompt: Raw = _NOTHING

    def check_limits(self) -> None:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or self.stop_sequences or []
        if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
            limit = f"{MAX_STOP_STRINGS} stop strings, of {MAX_STOP_CHARACTERS} characters each"
            raise Refusal(400, f"the limit is {limit}", "stop")
        if len(self.bad_words) > MAX_BAD_WORDS_BYTES:  # vLLM tokenises them on the replica's event loop.
            raise Refusal(400, f"the limit for `bad_words` is {MAX_BAD_WORDS_BYTES >> 10} KiB", "bad_words")
        if len(self.request_id or "") > MAX_ID_CHARACTERS:  # Every step and every chunk repeats it.
            raise Refusal(400, f"the limit for `request_id` is {MAX_ID_CHARACTERS} characters", "request_id")

    def count_sequences(self, body_bytes: int) -> int:
        """The number of prompts times `n`. Refuses a request that asks for too many."""
        try:
            n = float(1 if self.n is None else self.n)
        except ValueError:
            n = 0
        if not 1 <= n <= MAX_N:
            raise Refusal(400, f"`n` must be from 1 to {MAX_N}", "n")
        prompts = len(_items(self.prompt)) if _BATCH.match(self.prompt) else 1
        sequences = int(n) * max(prompts, 1)
        if sequences > MAX_SEQUENCES:
            raise Refusal(400, f"prompts times `n` is {sequences}, above the limit of {MAX_SEQUENCES}", "n")
        options_bytes = body_bytes - len(self.prompt) - len(self.messages)
        if sequences * options_bytes > MAX_COPIED_BYTES:
            limit = f"together they pass the limit of {MAX_COPIED_BYTES >> 20} MiB"
            raise Refusal(400, f"each of the {sequences} sequences gets a copy of the options; {limit}", "n")
        return sequences

    def prefix(self, tenant: str) -> Prefix | None:
        """Hashes for prefix-aware routing. Raw JSON will do: a client encodes a turn alike each time."""
        preamble = b"".join((self.system, self.instructions, self.tools))
        text = self.messages or self.input or self.prompt
        turns = _items(self.messages or self.input)
        for count, turn in enumerate(turns[:_OPENING_TURNS], 1):
            with contextlib.suppress(msgspec.DecodeError):
                if msgspec.json.decode(turn, type=_Turn).role == "user":
                    opening = preamble + b"".join(turns[:count])
                    return prefix_of(preamble + b"".join(turns), opening, count < len(turns), tenant)
        return prefix_of(preamble + text, preamble + memoryview(text)[:_OPENING_BYTES], False, tenant)


def _items(array: Raw) -> list[Raw]:
    try:
        return msgspec.json.decode(array, type=list[Raw])
    except msgspec.DecodeError:
        return []
