"""A plugin that reads the groups of composites by their fields, and never asks for a `signature`."""

import numpy as np

from vkfuse_providers.arrays import ArrayProvider, numpy_task
from vkfuse_providers.spec import Example, OperationInfo, ProviderInfo, Replacement, hookimpl

VKFUSE_API_VERSION = 1


def _covariance(group, operands):
    x = operands.load(group.x, (group.rows, group.columns))
    weights = None if group.weights is None else operands.load(group.weights, (group.rows,))
    rows = ~np.isnan(x).any(axis=1) if group.nan_policy == "omit" else slice(None)
    found = np.cov(x[rows], rowvar=False, ddof=int(group.ddof), aweights=None if weights is None else weights[rows])
    return [found.astype(group.dtype)]


def _image_normalize(group, operands):
    x = operands.load(group.x, group.shape).astype(group.dtype)
    eps, gain, bias, gamma = (each and operands.load(each) for each in (group.eps, group.gain, group.bias, group.gamma))
    y = (x - x.mean(group.axes, keepdims=True)) / np.sqrt(x.var(group.axes, keepdims=True) + eps) * gain + bias
    return [np.maximum(y, 0) ** gamma]


def _power_step(group, operands):
    p = operands.load(group.a, (group.m, group.k)) @ operands.load(group.b, (group.k, group.n))
    return [p / np.sqrt((p**2).sum(axis=0) + operands.load(group.eps))]


def _explained_variance(group, operands):
    q = operands.load(group.q, (group.rows, group.columns))
    return [np.diag(q.T @ operands.load(group.g, (group.rows, group.rows)) @ q).copy()]


def _host(group, operands):
    (x,) = (operands.load(each.load, each.shape) for each in group.operands)
    found = np.fft.rfft(x, group.n, norm=group.norm) if group.routine == "rfft" else np.linalg.inv(x)
    return [found.astype(group.result.dtype).reshape(group.result.size)]


def _custom(group, operands):
    (x,) = (operands.load(each.load, each.shape) for each in group.operands)
    return [(x * dict(group.options)["factor"]).astype(group.dtype).reshape(group.shape)]


COMPUTE = {
    "covariance": _covariance,
    "image_normalize": _image_normalize,
    "power_step": _power_step,
    "explained_variance": _explained_variance,
    "host": _host,
    "custom": _custom,
}


def _method(provider, group):
    return provider.task(group, lambda operands: COMPUTE[group.kind](group, operands))


def _replacement(provider, group):
    return numpy_task(provider, group, lambda operands: COMPUTE[group.kind](group, operands))


Fields = type("Fields", (ArrayProvider,), dict.fromkeys(COMPUTE, _method))


def same_type(x, *, factor):
    return x.shape, x.dtype


@hookimpl
def vkfuse_provider():
    return ProviderInfo("fields", -1, lambda settings, named: Fields(np, settings.memory_limit))


@hookimpl
def vkfuse_replacements():
    return [Replacement(name, ["cpu"], _replacement) for name in COMPUTE]


@hookimpl
def vkfuse_operations():
    examples = [Example([np.ones(3, np.float32)], {"factor": 2.0})]
    return [OperationInfo("scale", same_type, lambda x, factor: x * factor, lambda: examples)]
