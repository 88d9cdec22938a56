"""The demo's input: stacks of grey images, shaped (images, height, width), from files or made up."""

import sys
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence, UnidentifiedImageError

from vkfuse_plan.errors import Error

Values: TypeAlias = NDArray[Any]

PATCH = 8
_DEEP_MODES = ("I", "F")  # "I;16" and its like too
_LUMA = np.array([0.299, 0.587, 0.114])
_MAX_CHANNELS = 4
# Sums of the squares of anything larger overflow float32.
_MAX_MAGNITUDE = 1e12


class BadInput(Error):
    """The message names the file, if it is one file's fault, and the cause."""


def shown(path: Path) -> str:
    """The name as text that any terminal can print and none would obey."""
    name = str(path) if str(path).isprintable() else repr(str(path))
    encoding = sys.stdout.encoding or "ascii"
    return name.encode(encoding, "backslashreplace").decode(encoding)


def synthetic(count: int = 8, height: int = 240, width: int = 320) -> Values:
    """Seeded noise whose spectrum falls off as a photograph's does."""
    noise = np.random.default_rng(0).standard_normal((count, height, width))
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    fields = np.fft.irfft2(np.fft.rfft2(noise) / (frequency + 0.01) ** 1.3, (height, width))
    return np.asarray(np.clip(128 + 40 * fields / fields.std(), 0, 255), np.uint8)


def _grey(frame: Image.Image) -> Values:
    if frame.mode.startswith(_DEEP_MODES):
        return np.asarray(frame)
    if frame.mode == "LAB":
        return np.asarray(frame.getchannel("L"))
    return np.asarray((frame.convert("RGBA") if frame.mode == "P" else frame).convert("L"))


def _from_array(array: Values) -> Values:
    """A short last axis holds grey or RGB, with or without alpha. Other leading axes count images."""
    if array.dtype.kind not in "buif":
        raise ValueError(f"it holds {array.dtype}, not real numbers")
    if not 2 <= array.ndim <= 4:
        raise ValueError(f"its shape is {array.shape}, but images have 2 to 4 dimensions")
    if array.size == 0:
        raise ValueError(f"its shape is {array.shape}, which holds no pixels")
    if array.ndim > 2 and array.shape[-1] <= _MAX_CHANNELS:
        array = array[..., :3] @ _LUMA if array.shape[-1] >= 3 else array[..., 0]
    return array.reshape(-1, *array.shape[-2:])


def _checked(stack: Values) -> Values:
    _, height, width = stack.shape
    if min(height, width) < PATCH:
        raise ValueError(f"at {width}x{height} pixels it is smaller than one {PATCH}x{PATCH} patch")
    if not np.isfinite(stack).all():
        raise ValueError("it holds NaN or infinity")
    if max(float(stack.max()), -float(stack.min())) > _MAX_MAGNITUDE:
        raise ValueError(f"it holds values beyond {_MAX_MAGNITUDE:g}, whose variance may not fit in float32")
    return np.ascontiguousarray(stack, np.uint8 if stack.dtype == np.uint8 else np.float32)


def load(path: Path) -> list[Values]:
    """One stack for a .npy file, and one for each frame of a picture: uint8 as it is, and all else as float32."""
    try:
        with path.open("rb") as file:
            if file.peek().startswith(np.lib.format.MAGIC_PREFIX):
                return [_checked(_from_array(np.load(file)))]
            with Image.open(file) as picture:
                return [_checked(_grey(frame)[None]) for frame in ImageSequence.Iterator(picture)]
    except UnidentifiedImageError:
        cause = "it is neither a .npy file nor a picture in a format that Pillow reads"
    except Exception as error:  # noqa: BLE001 - decoders raise many kinds for a damaged file
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    raise BadInput(f"cannot use {shown(path)}: {cause}")


def patches(stack: Values) -> Values:
    """One row for each whole patch."""
    count, rows, columns = len(stack), stack.shape[1] // PATCH, stack.shape[2] // PATCH
    tiles = stack[:, : rows * PATCH, : columns * PATCH].reshape(count, rows, PATCH, columns, PATCH)
    return tiles.swapaxes(2, 3).reshape(-1, PATCH * PATCH)
