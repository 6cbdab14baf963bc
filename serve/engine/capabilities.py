"""What the drafter and the model runner of an engine allow."""

import math
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig

from serve.engine.options import POOLED, RECORDED, STUB_ARCHITECTURE


def is_pool(config: VllmConfig) -> bool:
    return STUB_ARCHITECTURE in config.model_config.architectures


def is_pooled(config: VllmConfig) -> bool:
    """Whether its drafts come from a pool."""
    return POOLED in config.additional_config


def pooled_head(config: VllmConfig) -> Any:
    """The speculative config of the head in its pool, if that is what drafts for it."""
    return config.additional_config.get(POOLED, {}).get("head")


def recorded_layers(config: VllmConfig) -> list[int]:
    """The layers whose hidden states a head is to be trained on, if that is what the engine is for."""
    return list(config.additional_config.get(RECORDED, ()))


def can_look_up(config: VllmConfig) -> bool:
    """Asynchronous V1 holds a request's latest tokens in no one place."""
    return bool(config.use_v2_model_runner or not config.scheduler_config.async_scheduling)


def can_sleep(config: VllmConfig, caches: KVCacheConfig) -> bool:
    """Only a draft model can catch up from tokens alone, and only if its cache keeps every position."""
    group, *others = caches.kv_cache_groups
    layers = getattr(group.kv_cache_spec, "kv_cache_specs", {"": group.kv_cache_spec}).values()
    parallel = config.parallel_config
    return (
        config.speculative_config.uses_draft_model()
        and not config.speculative_config.use_heterogeneous_vocab
        and can_look_up(config)
        and not _drafts_from_embeddings(config)
        and not others
        and all(type(layer) is FullAttentionSpec for layer in layers)
        and parallel.decode_context_parallel_size == parallel.pipeline_parallel_size == 1
    )


def _drafts_from_embeddings(config: VllmConfig) -> bool:
    """vLLM compiles a multimodal drafter for embeddings, and we would give it tokens."""
    drafter = config.speculative_config.draft_model_config
    return bool(drafter.is_multimodal_model and config.model_config.supports_multimodal_inputs)


def drafts_on_request(config: VllmConfig, caches: KVCacheConfig) -> bool:
    """Whether our own loop can run the drafter. A KV connector saves its cache before that would begin."""
    return bool(
        can_sleep(config, caches)
        and not config.use_v2_model_runner
        and not config.kv_transfer_config
        and not config.speculative_config.parallel_drafting
        and config.speculative_config.draft_sample_method == "greedy"
    )


def drafts_block(config: VllmConfig) -> bool:
    """Whether drafting takes as long at every K above 0. V2 always runs all of several MTP layers."""
    drafter = config.speculative_config
    return bool(drafter.parallel_drafting or (config.use_v2_model_runner and drafter.use_multi_module_mtp()))


def keeps_cache(config: VllmConfig) -> bool:
    """A Gemma 4 assistant reads the target's KV cache and has none, so it misses nothing while it rests."""
    return not config.speculative_config.use_gemma4_mtp()


def can_cut(config: VllmConfig) -> bool:
    """Whether a confidence head may shorten drafts. Only the last stage of a pipeline would know of it."""
    drafter = config.speculative_config
    return bool(
        drafter.use_dspark()
        and drafter.draft_sample_method == "greedy"
        and not drafter.enable_adaptive_verification
        and config.parallel_config.pipeline_parallel_size == 1
    )


def drafter_reach(config: VllmConfig) -> float:
    """The context length from which the drafter cannot run, for any request in the batch.

    There, V1 drafts token 0 for the whole batch, and V2 reads past the end of a shorter drafter's positions.
    """
    drafter, target_length = config.speculative_config.draft_model_config, config.model_config.max_model_len
    length = drafter.max_model_len if drafter else target_length
    if config.use_v2_model_runner and length >= target_length:
        return math.inf
    return float(length - config.num_speculative_tokens)
