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
BYTES_PER_TOKEN = 4

_SCORED = ("documents", "items", "text_2", "data_2")
PROMPT_FIELDS: dict[str, tuple[str, ...]] = {
    "/v1/chat/completions": (),
    "/v1/completions": ("prompt",),
    "/v1/responses": (),
    "/v1/messages": (),
    "/v1/chat/completions/batch": ("messages",),
    "/cohere/v2/chat": (),
    "/v1/systemone": (),
    "/generative_scoring": ("items",),
    **dict.fromkeys(("/v1/embeddings", "/pooling", "/classify"), ("input", "messages")),
    "/v2/embed": ("texts", "images", "inputs"),
    **dict.fromkeys(("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"), _SCORED),
}
"""The routes that run the model, each with the fields that may hold a list of prompts."""
GENERATING_ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/cohere/v2/chat",
)
INVOCATIONS = "/invocations"
MODEL_ROUTES = (*PROMPT_FIELDS, INVOCATIONS, "/v1/messages/count_tokens", "/tokenize", "/detokenize")

_OPENING_BYTES = 512
_OPENING_TURNS = 64
_NOTHING = Raw(b"")
_TOKEN_IDS, _TURNS = re.compile(rb"\[\s*[-0-9]"), re.compile(rb"\[\s*{")  # Lists that are one prompt.
_BILLING_BLOCK = re.compile(rb'"x-anthropic-billing-header[^"]*"')  # New each time, and vLLM drops it.
_COUNT = re.compile(rb'"?([0-9]{1,9})')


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
    query: Raw = _NOTHING
    documents: Raw = _NOTHING
    items: Raw = _NOTHING
    text_2: Raw = _NOTHING
    data_2: Raw = _NOTHING
    texts: Raw = _NOTHING
    images: Raw = _NOTHING
    inputs: Raw = _NOTHING
    max_tokens: Raw = _NOTHING
    max_completion_tokens: Raw = _NOTHING
    max_output_tokens: Raw = _NOTHING

    def route(self) -> str:
        """The route that a request to SageMaker's `/invocations` stands for."""
        for path, field in (
            ("/v1/chat/completions", self.messages),
            ("/v1/embeddings", self.input),
            ("/rerank", self.query),
            ("/score", any(getattr(self, name) for name in _SCORED)),
        ):
            if field:
                return path
        return "/v1/completions"

    def check_limits(self) -> None:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or self.stop_sequences or []
        if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
            limit = f"{MAX_STOP_STRINGS} stop strings, of {MAX_STOP_CHARACTERS} characters each"
            raise Refusal(400, f"the limit is {limit}", "stop")
        if len(self.bad_words) > MAX_BAD_WORDS_BYTES:  # vLLM tokenises them on the replica's event loop.
            raise Refusal(400, f"the limit for `bad_words` is {MAX_BAD_WORDS_BYTES >> 10} KiB", "bad_words")
        if len(self.request_id or "") > MAX_ID_CHARACTERS:  # Every step and every chunk repeats it.
            raise Refusal(400, f"the limit for `request_id` is {MAX_ID_CHARACTERS} characters", "request_id")

    def count_sequences(self, path: str, body_bytes: int) -> int:
        """The number of prompts times `n`. Refuses a request that asks for too many."""
        try:
            n = float(1 if self.n is None else self.n)
        except ValueError:
            n = 0
        if not 1 <= n <= MAX_N:
            raise Refusal(400, f"`n` must be from 1 to {MAX_N}", "n")
        sequences = int(n) * max([1, *map(self._count_prompts, PROMPT_FIELDS[path])])
        if sequences > MAX_SEQUENCES:
            raise Refusal(400, f"prompts times `n` is {sequences}, above the limit of {MAX_SEQUENCES}", "n")
        options_bytes = body_bytes - sum(
            len(getattr(self, name)) for name in {"messages", *PROMPT_FIELDS[path]}
        )
        if sequences * options_bytes > MAX_COPIED_BYTES:
            limit = f"together they pass the limit of {MAX_COPIED_BYTES >> 20} MiB"
            raise Refusal(400, f"each of the {sequences} sequences gets a copy of the options; {limit}", "n")
        return sequences

    def estimate_tokens(self, body_bytes: int, sequences: int) -> int:
        """What a key's `tokens_per_minute` holds back for the request, until its usage is known."""
        longest = _COUNT.match(self.max_completion_tokens) or _COUNT.match(
            self.max_tokens or self.max_output_tokens
        )
        return (
            body_bytes // BYTES_PER_TOKEN + (sequences * int(longest[1]) if longest else 0)
            if sequences
            else 0
        )

    def _count_prompts(self, name: str) -> int:
        value: Raw = getattr(self, name)
        is_one = _TOKEN_IDS.match(value) or (name == "messages" and _TURNS.match(value))
        return 1 if is_one else len(_items(value))

    def prefix(self, tenant: str) -> Prefix | None:
        """Hashes for prefix-aware routing. Raw JSON will do: a client encodes a turn alike each time."""
        preamble = b"".join((_BILLING_BLOCK.sub(b"", self.system), self.instructions, self.tools))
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
