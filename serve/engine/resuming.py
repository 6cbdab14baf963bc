"""In the engine: a request that arrives with tokens already generated.

vLLM then treats it as one that it had preempted. So penalties, `min_tokens`, `max_tokens` and the grammar
all see those tokens as output, and not as part of the prompt.
"""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.gpu_input_batch import InputBatch

GENERATED = "specfleet_generated"

_add_to_batch = InputBatch.add_request


def restore_output(request: Request) -> None:
    if generated := _generated(request):
        request.append_output_token_ids(generated)
        request.prefill_stats = None  # Recording them asserts that a cache hit ends within the prompt.


def restore_grammar(scheduler: Scheduler, request: Request) -> bool:
    """Advance a grammar that has just been compiled. If it refuses the tokens, the request fails."""
    if scheduler.structured_output_manager.accept_tokens(request, _generated(request)):
        return True
    request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    scheduler.grammar_compile_error_reqs.add(request.request_id)
    return False


def let_v1_resume() -> None:
    """V2's runner is sent all of a new request's tokens, but V1's only the prompt."""

    def add_request(batch: InputBatch, request: Any) -> Any:
        if not request.output_token_ids:
            request.output_token_ids.extend(_generated(request))
        return _add_to_batch(batch, request)

    InputBatch.add_request = add_request


def _generated(request: Any) -> list[int]:
    params = request.sampling_params
    return list(((params and params.extra_args) or {}).get(GENERATED, ()))
