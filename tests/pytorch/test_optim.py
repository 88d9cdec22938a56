import numpy as np
import pytest
import torch
from support.oracle import assert_within, normal

import vkfuse as vf


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.4}),
        ("SGD", {"lr": 0.1, "dampening": 0.4}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.05, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.2}),
    ],
)
@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 5e-6), (np.float64, 1e-13)])
@pytest.mark.parametrize("skipped", [(), (0, 1, 7, 8, 20)])
def test_thirty_steps_end_where_pytorchs_do(provider, name, options, dtype, bound, skipped):
    x, theirs = vf.asarray(normal(6, 5), dtype), torch.tensor(normal(6, 5), dtype=torch.float64, requires_grad=True)
    optimizer, peer = getattr(vf.optim, name)(**options), getattr(torch.optim, name)([theirs], **options)
    state = optimizer.init(x)
    for step in range(30):
        grad = None if step in skipped else normal(6, 5, seed=1 + step)
        x, state = optimizer.update(x, grad, state)
        theirs.grad = None if grad is None else torch.tensor(grad, dtype=torch.float64)
        peer.step()
    assert_within(x, theirs.detach().numpy(), bound, dtype)
