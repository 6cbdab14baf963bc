"""The options of `vllm serve` that a fleet would ignore. Clients never reach vLLM's own server."""

from collections.abc import Iterator

from configs.checks.setup import TARGET, Finding, Setup
from configs.schema.fleet import is_true

_IN_A_PROXY = "delete it, and set that in a proxy in front of the endpoint"
IGNORED_PROTECTIONS = {
    **dict.fromkeys(("ssl_ca_certs", "ssl_cert_reqs"), f"no client certificate is asked for; {_IN_A_PROXY}"),
    "ssl_ciphers": f"Python's default ciphers are used; {_IN_A_PROXY}",
    "enable_ssl_refresh": "the certificate is read only at the start; delete it, and restart to renew",
    "allow_credentials": "a key is sent in a header, and cookies are not read; delete it",
    "root_path": "the routes are at `/`; delete it, and have your proxy remove the prefix",
    **dict.fromkeys(
        ("h11_max_header_count", "h11_max_incomplete_event_size"),
        f"the gateway's own limit on headers holds; {_IN_A_PROXY}",
    ),
    **dict.fromkeys(
        ("uds", "headless", "grpc", "grpc_port"),
        "the fleet listens for HTTP on a TCP port; delete it, and use `specfleet serve --host`",
    ),
    "config": "that file is not read; write its options under `engine`, as `specfleet convert` does",
}
"""They would give a false sense of security, so no fleet starts with them."""

_BY_DEPLOY = "change the fleet file, and run `specfleet deploy`"
_BY_POLICY = "the gateway spreads the load, and `autoscale` sets the number of replicas"
UNUSED = {
    "api_server_count": "`specfleet serve --gateways` sets the number of servers",
    **dict.fromkeys(
        ("disable_access_log_for_endpoints", "disable_uvicorn_access_log", "uvicorn_log_level"),
        "the gateways keep their own log, which `specfleet logs` reads",
    ),
    "enable_server_load_tracking": "there is no `/load`; `/speculation` has each replica's load",
    **dict.fromkeys(("enable_scale_out", "tokens_only"), "the routes for separate rendering are not served"),
    "enable_sleep_mode": "there is no `/sleep`; a policy with `min_replicas: 0` frees an idle model's GPUs",
    "profiler_config": "there is no `/start_profile`",
    "weight_transfer_config": f"no route replaces the weights; {_BY_DEPLOY}",
    **dict.fromkeys(
        ("enable_fault_tolerance", "fault_tolerance_config"),
        "a replica that fails is replaced, and its streams move",
    ),
    "shutdown_timeout": "a replica always has 10 minutes to finish its requests",
    **dict.fromkeys(
        (
            *("enable_elastic_ep", "elastic_ep_max_dp_size", "data_parallel_supervisor_port"),
            *("data_parallel_external_lb", "data_parallel_hybrid_lb", "data_parallel_multi_port_external_lb"),
            *(
                "dp_supervisor_probe_failure_threshold",
                "dp_supervisor_probe_interval_s",
                "dp_supervisor_probe_timeout_s",
            ),
        ),
        _BY_POLICY,
    ),
}
"""They do no harm."""
UNUSED_VARIABLES = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": f"adapters come from `lora_modules`; {_BY_DEPLOY}",
    "VLLM_ENABLE_RESPONSES_API_STORE": "the gateways store responses for all replicas",
    "VLLM_SERVER_DEV_MODE": "vLLM's administrative routes are not served",
    "VLLM_USE_RUST_FRONTEND": "a replica runs vLLM's Python server",
}
_KEY_VARIABLES = ("SPECFLEET_API_KEY", "VLLM_API_KEY")
_SPEECH_ONLY = ("WhisperForConditionalGeneration",)


def options(setup: Setup) -> Iterator[Finding]:
    for key in setup.model.engine:
        name = key.partition(".")[0]
        if not setup.engine.get(name):
            continue
        if name in IGNORED_PROTECTIONS:
            yield Finding(("engine", key), f"`{name}` would be ignored: {IGNORED_PROTECTIONS[name]}")
        elif name in UNUSED:
            yield Finding(("engine", key), f"`{name}` has no effect: {UNUSED[name]}; delete it", "unused")
        elif name == "nnodes" and setup.engine.count(name) > 1:
            yield Finding(
                ("engine", key), "a replica runs on one host, so `nnodes` would wait for ever; delete it"
            )
        elif name == "middleware":
            text = (
                "it runs in replicas, behind the gateway, so it cannot guard the endpoint; use keys for that"
            )
            yield Finding(("engine", key), text, "warnings")


def variables(setup: Setup) -> Iterator[Finding]:
    for name, value in setup.model.env.items():
        if name in _KEY_VARIABLES and value:
            fix = "delete it, and export it where you run `specfleet serve`, `deploy` or `cluster write`"
            yield Finding(("env", name), f"{name} here would not guard the endpoint; {fix}")
        elif name in UNUSED_VARIABLES and is_true(value):
            yield Finding(
                ("env", name), f"{name} has no effect: {UNUSED_VARIABLES[name]}; delete it", "unused"
            )


def routes(setup: Setup) -> Iterator[Finding]:
    if setup.target and set(_SPEECH_ONLY) & set(setup.target.words("architectures")):
        yield Finding(TARGET, "it only transcribes speech, and the `/v1/audio` routes are not served")
