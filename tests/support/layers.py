"""The functions of `vf.nn` in plain NumPy, written from their definitions, for float64."""

import math
from functools import partial

import numpy as np
from scipy import special

tanh, sigmoid = np.tanh, special.expit


def relu(x):
    return np.maximum(x, 0)


def silu(x):
    return x * sigmoid(x)


def gelu(x, approximate="none"):
    return x * (
        special.ndtr(x) if approximate == "none" else (1 + tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
    )


def softmax(x, dim):
    return special.softmax(x, dim)


def log_softmax(x, dim):
    return special.log_softmax(x, dim)


def linear(x, weight, bias=0):
    return x @ weight.T + bias


def embedding(indices, weight):
    return weight[indices]


def _standardized(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def _by_channel(values, x):
    return np.reshape(values, (-1,) + (1,) * (x.ndim - 2))


def layer_norm(x, shape, weight=1, bias=0, eps=1e-5):
    return _standardized(x, tuple(range(-len(shape), 0)), eps) * weight + bias


def group_norm(x, groups, weight=1, bias=0, eps=1e-5):
    y = _standardized(x.reshape(len(x), groups, -1), -1, eps).reshape(x.shape)
    return y * _by_channel(weight, x) + _by_channel(bias, x)


def batch_norm(x, mean, var, weight=1, bias=0, training=False, eps=1e-5):
    if training:
        y = _standardized(x, (0, *range(2, x.ndim)), eps)
    else:
        y = (x - _by_channel(mean, x)) / np.sqrt(_by_channel(var, x) + eps)
    return y * _by_channel(weight, x) + _by_channel(bias, x)


def _each(rank, *values):
    return [np.broadcast_to(value, rank).tolist() for value in values]


def _last(rank):
    return tuple(range(-rank, 0))


def _windows(x, kernel, stride, paddings, dilation, fill):
    """Shape (..., *outputs, *taps)."""
    padded = np.pad(x, [(0, 0)] * (x.ndim - len(kernel)) + paddings, constant_values=fill)
    spans = [(n - 1) * gap + 1 for n, gap in zip(kernel, dilation, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(padded, spans, _last(len(kernel)))
    return every[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]


def _conv(rank, x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    if padding == "same":
        totals = (np.array(weight.shape[2:]) - 1) * dilation
        paddings = [(total // 2, total - total // 2) for total in totals]
    else:
        paddings = [(n, n) for n in _each(rank, padding)[0]]
    stride, dilation = _each(rank, stride, dilation)
    windows = _windows(x, weight.shape[2:], stride, paddings, dilation, 0)
    parts = zip(np.split(windows, groups, -2 * rank - 1), np.split(weight, groups), strict=True)
    formula = "...c{0}{1},oc{1}->...o{0}".format("zyx"[:rank], "ijk"[:rank])
    y = np.concatenate([np.einsum(formula, *each, optimize=True) for each in parts], -rank - 1)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def _conv_transpose(rank, x, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    stride, padding, extra, dilation = map(np.array, _each(rank, stride, padding, output_padding, dilation))
    reach = (np.array(x.shape[-rank:]) - 1) * stride + 1
    size = reach + (np.array(weight.shape[2:]) - 1) * dilation + extra
    y = np.zeros((*x.shape[: -rank - 1], weight.shape[1] * groups, *size))
    formula = "...c{0},co->...o{0}".format("zyx"[:rank])
    for tap in np.ndindex(weight.shape[2:]):
        parts = zip(np.split(x, groups, -rank - 1), np.split(weight[(..., *tap)], groups), strict=True)
        under = map(slice, tap * dilation, tap * dilation + reach, stride)
        y[(..., *under)] += np.concatenate([np.einsum(formula, *each) for each in parts], -rank - 1)
    y = y[(..., *map(slice, padding, size - padding))]
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def _pooled(rank, x, kernel, stride, padding, dilation, ceil_mode, fill, beyond):
    """`beyond` fills what `ceil_mode` lets a last window cover past the padding."""
    kernel, stride, padding, dilation = _each(rank, kernel, stride or kernel, padding, dilation)
    extra = []
    for n, taps, step, pad, gap in zip(x.shape[-rank:], kernel, stride, padding, dilation, strict=True):
        room = n + 2 * pad - (taps - 1) * gap - 1
        has_another = ceil_mode and room % step and math.ceil(room / step) * step < n + pad
        extra.append((0, -room % step if has_another else 0))
    padded = np.pad(x, [(0, 0)] * (x.ndim - rank) + [(n, n) for n in padding], constant_values=fill)
    return _windows(padded, kernel, stride, extra, dilation, beyond)


def _max_pool(rank, x, kernel, stride=None, padding=0, dilation=1, ceil_mode=False):
    return _pooled(rank, x, kernel, stride, padding, dilation, ceil_mode, -np.inf, -np.inf).max(_last(rank))


def _avg_pool(rank, x, kernel, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None):
    sums, counts = (
        _pooled(rank, each, kernel, stride, padding, 1, ceil_mode, fill, 0).sum(_last(rank))
        for each, fill in ((x, 0), (np.ones_like(x), count_include_pad))
    )
    return sums / (divisor_override or counts)


def _adaptive_avg_pool(rank, x, size):
    for axis, count in zip(_last(rank), size if isinstance(size, tuple) else (size,) * rank, strict=True):
        n, count = x.shape[axis], count or x.shape[axis]
        stretches = (range(i * n // count, math.ceil((i + 1) * n / count)) for i in range(count))
        x = np.stack([x.take(each, axis).mean(axis) for each in stretches], axis)
    return x


def _of_each_rank(function):
    return [partial(function, rank) for rank in (1, 2, 3)]


conv1d, conv2d, conv3d = _of_each_rank(_conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = _of_each_rank(_conv_transpose)
max_pool1d, max_pool2d, max_pool3d = _of_each_rank(_max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = _of_each_rank(_avg_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _of_each_rank(_adaptive_avg_pool)


def interpolate(x, size=None, scale_factor=None, mode="nearest", align_corners=None):
    for axis in range(2, x.ndim):
        n = x.shape[axis]
        factor = scale_factor and np.broadcast_to(scale_factor, x.ndim - 2)[axis - 2]
        count = int(n * factor) if factor else np.broadcast_to(size, x.ndim - 2)[axis - 2]
        at, factor = np.arange(count), factor or count / n
        if mode.startswith("nearest"):
            x = x.take(((at + (mode != "nearest") / 2) / factor).astype(int), axis)
        else:
            at = at * (n - 1) / max(count - 1, 1) if align_corners else (at + 0.5) / factor - 0.5
            shares = np.array([np.interp(at, range(n), unit) for unit in np.eye(n)])
            x = np.moveaxis(np.moveaxis(x, axis, -1) @ shares, -1, axis)
    return x


def scaled_dot_product_attention(q, k, v, attn_mask=0.0, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        k, v = (each.repeat(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    mask = np.tri(q.shape[-2], k.shape[-2], dtype=bool) if is_causal else np.asarray(attn_mask)
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5) + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    return np.where(np.isneginf(scores).all(-1, keepdims=True), 0, softmax(scores, -1)) @ v


def _reduced(losses, reduction, count):
    return losses if reduction == "none" else losses.sum() / (count if reduction == "mean" else 1)


def mse_loss(x, target, reduction="mean"):
    return _reduced((x - target) ** 2, reduction, x.size)


def cross_entropy(x, target, weight=1, ignore_index=-100, reduction="mean", label_smoothing=0):
    axis = min(x.ndim - 1, 1)
    logs = np.moveaxis(log_softmax(x, axis), axis, -1)
    if target.shape == x.shape:
        chances, counted, count = np.moveaxis(target, axis, -1), 1, x.size // x.shape[axis]
    else:
        counted = (target != ignore_index)[..., None]
        chances = (target[..., None] == np.arange(x.shape[axis])) & counted
        count = (chances * weight).sum()
    chances = (chances * (1 - label_smoothing) + label_smoothing / x.shape[axis]) * counted
    return _reduced(-(chances * weight * logs).sum(-1), reduction, count)
