"""Runs made-up requests through an engine that has no users yet, to time the steps of a `Profile`."""

import random
import secrets
from typing import Any

from vllm import SamplingParams
from vllm.v1.request import Request, RequestStatus

from autoscale.speculation import Step


def profile_steps(core: Any, budget_s: float) -> list[Step]:
    """`core` is vLLM's `EngineCore`. Its outputs are dropped here, so they reach no client and no metric."""
    scheduler, model = core.scheduler, core.vllm_config.model_config
    tokens, salt = random.Random(0), secrets.token_hex(8)

    def add_request(prompt_tokens: int) -> None:
        # Special tokens, such as those that stand for an image, are usually at the end of the vocabulary.
        prompt = tokens.choices(range(model.get_vocab_size() // 2), k=prompt_tokens)
        params = SamplingParams(
            temperature=0, ignore_eos=True, max_tokens=model.max_model_len - prompt_tokens
        )
        name, hasher = f"profile-{secrets.token_hex(8)}", core.request_block_hasher
        scheduler.add_request(Request(name, prompt, params, None, cache_salt=salt, block_hasher=hasher))

    def run_step() -> None:
        _, model_executed = core.step_fn()
        core.post_step(model_executed)

    with scheduler.profiling(budget_s) as profile:
        while shape := profile.next_shape():
            for _ in range(shape.batch - scheduler.get_num_unfinished_requests()):
                add_request(min(shape.prompt_tokens, model.max_model_len // 2))
            run_step()
        run_step()  # It verifies the last drafts.
        scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
        while scheduler.has_requests() or core.batch_queue:
            run_step()
    steps: list[Step] = profile.steps
    return steps
