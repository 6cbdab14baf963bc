"""A reasoning or tool-call boundary inside an accepted run, with every parser that a recipe names."""

import json
import random
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager

from configs.load.catalogue import recipe_names
from configs.load.loading import load_fleet
from serve.engine.patches.parsers import patch_parsers, token_by_token

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}}]
CITIES = ("Oslo", "São Tomé")  # The tokenizer splits each accented letter in two.
WORDS = (
    'thought\nI should look. It is sunny.\n\n function parameter weather city days invoke "name": "arguments"'
)
MM = "]<]minimax[>["


@dataclass(frozen=True)
class Format:
    prompt: str
    thought: str
    call: str
    section: tuple[str, str, str] = ("", "", "")
    """Before, between and after the calls."""
    added: tuple[str, ...] = ()
    special: tuple[str, ...] = ()
    template_options: dict = field(default_factory=dict)
    must_think: bool = False

    def calls(self, count):
        before, between, after = self.section
        calls = (
            self.call.replace("CITY", city).replace("#", str(n)) for n, city in enumerate(CITIES[:count])
        )
        return before + between.join(calls) + after if count else ""


FORMATS = {
    ("qwen3", "qwen3_xml"): Format(
        "<think>\n",
        "I should look.</think>",
        "<tool_call>\n<function=weather>\n<parameter=city>\nCITY\n</parameter>\n"
        "<parameter=days>\n12\n</parameter>\n</function>\n</tool_call>",
        ("\n\n", "\n", ""),
        added=("<think>", "</think>", "<tool_call>", "</tool_call>"),
        must_think=True,
    ),
    ("gemma4", "gemma4"): Format(
        "<|turn>model\n",
        "<|channel>thought\nI should look.<channel|>",
        '<|tool_call>call:weather{city:<|"|>CITY<|"|>,days:12}<tool_call|>',
        special=("<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        template_options={"enable_thinking": True},
    ),
    ("kimi_k2", "kimi_k2"): Format(
        "<think>",
        "I should look.</think>",
        '<|tool_call_begin|>functions.weather:#<|tool_call_argument_begin|>{"city": "CITY", "days": 12}'
        "<|tool_call_end|>",
        ("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
        added=(
            *("<think>", "</think>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
            *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
        ),
        must_think=True,
    ),
    ("minimax_m3", "minimax_m3"): Format(
        "ai\n",
        "<mm:think>I should look.</mm:think>",
        f'{MM}<invoke name="weather">{MM}<city>CITY{MM}</city>{MM}<days>12{MM}</days>{MM}</invoke>\n',
        (f"{MM}<tool_call>\n", "", f"{MM}</tool_call>"),
        added=("<mm:think>", "</mm:think>", MM, "<tool_call>", "</tool_call>"),
    ),
    (None, "xlam"): Format(
        "assistant\n",
        "",
        '{"name": "weather", "arguments": {"city": "CITY", "days": 12}}',
        ("[", ", ", "]"),
    ),
}


class Chat:
    """Drives a parser as vLLM's chat server does: `parse` for a whole answer, `parse_delta` for each step."""

    def __init__(self, names, tools=TOOLS):
        self.format = FORMATS[names]
        words = Tokenizer(models.BPE())
        words.pre_tokenizer, words.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        words.train_from_iterator(
            [WORDS], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
        )
        words.add_special_tokens([*self.format.special, "</s>"])
        words.add_tokens(list(self.format.added))
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
        self.stock = ParserManager.get_parser(names[1], names[0], True, tokenizer=self.tokenizer)
        self.patched = token_by_token(self.stock, self.tokenizer)
        self.prompt = self.tokenizer.encode(self.format.prompt)
        self.request = ChatCompletionRequest(messages=[{"role": "user", "content": "?"}], tools=tools)
        self.request = self._parser(self.stock).adjust_request(self.request)

    def whole(self, text):
        parser = self._parser(self.stock)
        parser.set_prompt_token_ids(self.prompt)
        reasoning, content, calls = parser.parse(text, self.request, True, self.tokenizer.encode(text))
        return reasoning or "", content or "", [(call.name, call.arguments) for call in calls or ()]

    def streamed(self, kind, text, seed, longest, held_back=0):
        """`held_back` is how many characters a stop string makes vLLM keep until the end."""
        ids, parser, sizes = self.tokenizer.encode(text), self._parser(kind), random.Random(seed)
        tokens = [*ids, self.tokenizer.eos_token_id]
        reasoning, content, calls, done, sent = "", "", {}, 0, 0
        while run := tokens[done : done + sizes.randint(1, longest)]:
            done += len(run)
            finished = done == len(tokens)
            known = self.tokenizer.decode(ids[:done], skip_special_tokens=self.request.skip_special_tokens)
            end = len(known) if finished else max(sent, len(known.rstrip("\ufffd")) - held_back)
            delta = parser.parse_delta(known[sent:end], run, self.request, self.prompt, finished=finished)
            sent = end
            if delta:
                reasoning, content = reasoning + (delta.reasoning or ""), content + (delta.content or "")
                if kind is self.patched and len(run) > 1:
                    assert len({call.index for call in delta.tool_calls}) == len(delta.tool_calls)
                for call in delta.tool_calls:
                    name, arguments = calls.get(call.index, ("", ""))
                    calls[call.index] = (
                        name + (call.function.name or ""),
                        arguments + (call.function.arguments or ""),
                    )
        return reasoning, content, list(calls.values())

    def answers(self):
        """Each with the number of calls in it."""
        thought = self.format.thought
        for start in dict.fromkeys([thought, thought if self.format.must_think else ""]):
            yield start + "It is sunny.", 0
            yield start + self.format.calls(1), 1
            yield start + self.format.calls(2), 2
        if thought:
            yield thought + "Let me see." + self.format.calls(1).lstrip(), 1

    def _parser(self, kind):
        return kind(self.tokenizer, self.request.tools, chat_template_kwargs=self.format.template_options)


def test_every_parser_of_a_recipe_is_tried():
    engines = [load_fleet(name).fleet.models[0].engine for name in recipe_names()]
    named = {(engine.get("reasoning_parser"), engine.get("tool_call_parser")) for engine in engines}
    assert named - {(None, None)} == FORMATS.keys()


@pytest.mark.parametrize("names", FORMATS, ids=lambda names: names[1])
def test_streamed_fields_equal_unstreamed_ones_however_tokens_are_accepted(names):
    chat = Chat(names)
    for text, count in chat.answers():
        whole = chat.whole(text)
        assert whole[0] == ("I should look." if "should" in text else "")
        assert [json.loads(arguments) for _, arguments in whole[2]] == [
            {"city": city, "days": 12} for city in CITIES[:count]
        ]
        for seed in range(30):
            assert chat.streamed(chat.patched, text, seed, (4, 8, 33)[seed % 3]) == whole, (text, seed)


@pytest.mark.parametrize("names", FORMATS, ids=lambda names: names[1])
def test_reasoning_ends_in_the_right_place_without_tools(names):
    chat = Chat(names, tools=None)
    text = chat.format.thought + "It is sunny, and 1 < 2."
    for seed in range(30):
        assert chat.streamed(chat.patched, text, seed, 8) == chat.whole(text)


@pytest.mark.parametrize("names", FORMATS, ids=lambda names: names[1])
@pytest.mark.parametrize("held_back", [0, 3])
def test_speculation_changes_no_streamed_field(names, held_back):
    """Also where vLLM's stream differs from its whole answer: in the text around a tool call."""
    chat = Chat(names)
    thought, calls = chat.format.thought, chat.format.calls(2)
    odd = [
        f"{thought}\n\nLet me see.\n\n{calls}",
        f"{thought}{calls}Done.",
        f"<tool_call>{calls}</tool_call>",
    ]
    for text in [*(text for text, _ in chat.answers()), *odd]:
        singly = chat.streamed(chat.stock, text, 0, 1, held_back)
        for seed in range(10):
            assert chat.streamed(chat.patched, text, seed, 8, held_back) == singly, (text, seed)


@pytest.mark.parametrize("names", [("minimax_m3", "minimax_m3"), (None, "xlam")], ids=lambda names: names[1])
def test_vllms_own_parser_still_needs_the_patch(names):
    chat = Chat(names)
    text = chat.format.calls(2)
    assert any(chat.streamed(chat.stock, text, seed, 16) != chat.whole(text) for seed in range(100))


def test_a_run_of_plain_text_is_parsed_in_one_call():
    chat = Chat(("qwen3", "qwen3_xml"), tools=None)
    fed = []

    class Recording:
        def parse_delta(self, text, *_, finished):
            fed.append(text)

    state = SimpleNamespace(
        openai_serving_chat=SimpleNamespace(parser_cls=Recording),
        anthropic_serving_messages=SimpleNamespace(parser_cls=None),
        openai_serving_responses=None,
    )
    patch_parsers(state, chat.tokenizer)
    parser = state.openai_serving_chat.parser_cls()
    for text in ("I", " should look", ".</think>I", " is sunny"):
        parser.parse_delta(text, chat.tokenizer.encode(text), chat.request, chat.prompt, finished=False)
    assert fed == ["I", " should look", ".", "</think>", "I", " is sunny"]
