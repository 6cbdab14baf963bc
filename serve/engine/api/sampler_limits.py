"""Where our limits on sampling options differ from vLLM's."""

from typing import Any

from vllm import SamplingParams, envs
from vllm.exceptions import VLLMValidationError

from serve.engine.hints import RESERVED
from serve.engine.patches.install import patch

MAX_ALLOWED_TOKENS = MAX_BIASED_TOKENS = 1024
MAX_STOP_TOKENS = 128


def allow_options_with_drafts() -> None:
    """vLLM refuses `min_p` and `logit_bias` beside a drafter. Our verification applies them."""
    patch(SamplingParams, "_validate_spec_decode", lambda *_: None)


def check_sampling(params: Any, config: Any) -> None:
    """Refuse what would kill the engine. `params` are as it will get them, with `bad_words` tokenised."""
    if any(name.startswith(RESERVED) for name in params.extra_args or ()):
        raise VLLMValidationError(f"names that begin with {RESERVED} are reserved", parameter="vllm_xargs")
    if params.seed is not None and not -(2**63) <= params.seed <= 2**63 - params.n:
        raise VLLMValidationError(
            "`seed`, plus one for each further choice, must fit 64 bits", parameter="seed"
        )
    if (
        params.prompt_logprobs is not None
        and config.lora_config
        and config.device_config.device_type == "cpu"
    ):
        message = "on a CPU, a model with adapters cannot give a prompt's log probabilities"
        raise VLLMValidationError(message, parameter="prompt_logprobs")
    if config.use_v2_model_runner:
        _check_v2s_buffers(params)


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
