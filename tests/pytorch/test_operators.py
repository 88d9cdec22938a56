"""Operators between our arrays and PyTorch's tensors."""

import operator

import numpy as np
import pytest
import torch

import vkfuse as vf

pytestmark = [pytest.mark.usefixtures("provider"), pytest.mark.providers("cpu")]


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "ge", "add", "sub", "mul", "truediv", "matmul", "and_"])
def test_an_operator_works_on_the_elements_from_either_side(name):
    function, a, b = getattr(operator, name), np.array([1, 2, 3]), np.array([1, 2, 4])
    x, tensor = vf.asarray(a), torch.tensor(b)
    np.testing.assert_allclose(np.asarray(function(x, tensor)), function(a, b))
    np.testing.assert_allclose(np.asarray(function(tensor, x)), function(b, a))
