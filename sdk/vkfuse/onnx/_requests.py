"""Checks a request against the model's inputs, and turns its values into those that steps take."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

import vkfuse as vf
from vkfuse._conversion import on_host
from vkfuse.onnx._errors import InvalidArgument
from vkfuse.onnx._operators.declared import Declared
from vkfuse.onnx._operators.host import MAX_LIVE_SIZE, Host, Value


def check_names(feed: Mapping[str, Any], inputs: Collection[str], required: Collection[str]) -> None:
    unknown, missing = [x for x in feed if x not in inputs], [x for x in required if x not in feed]
    if unknown or missing:
        faults = [f"the model has no input {name!r}" for name in unknown]
        faults += [f"the input {name!r} is missing" for name in missing]
        raise InvalidArgument(f"{', and '.join(faults)}: it needs {list(required)}")


def fed(name: str, given: Any, declared: Declared, *, is_needed_on_host: bool) -> Value:
    if given is None:
        if not declared.is_optional:
            raise InvalidArgument(f"the input {name!r} must be a {declared.text}, not None")
        return None
    if declared.is_sequence:
        if not isinstance(given, list | tuple):
            raise InvalidArgument(f"the input {name!r} is a sequence, so it must be a list, not {type(given).__name__}")
        return [vf.asarray(_tensor(name, each, declared._replace(shape=None))) for each in given]
    x = _tensor(name, given, declared)
    if is_needed_on_host and type(x) is np.ndarray and x.dtype.kind in "biu" and x.ndim < 2 and x.size <= MAX_LIVE_SIZE:
        return Host(x.copy(), x.dtype)
    return vf.asarray(x)


def _tensor(name: str, given: Any, declared: Declared) -> Any:
    x = given if isinstance(given, vf.Array) else np.asarray(_numbers(name, given, declared), order="C")
    if declared.dtype is not None and x.dtype != declared.dtype:
        raise InvalidArgument(
            f"the input {name!r} must have the dtype {declared.dtype}, not {x.dtype}: cast it with astype"
        )
    if (shape := declared.shape) is not None and (
        len(shape) != x.ndim or any(type(n) is int and n != length for n, length in zip(shape, x.shape, strict=True))
    ):
        raise InvalidArgument(f"the input {name!r} must have the shape {list(shape)}, not {list(x.shape)}")
    return x


def _numbers(name: str, given: Any, declared: Declared) -> Any:
    """Python's numbers have no dtype, so they take the input's if they are of its kind."""
    try:
        values = on_host(given.numpy() if type(given).__name__ == "OrtValue" else given)
        if isinstance(given, list | tuple | int | float) and not isinstance(given, np.generic):
            is_lossy = values.size and values.dtype.kind == "f" and declared.dtype and declared.dtype.kind in "biu"
            return values if is_lossy else np.asarray(given, declared.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgument(f"the input {name!r} must be a {declared.text}: {error}") from None
    return values
