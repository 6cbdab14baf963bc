"""What an engine allows, as data. The scheduler and its sources read this, and never ask for the runner."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig

from autoscale.speculation import Graphs
from configs.schema.fleet import K_LIMIT
from serve.engine.attention_limits import AttentionLimits
from serve.engine.options import POOLED, RECORDED, STUB_ARCHITECTURE
from serve.protocol.drafts import NoiseKind

SHORT_BLOCKS = (1, 2, 3, 5, 7, 11)


@dataclass(frozen=True)
class Capabilities:
    drafts_on_device: bool
    """The runner keeps draft tokens on the device, and reads only their number from the scheduler."""
    drafts_after_output: bool
    """The runner hands over a step's tokens before it drafts, so drafting is timed with the next step."""
    equal_drafts: bool
    """All drafts in a step must have one length. See `attention_limits`."""
    longest_decode: float
    """With equal drafts, a row of more tokens is taken for a prefill."""
    replacements: bool
    """Another source, such as prompt lookup, may replace the drafter's tokens."""
    longest_lookup: int
    """The longest draft that such a source may give. Most engines have buffers for `max_k` only."""
    catch_up: bool
    """The drafter can skip steps, and read their tokens later."""
    draft_loop: bool
    """Our own loop can run the drafter, after the step."""
    drafts_block: bool
    """The drafter makes all its tokens in one pass."""
    block_lengths: tuple[int, ...]
    """The blocks that such a drafter can choose among, ascending. Empty if it has only one."""
    seeded_drafts: bool
    """A draft cannot change what is sampled, so a request with a seed may have one."""
    budgeted_drafts: bool
    """A request with a `thinking_token_budget` may have drafts. V1 can only follow it a token at a time."""
    noise: NoiseKind | None
    """The sampler's random noise, if a drafter can work it out in advance."""
    graphs: Graphs
    drafter_cache: bool
    """The drafter has a KV cache. A Gemma 4 assistant reads the target's, so it misses nothing at K=0."""
    reach: float
    """The context length from which the drafter cannot run."""

    @classmethod
    def of(cls, config: VllmConfig, caches: KVCacheConfig, limits: AttentionLimits, graphs: Graphs) -> Self:
        drafter, v2 = config.speculative_config, bool(config.use_v2_model_runner)
        is_asynchronous = bool(config.scheduler_config.async_scheduling)
        # V1 does not order its rows by length, so its worker corrects the host's contexts instead.
        equal_drafts = limits.equal_drafts and is_asynchronous and v2
        knows_text = v2 or not is_asynchronous  # Asynchronous V1 has the latest tokens in no one place.
        catch_up = knows_text and _can_catch_up(config, caches)
        draft_loop = catch_up and not v2 and _suits_our_loop(config)
        is_own_rule = verifies_by_sampling(config)
        return cls(
            drafts_on_device=v2,
            drafts_after_output=v2 and config.device_config.device_type != "cpu",
            equal_drafts=equal_drafts,
            longest_decode=limits.longest_decode,
            # vLLM's ratio test reads a sampled draft's probabilities, which a replacement lacks.
            replacements=knows_text and (is_own_rule or drafter.draft_sample_method == "greedy"),
            longest_lookup=K_LIMIT if draft_loop and is_own_rule else config.num_speculative_tokens,
            catch_up=catch_up,
            draft_loop=draft_loop,
            # V2 always runs all of several MTP layers.
            drafts_block=bool(drafter.parallel_drafting or (v2 and drafter.use_multi_module_mtp())),
            block_lengths=block_lengths(config),
            seeded_drafts=is_own_rule,
            budgeted_drafts=v2,
            noise=_noise(config) if is_own_rule else None,
            graphs=replace(graphs, host_runs_ahead=is_asynchronous),
            drafter_cache=not drafter.use_gemma4_mtp(),
            reach=_reach(config),
        )


def is_pool_engine(config: VllmConfig) -> bool:
    return STUB_ARCHITECTURE in config.model_config.architectures


def drafts_in_pool(config: VllmConfig) -> bool:
    """Whether its drafts come from a pool."""
    return POOLED in config.additional_config


def pooled_head(config: VllmConfig) -> Any:
    """The speculative config of the head in its pool, if that is what drafts for it."""
    return config.additional_config.get(POOLED, {}).get("head")


def recorded_layers(config: VllmConfig) -> list[int]:
    """The layers whose hidden states a head is to be trained on, if that is what the engine is for."""
    return list(config.additional_config.get(RECORDED, ()))


def verifies_by_sampling(config: VllmConfig) -> bool:
    """Whether a draft is accepted while it matches the target's own sample. A watermark needs vLLM's rule."""
    return (
        config.watermark_config is None and config.speculative_config.rejection_sample_method != "synthetic"
    )


def block_lengths(config: VllmConfig) -> tuple[int, ...]:
    """For `workers/short_blocks.py`. A head that chooses among candidates has buffers for one length."""
    drafter, longest = config.speculative_config, config.num_speculative_tokens
    if not (config.use_v2_model_runner and drafter.method in ("dflash", "dspark")):
        return ()
    if {"DFlash2DraftModel", "LiLiCorrDraftModel"} & set(drafter.draft_model_config.architectures):
        return ()
    return (*(length for length in SHORT_BLOCKS if length < longest), longest)


def _noise(config: VllmConfig) -> NoiseKind | None:
    if config.model_config.use_fp64_gumbel:
        return None
    if config.use_v2_model_runner:
        return "murmur3"
    return "splitmix64" if config.device_config.device_type == "cpu" else None


def _can_catch_up(config: VllmConfig, caches: KVCacheConfig) -> bool:
    """Only a draft model can catch up from tokens alone, and only if its cache keeps every position."""
    group, *others = caches.kv_cache_groups
    layers = getattr(group.kv_cache_spec, "kv_cache_specs", {"": group.kv_cache_spec}).values()
    parallel = config.parallel_config
    return (
        config.speculative_config.uses_draft_model()
        and not config.speculative_config.use_heterogeneous_vocab
        and not _drafts_from_embeddings(config)
        and not others
        and all(type(layer) is FullAttentionSpec for layer in layers)
        and parallel.decode_context_parallel_size == parallel.pipeline_parallel_size == 1
    )


def _drafts_from_embeddings(config: VllmConfig) -> bool:
    """vLLM compiles a multimodal drafter for embeddings, and we would give it tokens."""
    drafter = config.speculative_config.draft_model_config
    return bool(drafter.is_multimodal_model and config.model_config.supports_multimodal_inputs)


def _suits_our_loop(config: VllmConfig) -> bool:
    """A KV connector saves its cache before our loop would begin."""
    return not (config.kv_transfer_config or config.speculative_config.parallel_drafting)


def _reach(config: VllmConfig) -> float:
    """Past it, V1 drafts token 0 for the whole batch, and V2 reads beyond a shorter drafter's positions."""
    drafter, target_length = config.speculative_config.draft_model_config, config.model_config.max_model_len
    length = drafter.max_model_len if drafter else target_length
    if config.use_v2_model_runner and length >= target_length:
        return math.inf
    return float(length - config.num_speculative_tokens)
