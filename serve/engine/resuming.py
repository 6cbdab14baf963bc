"""Resumes, in the engine, a request that arrives with the tokens that a lost replica had generated.

vLLM then treats it as one that it had preempted. So penalties, `min_tokens`, `max_tokens` and the grammar
all see those tokens as output, and not as part of the prompt.
"""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

GENERATED = "specfleet_generated"


def restore_output(request: Request) -> None:
    if generated := generated_tokens(request):
        request.append_output_token_ids(generated)
        request.prefill_stats = None  # Recording them asserts that a cache hit ends within the prompt.


def restore_grammar(scheduler: Scheduler, request: Request) -> bool:
    """Advance a grammar that has just been compiled. If it refuses the tokens, the request fails."""
    if scheduler.structured_output_manager.accept_tokens(request, generated_tokens(request)):
        return True
    request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    scheduler.grammar_compile_error_reqs.add(request.request_id)
    return False


def generated_tokens(request: Any) -> list[int]:
    params = request.sampling_params
    return list(((params and params.extra_args) or {}).get(GENERATED, ()))
