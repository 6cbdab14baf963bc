"""Feeds vLLM's reasoning and tool-call parsers as they would be fed without speculation."""

from collections.abc import Sequence
from typing import Any

from serve.engine.patches.install import patch

_DECODING_CONTEXT = 8  # Tokens. A token's text depends on those just before it.
_PARSER_ATTRIBUTES = {
    "openai_serving_chat": "parser_cls",
    "anthropic_serving_messages": "parser_cls",
    "openai_serving_responses": "parser",
}


def patch_parsers(state: Any, tokenizer: Any) -> None:
    """`state` is the `state` of vLLM's FastAPI application."""
    for handler, attribute in _PARSER_ATTRIBUTES.items():
        if (
            tokenizer is not None
            and (server := getattr(state, handler, None))
            and (parser := getattr(server, attribute))
        ):
            patch(server, attribute, token_by_token(parser, tokenizer))


def token_by_token(parser: Any, tokenizer: Any) -> type:
    """A subclass of the parser that takes a run of accepted tokens singly, if it may hold a boundary.

    vLLM's parsers were written for single tokens: given runs, `minimax_m3` and `xlam` lose tool calls.
    A run still leaves as one chunk, and one of plain text is still parsed in one call.
    """
    markers = frozenset(tokenizer.get_added_vocab().values())

    class TokenByToken(parser):
        _recent_ids: Sequence[int] = ()

        def parse_delta(
            self,
            delta_text: str,
            delta_token_ids: list[int],
            request: Any,
            prompt_token_ids: list[int] | None = None,
            *,
            finished: bool,
        ) -> Any:
            parse, recent, ids = super().parse_delta, self._recent_ids, delta_token_ids
            self._recent_ids = [*recent, *ids][-_DECODING_CONTEXT:]
            # Some formats mark a tool call with ordinary tokens. The first run decides if there is reasoning.
            if len(ids) < 2 or (recent and not request.tools and markers.isdisjoint(ids)):
                return parse(delta_text, ids, request, prompt_token_ids, finished=finished)
            before = recent or (prompt_token_ids or [])[-_DECODING_CONTEXT:]
            texts = _texts(tokenizer, before, ids, delta_text, request.skip_special_tokens, finished)
            deltas = [
                parse(text, [token], request, prompt_token_ids, finished=finished and count == len(ids))
                for count, (token, text) in enumerate(zip(ids, texts, strict=True), 1)
            ]
            return _joined([delta for delta in deltas if delta is not None])

    return TokenByToken


def _texts(
    tokenizer: Any, before: Sequence[int], ids: list[int], text: str, skip_special: bool, finished: bool
) -> list[str]:
    """A run's text, cut where it would have been if its tokens had come singly."""
    start, *ends = (
        len(tokenizer.decode([*before, *ids[:count]], skip_special_tokens=skip_special).rstrip("\ufffd"))
        for count in range(len(ids) + 1)
    )
    # Text that may begin a stop string is held back, so it can trail its tokens until the last run.
    origin = start if finished else ends[-1] - len(text)
    cuts = [0]
    for end in ends[:-1]:
        cuts.append(max(cuts[-1], end - origin))
    return [text[left:right] for left, right in zip(cuts, [*cuts[1:], None], strict=True)]


def _joined(deltas: list[Any]) -> Any:
    """Merge the deltas into one, in which each tool call appears once."""
    if not deltas:
        return None
    whole = deltas[0]
    for delta in deltas[1:]:
        for field in delta.model_fields_set - {"role"}:
            if part := getattr(delta, field):
                so_far = getattr(whole, field)
                setattr(whole, field, so_far + part if so_far else part)
    calls: dict[int, Any] = {}
    for call in whole.tool_calls:
        first = calls.setdefault(call.index, call)
        if first is call or call.function is None:
            continue
        if call.id and not first.id:
            first.id, first.type = call.id, call.type
        first.function = first.function or type(call.function)()
        for field in ("name", "arguments"):
            if part := getattr(call.function, field):
                setattr(first.function, field, (getattr(first.function, field) or "") + part)
    if calls:
        whole.tool_calls = list(calls.values())
    return whole
