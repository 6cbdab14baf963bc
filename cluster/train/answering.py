"""The first stage: the target answers the prompts, and each answer is stored with its hidden states."""

import json
from collections.abc import Callable

from safetensors import safe_open
from safetensors.torch import save_file

from cluster.train.run import (
    Answers,
    Folder,
    Sample,
    StageProgress,
    TrainingPlan,
    read_texts,
    replacing,
    write,
)
from configs.errors import UserError
from configs.models.checkpoints import Checkpoint, fetched
from configs.schema.fleet import Model
from serve.engine.offline.recording import Recorder, RecordingRequest
from serve.engine.options import Options, recording_options

SHORTEST_ANSWER = 8
# More requests would only preempt each other in a small cache. Small blocks waste less of it.
_CPU_DEFAULTS: Options = {"max_num_seqs": 64, "block_size": 32}


def answer(plan: TrainingPlan, folder: Folder, report: Callable[[StageProgress], None]) -> None:
    report(StageProgress("Loading the target"))
    recipe, model = plan.recipe, fetched(Model.model_validate(plan.model))
    # The trainer works out the target's own choices from its last layer.
    layers = sorted({*recipe.taps, Checkpoint(model.model).model_config().layers})
    recorder = Recorder((_CPU_DEFAULTS if model.on_cpu else {}) | recording_options(model, layers))
    try:
        longest = min(recorder.context, recipe.batch_tokens)
        if plan.held_out:  # The answers are there already, so the target only reads them.
            texts = read_texts(folder)
            prompt_tokens = [text.prompt_tokens for text in texts]
            questions = [RecordingRequest(n, text.tokens[: longest - 1], 1) for n, text in enumerate(texts)]
        else:
            with folder.prompts.open("rb") as lines:
                prompts = [_tokenized(recorder, json.loads(line)["messages"]) for line in lines]
            prompt_tokens = list(map(len, prompts))
            questions = [
                RecordingRequest(number, tokens, min(recipe.max_tokens, longest - len(tokens)))
                for number, tokens in enumerate(prompts)
                if len(tokens) + SHORTEST_ANSWER <= longest
            ]
        if not questions:
            raise UserError(
                f"no prompt leaves room for an answer within {longest} tokens; "
                "raise --batch-tokens or max_model_len"
            )
        folder.samples.mkdir(exist_ok=True)
        missing = [question for question in questions if not folder.sample(question.number).exists()]
        done = len(questions) - len(missing)
        report(StageProgress("Answering", done, len(questions)))
        for recording in recorder.record(missing, recipe.temperature):
            if not recording.states.isfinite().all():
                raise UserError("the target's hidden states overflow; set `dtype: bfloat16` in its `engine`")
            with replacing(folder.sample(recording.question.number)) as partial:
                save_file({"token_ids": recording.tokens, "hidden_states": recording.states}, partial)
            done += 1
            report(StageProgress("Answering", done, len(questions)))
    finally:
        recorder.shutdown()
    samples = [
        Sample(each.number, prompt_tokens[each.number], _length(folder, each.number)) for each in questions
    ]
    write(folder.answers, Answers(samples, len(prompt_tokens) - len(questions)))


def _tokenized(recorder: Recorder, messages: list[dict[str, object]]) -> list[int]:
    try:
        return recorder.tokenized(messages)
    except Exception as error:  # A chat template may raise anything.
        start = json.dumps(messages, ensure_ascii=False)[:80]
        raise UserError(f"the target's chat template cannot take {start}: {error}") from None


def _length(folder: Folder, number: int) -> int:
    with safe_open(folder.sample(number), "pt") as file:
        return int(file.get_slice("token_ids").get_shape()[0])
