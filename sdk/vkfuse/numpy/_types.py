"""NumPy's classes, and its questions about types, where they have to know our arrays."""

import warnings
from collections.abc import Iterable
from types import MethodDescriptorType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vkfuse._array import Array, following_numpy
from vkfuse._client.replies import level_of_user
from vkfuse._conversion import with_numpys_dtypes
from vkfuse._core.basic_indexing import ShapeLike
from vkfuse._numpy.functions import call_function
from vkfuse._numpy.host import through_host
from vkfuse.numpy._calls import named_like
from vkfuse.numpy._iteration import nditer
from vkfuse.numpy._ufuncs import ufunc


class _ArrayType(type):
    """A class that derives from `ndarray` is an ordinary subclass of NumPy's, and its arrays live on the host."""

    def __instancecheck__(cls, instance: object) -> bool:
        if cls is not ndarray:
            return super().__instancecheck__(instance)
        return not instance.is_scalar if type(instance) is Array else issubclass(type(instance), np.ndarray)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, Array | np.ndarray) if cls is ndarray else super().__subclasscheck__(subclass)

    def __getattribute__(cls, name: str) -> Any:
        """`np.ndarray.flatten(x)` takes either kind of array."""
        found = super().__getattribute__(name)
        if type(found) is not MethodDescriptorType or name[0] == "_":
            return found
        return lambda x, *args, **kwargs: (getattr(Array, name) if type(x) is Array else found)(x, *args, **kwargs)

    def __eq__(cls, other: object) -> bool:
        return other is cls or (cls is ndarray and other in (Array, np.ndarray))

    def __hash__(cls) -> int:
        """So a table of types, such as `singledispatch` keeps, finds our arrays under `ndarray`."""
        return hash(Array) if cls is ndarray else type.__hash__(cls)


class ndarray(np.ndarray[Any, Any], metaclass=_ArrayType):
    """Its instances are vkfuse's arrays and NumPy's."""

    __module__ = "vkfuse.numpy"

    def __new__(
        cls, shape: ShapeLike, dtype: DTypeLike = float, buffer: Any = None, offset: int = 0,
        strides: Any = None, order: Any = None,
    ) -> Any:  # fmt: skip
        if cls is ndarray and buffer is None and strides is None:
            return following_numpy(with_numpys_dtypes(call_function, np.empty, (shape, dtype, order or "C"), {}))
        new: Any = np.ndarray.__new__
        return new(np.ndarray if cls is ndarray else cls, shape, dtype, buffer, offset, strides, order)


class vectorize(np.vectorize):
    """`numpy.vectorize`. It calls a Python function for each element, and so works on the host."""

    __module__ = "vkfuse.numpy"  # type: ignore[assignment]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return following_numpy(
            through_host(super().__call__, args, kwargs, lacking="numpy.vectorize", takes_masks=True)
        )


def _warn_of_traps(modes: Iterable[Any]) -> None:
    if any(each in ("raise", "call", "log") for each in modes):
        message = "vkfuse arrays give infinity and NaN without a floating-point error: test results with np.isfinite"
        warnings.warn(message, RuntimeWarning, stacklevel=level_of_user())


class errstate(np.errstate):
    """`numpy.errstate`, which holds only for work on the host."""

    __module__ = "vkfuse.numpy"

    def __init__(self, **modes: Any) -> None:
        super().__init__(**modes)
        _warn_of_traps(modes.values())


def _seterr(*args: Any, **modes: Any) -> Any:
    _warn_of_traps([*args, *modes.values()])
    return np.seterr(*args, **modes)


def _isscalar(element: Any) -> bool:
    return element.is_scalar if isinstance(element, Array) else np.isscalar(element)


def _frompyfunc(*args: Any, **kwargs: Any) -> ufunc:
    return ufunc(np.frompyfunc(*args, **kwargs))


NAMES: dict[str, Any] = {
    "ndarray": ndarray,
    "ufunc": ufunc,
    "vectorize": vectorize,
    "isscalar": named_like(np.isscalar, _isscalar, "vkfuse.numpy", "isscalar"),
    "frompyfunc": named_like(np.frompyfunc, _frompyfunc, "vkfuse.numpy", "frompyfunc"),
    "nditer": nditer,
    "errstate": errstate,
    "seterr": named_like(np.seterr, _seterr, "vkfuse.numpy", "seterr"),
    # The first needs no values. The second looks for names in the frame of its caller.
    "iterable": np.iterable,
    "bmat": np.bmat,
}
