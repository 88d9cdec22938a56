"""Jitted functions that read PyTorch's modules or draw from its generators."""

import numpy as np
import pytest
import torch

import vkfuse as vf

pytestmark = [pytest.mark.usefixtures("provider"), pytest.mark.providers("cpu")]


@pytest.mark.parametrize("read", [lambda layer: layer(torch.ones(3)), lambda layer: layer.weight.T.detach()[0]])
def test_a_module_is_followed(read):
    layer, traces = torch.nn.Linear(3, 3), []

    def function(x):
        with torch.no_grad():
            return x * read(layer).numpy()

    x, jitted = vf.ones(3), vf.jit(lambda x: traces.append(1) or function(x))
    for _ in range(2):
        for _ in range(3):
            before = len(traces)
            assert jitted(x).tolist() == function(x).tolist()
        assert len(traces) == before
        layer.weight.data.add_(1)


def test_a_draw_from_torch_is_refused_unless_the_function_seeds_it():
    own, ones = torch.Generator(), torch.ones(3)
    for draw in (
        lambda: torch.rand(3),
        lambda: torch.empty(3).normal_(),
        lambda: torch.empty(3).normal_(generator=own),
        lambda: torch.nn.functional.dropout(ones),
    ):
        with pytest.raises(vf.TracingError, match="PyTorch's generator"):
            vf.jit(lambda x, draw=draw: x + draw().numpy())(np.zeros(3))

    def seeded(x):
        return x + torch.rand(3, generator=torch.Generator().manual_seed(1)).numpy()

    assert vf.jit(seeded)(np.zeros(3)).tolist() == seeded(np.zeros(3)).tolist()
