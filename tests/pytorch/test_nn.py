"""`vf.nn` beside `torch.nn.functional`, and ResNet-18 with its real weights, which are downloaded."""

import itertools
import runpy

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support import resnets
from support.layer_cases import ALL, Case
from support.oracle import assert_same, assert_within, read, whole
from torch.nn import functional

import vkfuse as vf
from vkfuse import nn


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("text", ALL)
def test_values_and_gradients(provider, text):
    case = Case(text)
    theirs = [torch.tensor(each, requires_grad=True) for each in case.variables]
    expected = case.run(functional, theirs, torch.tensor)
    weights = np.random.default_rng(0).standard_normal(tuple(expected.shape), np.float32)
    (expected * torch.tensor(weights)).sum().backward()

    def narrowed(values):
        return vf.asarray(values, np.float32 if values.dtype.kind == "f" else None)

    def loss(variables):
        y = case.run(nn, variables, narrowed)
        return (y * weights).sum(), y

    gradients, y = vf.grad(loss, has_aux=True)(list(map(narrowed, case.variables)))
    wanted = [expected.detach(), *(each.grad for each in theirs)]
    for actual, each in zip(read(provider, y, *gradients), map(np.asarray, wanted), strict=True):
        assert_within(actual, each, 3e-6 * np.abs(each).max(initial=1e-2))


@pytest.mark.providers("cpu")
def test_pooling_takes_and_refuses_the_same_windows_and_breaks_ties_alike(provider):
    for n, kernel, stride, padding, is_ceil in itertools.product((1, 4, 7), (1, 2, 3, 5), (1, 2, 4), (0, 1, 2), (0, 1)):
        x, shared = whole(2, n, 6) % 3, (kernel, stride, padding)
        calls = [("max_pool2d", (*shared, dilation, bool(is_ceil), True)) for dilation in (1, 2)]
        calls += [("avg_pool2d", (*shared, bool(is_ceil), counts)) for counts in (False, True)]
        for name, options in calls:
            try:
                expected = getattr(functional, name)(torch.tensor(x), *options)
            except RuntimeError:
                with pytest.raises(ValueError, match=name):
                    getattr(nn, name)(x, *options)
                continue
            actual = getattr(nn, name)(x, *options)
            if name == "max_pool2d":
                assert_same(actual[0], expected[0])
                is_met = np.isfinite(expected[0].numpy())
                assert_same(actual[1].numpy()[is_met], expected[1].numpy()[is_met])
            else:
                assert_within(actual, expected, 1e-6)


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
def test_resizing_picks_the_same_neighbours(provider, mode):
    for n in (1, 2, 3, 7, 14, 26, 41):
        x = whole(1, 1, n, 3)
        options = [{"size": (count, 3)} for count in range(1, 90)]
        # Not just above 2: PyTorch's own kernels disagree where such a factor only doubles a length.
        options += [{"scale_factor": factor} for factor in (1.01, 1.1, 1.5, 2, 2.7, 3)]
        options += [{"scale_factor": 1.7, "recompute_scale_factor": True}]
        for each in options:
            expected = functional.interpolate(torch.tensor(x), mode=mode, **each)
            assert_within(nn.interpolate(x, mode=mode, **each), expected, 1e-4)


def test_resnet_18_from_eight_workers_has_the_reference_logits(provider, tmp_path):
    path = runpy.run_path(resnets.EXAMPLE)["download"]()
    weights = {key: torch.tensor(values).double() for key, values in load_file(path).items()}
    expected = resnets.logits(functional, weights, torch.tensor(resnets.inputs(resnets.PHOTOS))).numpy()
    try:
        logits, printed = resnets.served(tmp_path, resnets.PHOTOS * 4)
    finally:
        for name in vf.published():
            vf.unpublish(name)
    assert_within(logits, np.tile(expected, (4, 1)), 1e-3)
    assert f"resident on {provider} for 8 workers" in printed
