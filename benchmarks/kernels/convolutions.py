"""Convolutions of 3x3 taps: across all channels, and depthwise."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import vkfuse as vf
from benchmarks.cases import Bench, Case, gpu_targets
from benchmarks.data import Values, sample
from benchmarks.hardware import Amounts
from benchmarks.kernels.common import Float, centred, demands, in_torch, lengths, sums, wide
from benchmarks.oracles import Oracle
from benchmarks.side_by_side import Inputs, Way, label

_TAPS = 3
_LINES = 4


def _convolved(layers: Any, x: Any, w: Any) -> Any:
    return layers.conv2d(x, w, padding=_TAPS // 2, groups=x.shape[1] // w.shape[1])


def _in_tf32(torch: Any, x: Any, w: Any) -> Any:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        return _convolved(torch.nn.functional, x, w)


def _oracle(x: Values, w: Values, dtype: Float) -> Oracle:
    """For a few lines of every channel of the last image."""
    lines, groups, edge = sample(x.shape[2], _LINES), x.shape[1] // w.shape[1], (_TAPS // 2,) * 2
    windows = sliding_window_view(np.pad(wide(x[-1]), [(0, 0), edge, edge]), w.shape[2:], (1, 2))[:, lines]
    patches = windows.transpose(0, 3, 4, 1, 2).reshape(groups, w[0].size, -1)
    filters = wide(w).reshape(groups, -1, w[0].size)
    found = (each.reshape(len(w), len(lines), -1) for each in (filters @ patches, np.abs(filters) @ np.abs(patches)))
    return sums(x.shape, (-1, np.arange(len(w))[:, None], lines), dtype, *found)


def _case(bench: Bench, dtype: Float, ways: dict[str, Way], *, is_depthwise: bool) -> Case:
    batch, channels, side = lengths(bench, 48, 128, 56, axes=4)
    x, depth = centred((batch, channels, side, side), dtype), 1 if is_depthwise else channels
    w = centred((channels, depth, _TAPS, _TAPS), dtype, seed=1, terms=depth * _TAPS**2)
    needs: Amounts = {"memory": 2 * x.nbytes} if is_depthwise else demands(dtype, 2 * x.size * w[0].size, 2 * x.nbytes)
    name = f"{_TAPS}x{_TAPS} of {label(x.shape)}, {dtype}"
    return Inputs(bench, x, w).case(name, functools.partial(_convolved, vf.nn), ways, _oracle(x, w, dtype), needs)


def convolution(bench: Bench) -> Iterator[Case]:
    yield _case(bench, "float16", in_torch(_convolved, 0.55), is_depthwise=False)
    yield _case(bench, "float32", {"torch": Way("PyTorch with TF32", _in_tf32, gpu_targets(0.4))}, is_depthwise=False)


def depthwise(bench: Bench) -> Iterator[Case]:
    yield _case(bench, "float16", in_torch(_convolved, None), is_depthwise=True)
    yield _case(bench, "float32", in_torch(_convolved, None), is_depthwise=True)
