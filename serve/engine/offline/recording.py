"""A target, in this process, that answers prompts and keeps the hidden states behind every token."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.launchers.cli_args import resolve_default_chat_template_kwargs
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.params import ChatParams, TokenizeParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.llm_engine import LLMEngine

from serve.engine.arguments import parse_options
from serve.engine.instructions import Instructions, instruct, states_in


class RecordingScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.states: dict[str, bytearray] = {}

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        step = super().schedule(*args, **kwargs)
        for request, tokens in step.num_scheduled_tokens.items():
            if self.requests[request].num_computed_tokens == tokens:  # It is new, or was preempted.
                self.states[request] = bytearray()
        instruct(step, Instructions(drafter_runs=False, state_rows=step.num_scheduled_tokens))
        return step

    def update_from_output(self, step: SchedulerOutput, result: Any) -> Any:
        for request, rows in states_in(result).items():
            self.states[request] += rows
        return super().update_from_output(step, result)


@dataclass(frozen=True)
class RecordingRequest:
    number: int
    tokens: Sequence[int]
    max_tokens: int


@dataclass(frozen=True)
class Recording:
    question: RecordingRequest
    tokens: torch.Tensor
    """The prompt and the answer, less the last token, which the target never read."""
    states: torch.Tensor
    """In bfloat16, by token and layer."""


class Recorder:
    """Give it `serve.engine.options.recording_options`, with VLLM_ENABLE_V1_MULTIPROCESSING=0."""

    def __init__(self, options: Mapping[str, object]) -> None:
        args = parse_options(options)
        self._engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(args))
        defaults = resolve_default_chat_template_kwargs(args)
        self._chat = ChatParams(
            chat_template=load_chat_template(args.chat_template),
            chat_template_content_format=args.chat_template_content_format,
            chat_template_kwargs={"add_generation_prompt": True, **defaults},
        )

    @property
    def context(self) -> int:
        return int(self._engine.model_config.max_model_len)

    def tokenized(self, messages: Sequence[Mapping[str, object]]) -> list[int]:
        """Tokenise as the chat endpoint would, but with no limit on the length."""
        unlimited = TokenizeParams(max_total_tokens=None, add_special_tokens=False)
        _, (prompt,) = self._engine.renderer.render_chat([messages], self._chat, unlimited)
        return list(prompt["prompt_token_ids"])

    def record(self, questions: Iterable[RecordingRequest], temperature: float) -> Iterator[Recording]:
        """Yields the recordings in the order that they finish."""
        engine, waiting = self._engine, iter(questions)
        asked: dict[str, tuple[RecordingRequest, str]] = {}
        config, scheduler = engine.model_config, engine.engine_core.engine_core.scheduler
        while True:
            for question in itertools.islice(waiting, scheduler.max_num_running_reqs - len(asked)):
                params = SamplingParams(
                    temperature=temperature, max_tokens=question.max_tokens, detokenize=False
                )
                name = str(question.number)
                asked[name] = (
                    question,
                    engine.add_request(name, {"prompt_token_ids": question.tokens}, params),
                )
            if not asked:
                return
            for output in (output for output in engine.step() if output.finished):
                question, request = asked.pop(output.request_id)
                tokens = torch.tensor([*question.tokens, *output.outputs[0].token_ids][:-1])
                states = torch.frombuffer(scheduler.states.pop(request), dtype=config.dtype)
                yield Recording(
                    question, tokens, states.view(len(tokens), -1, config.get_hidden_size()).bfloat16()
                )

    def shutdown(self) -> None:
        self._engine.engine_core.shutdown()
