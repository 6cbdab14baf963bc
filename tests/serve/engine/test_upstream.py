"""Bugs of vLLM's that we patch, and behaviour that we rely on. A failure means that upstream has changed."""

import pytest
import torch
from vllm.model_executor.layers import utils as layers

from configs.errors import UserError
from serve.engine.arguments import parse_options
from serve.engine.cpu import matmul


def test_a_cpu_generator_still_cannot_be_rewound():
    with pytest.raises(RuntimeError, match="offset"):
        torch.Generator().get_offset()


def test_the_patched_matmul_is_as_exact_as_bfloat16_allows(monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)
    torch.manual_seed(0)
    layer, x = (
        torch.nn.Linear(96, 40, dtype=torch.bfloat16).requires_grad_(False),
        torch.randn(5, 96).bfloat16(),
    )
    expected = x.double() @ layer.weight.double().T + layer.bias
    with matmul.patched_16_bit_matmul():
        layers.dispatch_cpu_unquantized_gemm(layer, remove_weight=True)
    assert layer.weight.numel() == 0
    torch.testing.assert_close(
        layer.cpu_linear(x, layer.weight, layer.bias).double(), expected, rtol=2**-8, atol=1e-5
    )


def test_options_of_every_kind_reach_vllm():
    options = {
        "enable_prefix_caching": False,
        "disable_log_stats": False,
        "trust_remote_code": "true",
        "seed": -1,
    }
    args = parse_options(
        options | {"hf_overrides": {"a": [1]}, "allowed_media_domains": ["x"], "chat_template": "--{{ x }}"}
    )
    assert (args.enable_prefix_caching, args.disable_log_stats, args.trust_remote_code) == (
        False,
        False,
        True,
    )
    assert (args.seed, args.hf_overrides, args.allowed_media_domains, args.chat_template) == (
        -1,
        {"a": [1]},
        ["x"],
        "--{{ x }}",
    )
    with pytest.raises(UserError, match="dtype"):
        parse_options({"dtype": "float7"})
