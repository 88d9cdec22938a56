"""PyTorch's bfloat16 tensors keep their dtype and their bits, in both directions."""

import pytest
import torch

import vkfuse as vf

EVERY = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(torch.bfloat16).reshape(256, 256)


def bits(tensor):
    return tensor.detach().contiguous().view(torch.int16).numpy().tobytes()


@pytest.mark.parametrize("take", [vf.asarray, vf.from_dlpack])
def test_both_directions(provider, take):
    for tensor in (EVERY, EVERY.T[::3], EVERY[200, 5], EVERY[:0]):
        x = take(tensor)
        back = torch.from_dlpack(x)
        assert (x.dtype, x.tobytes()) == (vf.bfloat16, bits(tensor))
        assert (back.dtype, back.shape, bits(back)) == (torch.bfloat16, tensor.shape, bits(tensor))


def test_a_layers_weights_give_its_results(provider):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(300, 7, dtype=torch.bfloat16), torch.randn(5, 300, dtype=torch.bfloat16)
    found = vf.nn.linear(vf.asarray(x), layer.weight, layer.bias)
    torch.testing.assert_close(torch.from_dlpack(found), layer(x))
