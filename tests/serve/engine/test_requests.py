"""What stands between a request and vLLM, with vLLM's real classes and no engine."""

import asyncio
import copy
import json
import logging
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.dependencies import utils
from pydantic import ValidationError
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.exception_handling.register import init_exception_handler
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample import logit_bias

from serve.engine.api import sampler_limits
from serve.engine.patches import request_errors
from serve.engine.patches.request_validation import patch_validation, stopping_early
from serve.engine.tenants import separate_media
from serve.protocol.asgi import AsgiRequest, current_request
from serve.protocol.errors import Refusal
from serve.protocol.frames import Call
from serve.protocol.liveness import StallDetector

FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"default": [1]}}}}
SOUND = {
    ResponsesRequest: {
        "request_id": "a",
        "input": [
            {"role": "user", "content": "a"},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "b"},
            {"role": "user", "content": [{"type": "input_text", "text": "c"}]},
        ],
        "tools": [{"type": "function", **FUNCTION}],
    },
    ChatCompletionRequest: {
        "request_id": "a",
        "messages": [
            {"role": "system", "content": "a"},
            {"role": "tool", "content": "b", "tool_call_id": "c"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "stop": ["a", "b"],
        "structured_outputs": {"choice": ["a", "b"]},
    },
    AnthropicMessagesRequest: {
        "model": "a",
        "max_tokens": 1,
        "system": [{"type": "text", "text": "a"}],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "b"}]}],
    },
}


@pytest.fixture
def asgi_request():
    token = current_request.set(
        asgi_request := AsgiRequest(Call("POST", "/v1/completions", [], b"", tenant="a"))
    )
    yield asgi_request
    current_request.reset(token)


@pytest.mark.parametrize("kind", SOUND)
def test_a_sound_request_is_read_as_vllm_reads_it(asgi_request, kind):
    ours = stopping_early(kind.__pydantic_core_schema__).validate_python(copy.deepcopy(SOUND[kind]))
    assert ours == kind.model_validate(copy.deepcopy(SOUND[kind]))


def test_errors_do_not_grow_with_the_number_of_bad_items_as_they_do_in_vllm(asgi_request):
    def errors(validate, count):
        with pytest.raises(ValidationError) as caught:
            validate({"input": [{}] * count})
        return caught.value.error_count()

    ours = stopping_early(ResponsesRequest.__pydantic_core_schema__).validate_python
    assert errors(ours, 3000) == errors(ours, 1)
    assert errors(ResponsesRequest.model_validate, 10) > 9 * errors(ResponsesRequest.model_validate, 1)


def test_fastapi_validates_a_body_through_our_patch(monkeypatch):
    async def run(validate):
        validated.append(validate())
        return validated[-1]

    monkeypatch.setattr(utils, "request_body_to_args", utils.request_body_to_args)
    patch_validation(run)
    app, validated = FastAPI(), []

    @app.post("/v1/responses")
    async def route(request: ResponsesRequest):
        return request.input

    async def answer():
        call = Call("POST", "/v1/responses", [(b"content-type", b"application/json")], b'{"input": "a"}')
        return [frame async for frame in AsgiRequest(call).frames(app)]

    (frame,) = asyncio.run(answer())
    assert (frame.status, frame.body, len(validated)) == (200, b'"a"', 1)


def test_validation_ends_when_the_client_has_left(asgi_request):
    asgi_request.client_left.set()
    with pytest.raises(Refusal, match="left"):
        stopping_early(ResponsesRequest.__pydantic_core_schema__).validate_python(SOUND[ResponsesRequest])


@pytest.mark.parametrize(
    ("failing", "status"),
    [
        pytest.param(lambda: StallDetector().note(1, {"canary"}, 0), 500, id="our AttributeError"),
        pytest.param(lambda: StallDetector().is_frozen("canary"), 500, id="our TypeError"),
        pytest.param(lambda: {}["can" + "ary"], 500, id="anyone's KeyError"),
        pytest.param(lambda: SamplingParams(temperature=-1), 400, id="vLLM's refusal"),
        pytest.param(
            lambda: ChatCompletionRequest(messages=[], structured_outputs=1), 400, id="a malformed field"
        ),
    ],
)
def test_only_the_clients_mistake_is_a_400_and_all_else_is_a_logged_500(caplog, failing, status):
    app = FastAPI()
    app.state.args, app.state.anthropic_serving_messages = SimpleNamespace(log_error_stack=False), None
    init_exception_handler(app)
    request_errors.patch_error_handlers(app)

    @app.post("/v1/completions")
    async def route():
        failing()

    async def answer():
        return [frame async for frame in AsgiRequest(Call("POST", "/v1/completions", [], b"")).frames(app)]

    with caplog.at_level(logging.ERROR):
        (frame,) = asyncio.run(answer())
    assert (frame.status, json.loads(frame.body)["error"]["code"]) == (status, status)
    assert ("failed with" in caplog.text) == (status == 500)
    assert not any("canary" in record.getMessage().partition("\n")[0] for record in caplog.records)


def test_an_images_uuid_names_nothing_of_another_tenants(asgi_request):
    async def process(prompt, arrival):
        return prompt

    separate_media(renderer := SimpleNamespace(process_for_engine_async=process))
    processed = asyncio.run(
        renderer.process_for_engine_async({"multi_modal_uuids": {"image": ["x", None]}}, 0)
    )
    assert processed == {"multi_modal_uuids": {"image": ["a:x", None]}}


def test_the_limits_that_we_state_are_the_sizes_of_v2s_buffers():
    assert sampler_limits.MAX_ALLOWED_TOKENS == logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS
    assert sampler_limits.MAX_BIASED_TOKENS == logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS
    assert sampler_limits.MAX_STOP_TOKENS == logit_bias.MAX_NUM_STOP_TOKEN_IDS
