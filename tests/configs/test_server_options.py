"""Each of vLLM's routes and server options works, or is refused by name."""

import re
from pathlib import Path

import pytest
import vllm

from configs.checks.preflight import check_file
from configs.checks.server_options import IGNORED_PROTECTIONS, UNUSED, UNUSED_VARIABLES
from configs.schema.vllm_names import OPTIONS
from serve.gateway.request_fields import MODEL_ROUTES
from tests.configs.checking import check, write
from tests.configs.published import QWEN

OURS = ("/docs", "/health", "/ping", "/tokenizer_info", "/v1/models", "/version")
OURS += ("/v1/responses/{response_id}", "/v1/responses/{response_id}/cancel")
NOT_SERVED = {
    "enable_fault_tolerance": "/fault_tolerance/apply /fault_tolerance/status",
    "enable_elastic_ep": "/is_scaling_elastic_ep /scale_elastic_ep",
    "data_parallel_multi_port_external_lb": "/ready /readyz",
    "enable_server_load_tracking": "/load",
    "profiler_config": "/start_profile /stop_profile",
    "enable_scale_out": """/inference/v1/generate /v1/chat/completions/derender /v1/chat/completions/render
        /v1/completions/derender /v1/completions/render /v1/messages/render /v1/responses/render""",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "/v1/load_lora_adapter /v1/unload_lora_adapter",
    "VLLM_SERVER_DEV_MODE": """/abort_requests /collective_rpc /finish_weight_update /get_world_size
        /init_weight_transfer_engine /is_paused /is_sleeping /kv_event_sources /pause /release_kv_cache_memory
        /reset_encoder_cache /reset_mm_cache /reset_prefix_cache /resume /server_info /sleep /wake_up
        /shutdown_weight_transfer_engine /start_draft_weight_update /start_weight_update /update_weights
        /update_weight_version /weight_checker /weight_info""",
}
"""By the setting that turns them on."""
SPEECH = ("/v1/audio/transcriptions", "/v1/audio/translations", "/v1/realtime")


def test_every_route_of_vllms_is_accounted_for():
    sources = (path.read_text() for path in Path(vllm.__file__).with_name("entrypoints").rglob("*.py"))
    declared = r'@(?:router|app)\.(?:get|post|put|delete|websocket|api_route)\(\s*"([^"]+)"'
    theirs = {route for source in sources for route in re.findall(declared, source)}
    assert theirs - {*MODEL_ROUTES, *OURS, *SPEECH} == set(" ".join(NOT_SERVED.values()).split())
    assert NOT_SERVED.keys() <= UNUSED.keys() | UNUSED_VARIABLES.keys()
    assert UNUSED.keys() | IGNORED_PROTECTIONS.keys() <= OPTIONS


@pytest.mark.parametrize(
    "setting", [{"engine": {"enable_sleep_mode": True}}, {"env": {"VLLM_SERVER_DEV_MODE": "1"}}]
)
def test_check_refuses_a_setting_without_effect_and_serving_only_warns(tmp_path, setting):
    file = write(tmp_path, **setting)
    (problem,) = check_file(file).problems
    serving = check_file(file, serving_on="MI355X")
    assert "has no effect" in problem
    assert (serving.problems, serving.warnings) == ([], [problem])


@pytest.mark.parametrize(
    ("architecture", "keys", "cause"),
    [
        ("WhisperForConditionalGeneration", {}, "/v1/audio"),
        ("BertModel", {"speculation": {"method": "ngram"}}, "nothing to draft"),
        (
            "Qwen3ForCausalLM",
            {"speculation": {"method": "ngram"}, "engine": {"runner": "pooling"}},
            "nothing to draft",
        ),
        ("Qwen3ForCausalLM", {"engine": {"nnodes": 2}}, "one host"),
    ],
)
def test_what_cannot_be_served_is_refused_before_it_loads(tmp_path, architecture, keys, cause):
    (problem,) = check(tmp_path, QWEN | {"architectures": [architecture]}, **keys).problems
    assert cause in problem
