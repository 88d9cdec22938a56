"""Checks a request against the model's inputs, and turns its values into arguments."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkfuse as vf
from vkfuse._conversion import on_host
from vkfuse.onnx._description import Input
from vkfuse.onnx._errors import InvalidArgument
from vkfuse.onnx._operators.declared import Declared
from vkfuse.onnx._operators.host import MAX_LIVE_SIZE
from vkfuse.onnx._operators.values import integers
from vkfuse.onnx._programs.arguments import Argument, Integers
from vkfuse_plan.dtypes import BOOL, supported


def _check_names(feed: Mapping[str, Any], inputs: Mapping[str, Input]) -> None:
    required = [name for name, each in inputs.items() if not (each.has_default or each.declared.is_optional)]
    unknown, missing = [x for x in feed if x not in inputs], [x for x in required if x not in feed]
    if unknown or missing:
        faults = [f"the model has no input {name!r}" for name in unknown]
        faults += [f"the input {name!r} is missing" for name in missing]
        raise InvalidArgument(f"{', and '.join(faults)}: it needs {required}")


def arguments_of(feed: Mapping[str, Any], inputs: Mapping[str, Input]) -> list[Argument]:
    """One for each input. Its name stands for its default."""
    if feed.keys() != inputs.keys():
        _check_names(feed, inputs)
    return [name if x.has_default and name not in feed else _fed(name, feed.get(name), x) for name, x in inputs.items()]


def _fed(name: str, given: Any, described: Input) -> Argument:
    declared = described.declared
    if given is None:
        if not declared.is_optional:
            raise InvalidArgument(f"the input {name!r} must be a {declared.text}, not None")
        return None
    if declared.is_sequence:
        if not isinstance(given, list | tuple):
            raise InvalidArgument(f"the input {name!r} is a sequence, so it must be a list, not {type(given).__name__}")
        return [vf.asarray(_tensor(name, each, declared._replace(shape=None))) for each in given]
    x = _tensor(name, given, declared)
    is_for_host = described.is_needed_on_host and x.dtype.kind in "biu" and x.ndim < 2 and x.size <= MAX_LIVE_SIZE
    return Integers(x.dtype.char, x.shape, integers(x)) if is_for_host and type(x) is np.ndarray else x


def _tensor(name: str, given: Any, declared: Declared) -> vf.Array | NDArray[Any]:
    dtype, shape = declared.dtype, declared.shape
    if type(given) is np.ndarray and given.dtype is dtype and dtype is not BOOL:  # a bool may need normalising
        x: Any = np.asarray(given, order="C")
    else:
        x = given if isinstance(given, vf.Array) else np.asarray(_numbers(name, given, declared), order="C")
        if dtype is not None and x.dtype != dtype:
            raise InvalidArgument(f"the input {name!r} must have the dtype {dtype}, not {x.dtype}: cast it with astype")
        x = x if isinstance(x, vf.Array) else np.asarray(x, wanted := supported(x.dtype)).view(wanted)
    if shape is not None and not _fits(x.shape, shape):
        raise InvalidArgument(f"the input {name!r} must have the shape {list(shape)}, not {list(x.shape)}")
    found: vf.Array | NDArray[Any] = x
    return found


@functools.lru_cache(maxsize=1024)
def _fits(shape: tuple[int, ...], declared: tuple[int | str | None, ...]) -> bool:
    if len(shape) != len(declared):
        return False
    return all(type(n) is not int or n == length for n, length in zip(declared, shape, strict=True))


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
