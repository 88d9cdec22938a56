"""NumPy's classes, and its questions about types, where they have to know our arrays."""

from types import MethodDescriptorType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vkfuse._array import Array, following_numpy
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

    __hash__ = type.__hash__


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
    # The first needs no values. The second looks for names in the frame of its caller.
    "iterable": np.iterable,
    "bmat": np.bmat,
}
