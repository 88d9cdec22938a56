"""The example with the weights that it downloads from the Hugging Face Hub."""

import runpy

import numpy as np
import torch
from safetensors.numpy import load_file
from support import resnets


def test_the_logits_of_photographs_are_pytorchs(provider, tmp_path):
    stored = load_file(runpy.run_path(resnets.EXAMPLE)["download"]())
    weights = {key: torch.tensor(values, dtype=torch.float64) for key, values in stored.items()}
    expected = resnets.logits(torch.nn.functional, weights, torch.tensor(resnets.inputs(resnets.PHOTOS)))
    logits, _ = resnets.served(tmp_path, resnets.PHOTOS)
    np.testing.assert_allclose(logits, expected.numpy(), rtol=0, atol=1e-3)
