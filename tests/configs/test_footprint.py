import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from configs.models.footprint import kv_values, weight_bytes
from configs.models.model_config import ModelConfig
from tests.configs.published import GEMMA, GEMMA_MOE, KIMI, QWEN, QWEN_27B, QWEN_35B, QWEN_122B, QWEN_MOE


@pytest.mark.parametrize(
    ("config", "billions"),
    [
        (QWEN, 8.2),
        (QWEN_MOE, 30.5),
        (QWEN_27B, 27),
        (QWEN_35B, 35),
        (QWEN_122B, 122),
        (GEMMA, 31),
        (GEMMA_MOE, 26),
    ],
)
def test_the_estimate_is_at_or_a_little_below_the_size_that_a_model_is_known_by(config, billions):
    assert 0.88 * billions < weight_bytes(ModelConfig.of(config)) / 2e9 < 1.01 * billions


@pytest.mark.parametrize(
    ("scheme", "name", "bits"),
    [
        ({"quant_method": "fp8"}, "", 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "", 4.125),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}, "", 4),
        ({"quant_method": "novel"}, "", 4),
        (None, "nvidia/Qwen3-8B-FP8", 8),
    ],
)
def test_quantized_layers_count_at_their_width(scheme, name, bits):
    plain, quantized = ModelConfig.of(QWEN), ModelConfig.of(QWEN | {"quantization_config": scheme}, name)
    assert weight_bytes(quantized, embeddings=False) == weight_bytes(plain, embeddings=False) * bits / 16


@pytest.mark.parametrize(
    ("config", "ranks", "values"),
    [
        (QWEN, 1, 8192 * 36 * 2 * 8 * 128),
        (QWEN, 16, 8192 * 36 * 2 * 128),
        (KIMI, 8, 8192 * 61 * (512 + 64)),
        (QWEN_27B, 1, 8192 * 16 * 2 * 4 * 256),
        (GEMMA, 2, 8192 * 10 * 2 * 2 * 512 + 1024 * 50 * 2 * 8 * 256),
    ],
)
def test_each_kind_of_layer_caches_what_it_needs(config, ranks, values):
    assert kv_values(ModelConfig.of(config), 8192, ranks) == values


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([QWEN, KIMI, QWEN_27B, GEMMA]), st.integers(0, 1 << 20), st.integers(1, 8))
def test_a_shorter_context_or_more_ranks_never_need_more_cache(content, tokens, ranks):
    config = ModelConfig.of(content)
    assert kv_values(config, tokens // 2, ranks + 1) <= kv_values(config, tokens, ranks)
