"""Fourier transforms, windows and mel filters. A signal's last axis holds its real part and any imaginary one."""

import math
from collections.abc import Sequence

import numpy as np

import vkfuse as vf
from vkfuse._array import Array, wrap
from vkfuse._core.basic_indexing import as_axis
from vkfuse._functions.sorting import gathered
from vkfuse.onnx._operators.tensors.precision import ElementType, widened
from vkfuse.onnx._operators.values import Known, Operators, dtype_of
from vkfuse_plan import dtypes, graph


def _transform(name: str, x: Array, length: int | None, axis: int, *, inverse: bool, onesided: bool) -> Array:
    if x.ndim < 2 or x.shape[-1] not in (1, 2) or (axis := as_axis(name, axis, x.ndim)) == x.ndim - 1:
        raise ValueError(f"{name}: the last axis of shape {x.shape} must hold 1 or 2 parts, and not be axis {axis}")
    real, *imaginary = vf.unstack(widened(x), axis=-1)
    if imaginary and onesided and not inverse:
        raise ValueError(f"{name}: only a real signal has a one-sided transform")
    signal = wrap(graph.apply("complex", real.node, imaginary[0].node), x) if imaginary else real
    if inverse and onesided:
        return vf.fft.irfft(signal, length, axis)[..., None].astype(x.dtype, copy=False)
    result = (vf.fft.ifft if inverse else vf.fft.rfft if onesided else vf.fft.fft)(signal, length, axis)
    return vf.stack([result.real, result.imag], -1).astype(x.dtype, copy=False)


def dft_by_attribute(
    x: Array, length: Known | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Array:
    points = None if length is None else length.item()
    return _transform("DFT", x, points, axis, inverse=bool(inverse), onesided=bool(onesided))


def dft(
    x: Array, length: Known | None = None, axis: Known | None = None, *, inverse: int = 0, onesided: int = 0
) -> Array:
    return dft_by_attribute(x, length, axis=-2 if axis is None else axis.item(), inverse=inverse, onesided=onesided)


def stft(
    signal: Array, frame_step: Known, window: Array | None = None, frame_length: Known | None = None, *,
    onesided: int = 1,
) -> Array:  # fmt: skip
    # PyTorch exports a real signal without the axis of parts.
    signal = signal[..., None] if signal.ndim == 2 else signal
    n, step = signal.shape[1], frame_step.item()
    length = frame_length.item() if frame_length is not None else n if window is None else window.size
    if step < 1 or not 1 <= length <= n:
        raise ValueError(f"STFT: frames of {length} at steps of {step} do not fit into a signal of {n}")
    if window is not None and window.shape != (length,):
        raise ValueError(f"STFT: a window of shape {window.shape} must be as long as a frame, {length}")
    frames = gathered(widened(signal), vf.arange(0, n - length + 1, step)[:, None] + vf.arange(length), 1)
    if window is not None:
        # What a window leaks into other frequencies can round to zero in float32, and a vocoder's phase is then 0 / 0.
        frames = frames.astype(dtypes.FLOAT64, copy=False) * window[:, None]
    return _transform("STFT", frames, None, 2, inverse=False, onesided=bool(onesided)).astype(signal.dtype, copy=False)


def _cosine_window(weights: Sequence[float], size: Known, periodic: int, element_type: int) -> Array:
    """The sum over k of weights[k] * cos(2 pi k n / period)."""
    dtype, n = dtype_of(element_type), size.item()
    wide = dtypes.FLOAT64 if dtype == dtypes.FLOAT64 else dtypes.FLOAT32
    angles = vf.arange(n, dtype=wide) / (n if periodic else n - 1) * math.tau
    window = vf.full(n, weights[0], wide)
    for k, weight in enumerate(weights[1:], 1):
        window = window + weight * vf.cos(k * angles)
    return window.astype(dtype, copy=False)


def hann_window(size: Known, *, periodic: int = 1, output_datatype: ElementType = 1) -> Array:
    return _cosine_window((0.5, -0.5), size, periodic, output_datatype)


def blackman_window(size: Known, *, periodic: int = 1, output_datatype: ElementType = 1) -> Array:
    return _cosine_window((0.42, -0.5, 0.08), size, periodic, output_datatype)


def fixed_hamming_window(size: Known, *, periodic: int = 1, output_datatype: ElementType = 1) -> Array:
    return _cosine_window((25 / 46, -21 / 46), size, periodic, output_datatype)


def hamming_window(
    size: Known, *, alpha: float = 0.54, beta: float = 0.46, periodic: int = 1, output_datatype: ElementType = 1
) -> Array:
    return _cosine_window((alpha, -beta), size, periodic, output_datatype)


def mel_weight_matrix(
    bands: Known, dft_length: Known, sample_rate: Known, lowest_hz: Known, highest_hz: Known, *,
    output_datatype: ElementType = 1,
) -> Array:  # fmt: skip
    """A triangle for each band, with its corners on whole bins. In ONNX they stop short of `highest_hz`."""
    # Mels are a multiple of this logarithm, so even steps in one are even in the other.
    low, high = (math.log1p(edge.item() / 700) for edge in (lowest_hz, highest_hz))
    corners_hz = 700 * np.expm1(np.linspace(low, high, int(bands.item()) + 2, endpoint=False))
    corners_hz[0] = lowest_hz.item()
    dtype, length = dtype_of(output_datatype), int(dft_length.item())
    wide = dtypes.FLOAT64 if dtype == dtypes.FLOAT64 else dtypes.FLOAT32
    corners = vf.asarray(np.floor((length + 1) * corners_hz / int(sample_rate.item())), wide)
    peaks, bins = corners[1:-1], vf.arange(length // 2 + 1, dtype=wide)[:, None]
    reach = vf.maximum(vf.where(bins < peaks, peaks - corners[:-2], corners[2:] - peaks), 1)
    return (vf.maximum(reach - abs(bins - peaks), 0) / reach).astype(dtype, copy=False)


OPERATORS: Operators = {
    "BlackmanWindow": {17: blackman_window},
    "DFT": {17: dft_by_attribute, 20: dft},
    "HammingWindow": {17: fixed_hamming_window, 29: hamming_window},
    "HannWindow": {17: hann_window},
    "MelWeightMatrix": {17: mel_weight_matrix},
    "STFT": {17: stft},
}
