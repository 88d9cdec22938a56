"""The way from a PyTorch module that docs/onnx.md shows."""

import numpy as np
import pytest
import torch

from vkfuse.onnx import InferenceSession


@pytest.mark.providers("cpu")
def test_an_exported_module_gives_pytorchs_values_at_other_lengths(provider, tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Conv1d(8, 16, 3, padding=1), torch.nn.GELU(), torch.nn.GroupNorm(4, 16), torch.nn.Softmax(1)
    module, path = torch.nn.Sequential(*layers).eval(), tmp_path / "model.onnx"
    torch.onnx.export(
        module, (torch.ones(2, 8, 5),), path, input_names=["x"], dynamic_shapes=[{0: "batch", 2: "length"}]
    )
    session = InferenceSession(path)
    for batch, length in (2, 5), (3, 9), (1, 20):
        expected = module(x := torch.randn(batch, 8, length)).detach().numpy()
        (got,) = session.run(None, {"x": x.numpy()})
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-3 * expected.max())
