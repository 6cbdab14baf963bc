"""Keeps a request with drafts in flight off the prefill path, where `attention_limits` says that it must.

V2 puts the rows with drafts first. So each row gets the step's one length of draft or none, and a request
that would be an odd row waits a step, after which the host knows its context.
"""

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from serve.engine.capabilities import Capabilities
from serve.engine.sources.base import may_speculate


class EqualDrafts:
    def __init__(self, scheduler: Scheduler, allowed: Capabilities) -> None:
        self._scheduler = scheduler
        self._allowed = allowed
        self._length = 0

    def choose_length(self) -> None:
        """The shortest draft among the requests that are due in this step."""
        step = self._scheduler.current_step + 1  # vLLM has yet to count this one.
        due = (each for each in self._scheduler.running if each.next_decode_eligible_step <= step)
        drafted = (each for each in due if not each.is_prefill_chunk and may_speculate(each, self._allowed))
        self._length = min((len(request.spec_token_ids) for request in drafted), default=0)

    def row_length(self, request: Request, tokens: int) -> int:
        """How many of the `tokens` that vLLM would schedule it gets. 0 leaves it out of the step."""
        scheduler = self._scheduler
        if request.is_prefill_chunk or request.status != RequestStatus.RUNNING:
            # In a step without drafts, V2 puts a prefill as long as the longest decode before all decodes.
            leads = tokens == scheduler.num_spec_tokens + 1 and not self._length
            return 0 if leads and any(map(_has_drafts_in_flight, scheduler.running)) else tokens
        whole = 1 + self._length
        tokens = whole if tokens >= whole else min(tokens, 1)
        is_decode = tokens == whole <= self._allowed.longest_decode
        return tokens if is_decode or not _has_drafts_in_flight(request) else 0


def _has_drafts_in_flight(request: Request) -> bool:
    return bool(request.num_output_placeholders > 1)
