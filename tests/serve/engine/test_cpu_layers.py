"""Each fix gives what the layer should, and vLLM's own code still does not."""

from types import SimpleNamespace

import pytest
import torch
from vllm.lora.ops.torch_ops import bgmv_expand
from vllm.model_executor.layers.mamba.ops.cpu.gdn_attention import _spec_forward
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3Model

from serve.engine.cpu import layers

HEADS, HEAD_SIZE, WIDTH, MAX_K = 2, 32, 4, 3
CHANNELS = 3 * HEADS * HEAD_SIZE


def test_context_keys_get_their_own_layers_norm():
    torch.manual_seed(0)
    head = DFlashQwen3Model.__new__(DFlashQwen3Model)
    torch.nn.Module.__init__(head)
    keys, head._k_norm_weights, head._rms_norm_eps = torch.randn(2, 5, 2, 32), torch.randn(2, 32), 1e-6
    expected = torch.nn.functional.rms_norm(keys, [32], eps=1e-6) * head._k_norm_weights[:, None, None]
    assert not torch.allclose(head._normalize_context_k(keys), expected, atol=0.1)
    layers.patch_context_keys(head)
    torch.testing.assert_close(head._normalize_context_k(keys), expected)


def test_a_token_without_an_adapter_gets_none():
    weights, slots = torch.tensor([2.0, 3.0]).view(2, 1, 1), torch.tensor([0, -1, 1])
    theirs, ours = torch.zeros(2, 3, 1)
    bgmv_expand(torch.ones(3, 1), weights, theirs, slots)
    layers.only_with_adapters(bgmv_expand, torch.ones(3, 1), weights, ours, slots)
    assert (theirs.flatten().tolist(), ours.flatten().tolist()) == ([2, 3, 3], [2, 0, 3])


def linear_attention(verify, steps):
    """The outputs for one text's accepted tokens. A step is how many drafts it verifies and accepts."""
    torch.manual_seed(0)
    layer = SimpleNamespace(
        conv1d=SimpleNamespace(weight=torch.randn(CHANNELS, 1, WIDTH).bfloat16(), bias=None),
        activation="silu",
        A_log=torch.zeros(HEADS),
        dt_bias=torch.zeros(HEADS).bfloat16(),
        rearrange_mixed_qkv=lambda x: [
            part.reshape(1, -1, HEADS, HEAD_SIZE).contiguous() for part in x.chunk(3, 1)
        ],
    )
    text = torch.randn(32, CHANNELS + 2 * HEADS).bfloat16()
    histories = torch.zeros(MAX_K + 2, CHANNELS, WIDTH - 1 + MAX_K).bfloat16()
    states = torch.zeros(MAX_K + 2, HEADS, HEAD_SIZE, HEAD_SIZE)
    outputs, kept = [], 1
    for verified, accepted in steps:
        tokens = text[len(outputs) :][: verified + 1].clone()
        tokens[accepted + 1 :] *= -1
        batch = SimpleNamespace(
            num_spec_decodes=1,
            spec_query_start_loc=torch.tensor([0, verified + 1]),
            spec_state_indices_tensor=torch.arange(1, MAX_K + 2)[None],
            num_accepted_tokens=torch.tensor([kept]),
        )
        parts = [part.contiguous() for part in tokens.split([CHANNELS, HEADS, HEADS], dim=1)]
        kept = accepted + 1
        outputs += verify(layer, batch, *parts, histories, states, WIDTH, histories.shape[2])[:kept]
    return torch.stack(outputs)


@pytest.mark.parametrize("steps", [[(0, 0)] * 12, [(3, 3), (0, 0), (1, 0), (2, 2), (1, 1), (3, 0)]])
def test_linear_attention_gives_the_same_whatever_the_drafts_lengths(steps):
    whole_drafts = linear_attention(_spec_forward, [(MAX_K, 2)] * 4)
    torch.testing.assert_close(linear_attention(layers.verify_linear_attention, steps), whole_drafts)


def test_stock_linear_attention_still_needs_whole_drafts():
    whole, short = (linear_attention(_spec_forward, [(k, 1)] * 6) for k in (MAX_K, 1))
    assert not torch.allclose(short, whole, atol=0.02)
