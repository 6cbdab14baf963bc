"""The cheaper draft pass computes what the plain one does."""

import pytest
import torch

from serve.engine.cpu import graphs, int8


@pytest.mark.parametrize("tokens", [1, 2, 7, int8.MAX_TOKENS])
@pytest.mark.parametrize(("outputs", "inputs"), [(4, 1), (100, 37), (960, 576)])
def test_8_bit_weights_come_within_two_percent(tokens, outputs, inputs):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs).bfloat16(), torch.randn(outputs).bfloat16()
    weight[0] = 0
    x = torch.randn(tokens, 2 * inputs).bfloat16()[:, :inputs]
    exact = x.float() @ weight.float().T + bias
    assert int8.fits(weight)
    y = int8.with_8_bit_weights(weight, for_many_tokens=None)(x, weight, bias)
    assert (y - exact).norm() < 0.02 * exact.norm()


def test_many_tokens_go_to_the_layers_own_kernel():
    weight, x = torch.randn(8, 16).bfloat16(), torch.randn(int8.MAX_TOKENS + 1, 16).bfloat16()
    linear = int8.with_8_bit_weights(weight, torch.nn.functional.linear)
    assert torch.equal(linear(x, weight, None), torch.nn.functional.linear(x, weight))


@torch.inference_mode()
def test_a_recording_computes_the_same_for_new_inputs():
    weight = torch.randn(8, 16).bfloat16()
    linear = int8.with_8_bit_weights(weight, for_many_tokens=None)

    def forward(x):
        left, right = linear(x * 2, weight, None).split(4, dim=1)
        return left.add_(right).float()

    x = torch.randn(3, 16).bfloat16()
    with graphs._KernelRecorder([]) as recorder:
        y = forward(x)
    x.normal_()
    for kernel in recorder.kernels:
        kernel()
    assert recorder.replayable
    assert torch.equal(y, forward(x))


@pytest.mark.parametrize("forward", [lambda x: x.sum().item(), torch.nonzero, lambda x: x[1:]])
def test_a_pass_that_a_replay_would_get_wrong_is_not_replayed(forward):
    x = torch.ones(3)
    with graphs._KernelRecorder([x]) as recorder:
        forward(x)
    assert not recorder.replayable
