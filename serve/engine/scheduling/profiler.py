"""Runs made-up requests through an engine that has no users yet, to time the steps of a `Profile`."""

import random
import secrets
from typing import Any

from vllm import SamplingParams
from vllm.v1.request import Request, RequestStatus

from autoscale.speculation import Step

PROMPT_TOKENS = 4


def profile_steps(core: Any, budget_s: float) -> list[Step]:
    """`core` is vLLM's `EngineCore`. Its outputs are dropped here, so they reach no client and no metric."""
    scheduler, model = core.scheduler, core.vllm_config.model_config
    tokens, salt = random.Random(0), secrets.token_hex(8)
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=model.max_model_len - PROMPT_TOKENS)

    def run_step() -> None:
        _, model_executed = core.step_fn()
        core.post_step(model_executed)

    with scheduler.profiling(budget_s) as profile:
        while batch := profile.next_batch():
            for _ in range(batch - scheduler.get_num_unfinished_requests()):
                prompt = tokens.choices(range(model.get_vocab_size() // 2), k=PROMPT_TOKENS)
                name, hasher = f"profile-{secrets.token_hex(8)}", core.request_block_hasher
                scheduler.add_request(
                    Request(name, prompt, params, None, cache_salt=salt, block_hasher=hasher)
                )
            run_step()
        run_step()  # It verifies the last drafts.
        scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
        while scheduler.has_requests() or core.batch_queue:
            run_step()
    steps: list[Step] = profile.steps
    return steps
