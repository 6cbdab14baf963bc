"""A model's weights and KV cache, estimated from `config.json`. Where in doubt, the estimates are low."""

import json
import re
from pathlib import PurePath

from configs.models.model_config import ModelConfig

_UNEVEN_LAYERS = ("hybrid_override_pattern", "layers_block_type", "block_configs", "attn_layer_period")
_FEED_FORWARD = ("intermediate_size", "moe_intermediate_size")


def is_estimable(config: ModelConfig) -> bool:
    sizes = (config.hidden, config.layers, config.heads, config.count(*_FEED_FORWARD))
    return all(sizes) and config.get(*_UNEVEN_LAYERS) is None


def weight_bytes(
    config: ModelConfig, value_bytes: int = 2, quantization: str = "", embeddings: bool = True
) -> float:
    """The size of the language model's weights. If any layer is quantized, all are assumed to be."""
    bits = _quantized_bits(config, quantization) or 8 * value_bytes
    tables = embeddings * (2 if config.get("tie_word_embeddings") is False else 1)
    layers = config.layers * _attention_parameters(config) + _feed_forward_parameters(config)
    return layers * bits / 8 + tables * config.vocabulary * config.hidden * value_bytes


def kv_values(config: ModelConfig, tokens: int, ranks: int = 1) -> int:
    """How many numbers each rank caches for one request. Linear layers are in `state_bytes`."""
    full, sliding = _cached_layers(config)
    window = min(tokens, config.count("sliding_window", "attention_chunk_size"))
    if config.latent_kv:  # Every rank holds all of it.
        return (full * tokens + sliding * window) * (config.latent_kv + config.count("qk_rope_head_dim"))
    heads, width = config.kv_heads, _head_width(config)
    full_heads = config.count("num_global_key_value_heads") or heads
    full_width = config.count("global_head_dim") or width
    return 2 * (
        full * tokens * max(1, full_heads // ranks) * full_width
        + sliding * window * max(1, heads // ranks) * width
    )


def state_bytes(config: ModelConfig, ranks: int = 1) -> int:
    """The size on each rank of one request's recurrent state, over all layers of linear attention."""
    heads, keys, values = map(
        config.count, ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    )
    width = 4 if config.text("mamba_ssm_dtype") == "float32" else 2
    return max(0, config.layers - sum(_cached_layers(config))) * (heads // ranks) * keys * values * width


def _cached_layers(config: ModelConfig) -> tuple[int, int]:
    """How many layers keep every token, and how many a window."""
    own = max(0, config.layers - config.count("num_kv_shared_layers"))
    if kinds := config.words("layer_types")[:own]:
        return kinds.count("full_attention"), kinds.count("sliding_attention") + kinds.count(
            "chunked_attention"
        )
    if period := config.count("full_attention_interval"):
        return own // period, 0
    if full := config.numbers("linear_attn_config.full_attn_layers"):
        return len(full), 0
    if (
        config.count("sliding_window", "attention_chunk_size")
        and config.get("use_sliding_window") is not False
    ):
        return 0, own
    return own, 0


def _head_width(config: ModelConfig) -> int:
    return config.count("head_dim") or config.hidden // config.heads


def _attention_parameters(config: ModelConfig) -> int:
    hidden, heads = config.hidden, config.heads
    if latent := config.latent_kv:
        plain, rotary, value = map(config.count, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        rank, queries = config.count("q_lora_rank"), heads * (plain + rotary)
        query = rank * (hidden + queries) if rank else hidden * queries
        return query + hidden * (latent + rotary) + latent * heads * (plain + value) + heads * value * hidden
    return 2 * hidden * _head_width(config) * (heads + config.kv_heads)


def _feed_forward_parameters(config: ModelConfig) -> int:
    activation = config.text("hidden_act", "hidden_activation") or "silu"
    matrices = 3 if re.search("silu|swi|glu", activation) or "gemma" in config.label else 2
    sparse = _expert_layers(config)
    dense = config.count("dense_intermediate_size", "intermediate_size_mlp", *_FEED_FORWARD) * config.hidden
    expert = config.count("moe_intermediate_size", "expert_intermediate_size", "intermediate_size") * (
        config.count("moe_latent_size", "routed_expert_hidden_size") or config.hidden
    )
    experts = config.experts + config.count("n_shared_experts")
    return matrices * (sparse * experts * expert + (config.layers - sparse) * dense)


def _expert_layers(config: ModelConfig) -> int:
    if not config.experts:
        return 0
    if flags := config.numbers("moe_layer_freq"):
        return min(config.layers, sum(map(bool, flags)))
    if kinds := config.words("mlp_layer_types"):
        return min(config.layers, len(kinds) - kinds.count("dense"))
    dense = config.count("first_k_dense_replace") + len(config.numbers("mlp_only_layers"))
    period = config.count("moe_layer_freq", "decoder_sparse_step", "interleave_moe_layer_step") or 1
    return max(0, config.layers - dense) // period


def _quantized_bits(config: ModelConfig, asked: str) -> float | None:
    """Bits per weight, including scales. A scheme that does not state its width counts as 4."""
    scheme = config.section("quantization_config")
    groups = scheme.section("config_groups")
    parts = [scheme, *(groups.section(name).section("weights") for name in groups.values)]
    stated = [
        bits + (8 if part.text("type") == "float" else 16) / (part.count("group_size") or 1024)
        for part in parts
        if (bits := part.count("bits", "num_bits"))
    ]
    if stated:
        return min(stated)
    # Some quantizers keep their settings in a file of their own, and then only the name tells.
    told = json.dumps(scheme.values) if scheme.values else PurePath(config.name).name
    words = f"{told} {asked} {config.text('expert_dtype')}".lower()
    if re.search("fp4|int4|w4a|awq|gptq", words):
        return 4
    if re.search("fp8|int8|w8a", words):
        return 8
    return 4 if scheme.values or asked else None
