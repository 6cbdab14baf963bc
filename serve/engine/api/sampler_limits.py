"""Sampling options that vLLM accepts, and that would then kill its engine."""

from typing import Any

from vllm import envs
from vllm.exceptions import VLLMValidationError

from serve.engine.resuming import GENERATED

MAX_ALLOWED_TOKENS = MAX_BIASED_TOKENS = 1024
MAX_STOP_TOKENS = 128


def check_sampling(params: Any, config: Any) -> None:
    """`params` are as the engine will get them, with `bad_words` tokenised."""
    if GENERATED in (params.extra_args or ()):
        raise VLLMValidationError(f"{GENERATED} is reserved", parameter="vllm_xargs")
    if config.use_v2_model_runner:
        _check_v2s_buffers(params)
    elif params.logprob_token_ids and config.speculative_config:
        # V1's rejection sampler mistakes these few logprobs for the whole vocabulary's.
        raise VLLMValidationError(
            "logprob_token_ids is not supported with speculative decoding; use top_logprobs",
            parameter="logprob_token_ids",
        )


def _check_v2s_buffers(params: Any) -> None:
    """V2's buffers have fixed sizes, and vLLM checks them only in the worker."""
    bad_words = params.bad_words_token_ids or ()
    for option, count, limit in (
        ("allowed_token_ids", len(params.allowed_token_ids or ()), MAX_ALLOWED_TOKENS),
        ("logit_bias", len(params.logit_bias or ()), MAX_BIASED_TOKENS),
        ("stop_token_ids", len(params.all_stop_token_ids) if params.min_tokens else 0, MAX_STOP_TOKENS),
        ("bad_words", sum(map(len, bad_words)), envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS),
    ):
        if count > limit:
            message = f"`{option}` comes to {count} tokens, above the limit of {limit}"
            raise VLLMValidationError(message, parameter=option)
