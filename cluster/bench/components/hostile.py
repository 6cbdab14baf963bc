"""The costliest requests that we know of, each at the endpoint's limit or far past it.

The benchmark of neighbours and the tests of bad requests both send them.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from serve.gateway.limits import MAX_BODY_BYTES, MAX_CONTAINERS, MAX_MEMBERS, MAX_VALUES
from serve.gateway.request_fields import MAX_BAD_WORDS_BYTES, MAX_N, MAX_SEQUENCES
from serve.protocol.admission import max_text_bytes

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
SPARE = 64  # Under each limit, for the rest of the body.

Body = dict[str, Any]


class Hostile(NamedTuple):
    name: str
    path: str
    make: Callable[[], Body]
    statuses: tuple[int, ...] = (400,)
    """The right answers. There are two where the vocabulary or the model runner decides."""

    def body(self, model: str) -> bytes:
        shortest = {"max_output_tokens" if self.path == RESPONSES else "max_tokens": 2}
        return json.dumps({"model": model} | shortest | self.make(), separators=(",", ":")).encode()


def hostile_requests(max_model_len: int) -> list[Hostile]:
    return [*_to_validate(), *_to_tokenise(max_text_bytes(max_model_len)), *_grammars(), *_many_sequences()]


def _says(content: object, count: int = 1) -> list[Body]:
    return [{"role": "user", "content": content}] * count


def _to_validate() -> Iterator[Hostile]:
    objects, values = MAX_CONTAINERS - SPARE, MAX_VALUES - SPARE
    for path, field in (
        (RESPONSES, "input"),
        *((path, "messages") for path in (CHAT, MESSAGES, COUNT, "/tokenize")),
    ):
        yield from _lists(path, field, objects, values)
    tool = {"type": "function", "function": {"name": "f"}}
    yield Hostile(
        "tools", CHAT, lambda: {"messages": _says("a"), "tools": [tool] * (objects // 2)}, (200, 400)
    )
    unknown = range(MAX_MEMBERS - SPARE)
    yield Hostile("unknown fields", RESPONSES, lambda: {"input": "a"} | {f"_{n}": 0 for n in unknown}, (200,))
    yield Hostile("tokens", COMPLETIONS, lambda: {"prompt": [1] * values})
    yield Hostile("tokens", "/detokenize", lambda: {"tokens": [70] * values}, (200,))
    yield Hostile("texts for tokens", "/detokenize", lambda: {"tokens": ["a"] * values})
    yield Hostile("32 MiB of objects", RESPONSES, lambda: {"input": [{}] * (MAX_BODY_BYTES // 3 - SPARE)})


def _lists(path: str, field: str, objects: int, values: int) -> Iterator[Hostile]:
    counted = (200,) if path in (COUNT, "/tokenize") else (400,)  # Those two take more than the context.
    part = {"type": "input_text" if path == RESPONSES else "text", "text": "a"}
    yield Hostile("empty objects", path, lambda: {field: [{}] * objects})
    yield Hostile("numbers for messages", path, lambda: {field: [1] * values})
    yield Hostile("sound messages", path, lambda: {field: _says("a", objects)}, (*counted, 400))
    yield Hostile("a bad last message", path, lambda: {field: [*_says("a", objects), {}]})
    yield Hostile("parts of a message", path, lambda: {field: _says([part] * objects)}, (*counted, 400))


def _to_tokenise(limit: int) -> Iterator[Hostile]:
    def dense(size: int) -> str:
        return "1 " * (size // 2)  # A token for each byte.

    whole, truncated = MAX_BODY_BYTES - 1024, {"truncate_prompt_tokens": 100}
    yield Hostile("text at the limit", "/tokenize", lambda: {"prompt": dense(limit)}, (200,))
    yield Hostile("text at the limit", COUNT, lambda: {"messages": _says(dense(limit - 1024))}, (200, 400))
    yield Hostile("truncated at the limit", COMPLETIONS, lambda: {"prompt": dense(limit)} | truncated, (200,))
    yield Hostile("two such prompts", COMPLETIONS, lambda: {"prompt": [dense(limit)] * 2} | truncated, (200,))
    yield Hostile("32 MiB of text", "/tokenize", lambda: {"prompt": dense(whole)})
    yield Hostile("32 MiB, truncated", COMPLETIONS, lambda: {"prompt": dense(whole)} | truncated)
    yield Hostile("32 MiB, truncated", CHAT, lambda: {"messages": _says(dense(whole))} | truncated)
    yield Hostile("32 MiB of text", MESSAGES, lambda: {"messages": _says(dense(whole))})
    yield Hostile("32 MiB of text", RESPONSES, lambda: {"input": dense(whole), "truncation": "auto"})
    words = [dense(MAX_BAD_WORDS_BYTES - SPARE)]
    yield Hostile("a long bad word", COMPLETIONS, lambda: {"prompt": "a", "bad_words": words}, (200, 400))


def _grammars() -> Iterator[Hostile]:
    def following(grammar: Body, **options: object) -> Callable[[], Body]:
        return lambda: {"prompt": "a", "max_tokens": 64, "structured_outputs": grammar} | options

    ambiguous = {"regex": "(.*)*" * 20 + "x{999}"}
    yield Hostile("an ambiguous regex", COMPLETIONS, following(ambiguous), (200, 400))
    yield Hostile("the same, 8 times", COMPLETIONS, following(ambiguous, n=8), (200, 400))
    yield Hostile("a far worse one", COMPLETIONS, following({"regex": "ab" + "(.*)*" * 2000 + "x{999}"}))
    yield Hostile("a huge regex", COMPLETIONS, following({"regex": "(.{0,9}a?b)" * 200_000}))
    for name, grammar in (
        ("an endless grammar", {"grammar": "root ::= root"}),
        ("an endless schema", {"json": {"$ref": "#"}}),
        ("a regex for nothing", {"regex": r"[^\s\S]"}),
    ):
        yield Hostile(name, COMPLETIONS, following(grammar, stream=True))
    forbidden = following({"choice": ["a"]}, bad_words=["a"], stream=True)
    yield Hostile("a forbidden choice", COMPLETIONS, forbidden)


def _many_sequences() -> Iterator[Hostile]:
    short = {"max_tokens": 1}
    yield Hostile("256 choices", COMPLETIONS, lambda: {"prompt": "a", "n": MAX_N, "max_tokens": 4}, (200,))
    prompts = ["a"] * (MAX_SEQUENCES // 2)
    yield Hostile("2,048 sequences", COMPLETIONS, lambda: {"prompt": prompts, "n": 2} | short, (200,))
    yield Hostile("a bad second prompt", COMPLETIONS, lambda: {"prompt": [[1], [10**6]], "stream": True})
    options = {"vllm_xargs": {"a": "a" * (1 << 20)}}
    yield Hostile("large options, 256 times", COMPLETIONS, lambda: {"prompt": "a", "n": MAX_N} | options)
