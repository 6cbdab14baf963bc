"""A request's usage where counting the engine's outputs is not enough: after a failover, and at its end."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from serve.protocol.frames import Frame, Usage


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Told(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Answer(msgspec.Struct):
    usage: _Told


def usage_of(transcript: Sequence[Frame]) -> Usage | None:
    """What the client was sent before its replica was lost. The next replica counts on from there."""
    sent = [tokens for frame in transcript for tokens in frame.tokens]
    if not sent:
        return None
    firsts = {tokens.prompt: tokens for tokens in sent if tokens.prompt_ids is not None}.values()
    generated = sum(len(tokens.ids) for tokens in sent)
    accepted = max((frame.usage.accepted for frame in transcript if frame.usage), default=0)
    return Usage(
        prompt=sum(len(tokens.prompt_ids or ()) for tokens in firsts),
        cached=sum(tokens.cached[0] or 0 for tokens in firsts if tokens.cached),
        generated=generated,
        accepted=min(accepted, generated),
    )


def as_told(answer: bytes, counted: Usage) -> Usage:
    """A whole answer's own `usage` has the last word. Beam search, for one, runs its prompt many times."""
    try:
        told = msgspec.json.decode(answer, type=_Answer).usage
    except msgspec.DecodeError:
        return counted
    cached = (told.prompt_tokens_details or _Details()).cached_tokens
    return replace(
        counted,
        prompt=told.prompt_tokens,
        cached=min(counted.cached if cached is None else cached, told.prompt_tokens),
        generated=told.completion_tokens or 0,
    )
