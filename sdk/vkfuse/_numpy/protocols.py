"""The two methods through which NumPy hands us its calls."""

import sys
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from vkfuse._array import Array, extend_array, following_numpy
from vkfuse._conversion import as_numpy, with_numpys_dtypes
from vkfuse._core import callers
from vkfuse._core.to_host.foreign import has_own_ufuncs, is_pandas
from vkfuse._functions import namespace as xp
from vkfuse._numpy.functions import call_function
from vkfuse._numpy.ufuncs import call_ufunc

_MADE_LIKE = frozenset({np.empty_like, np.zeros_like, np.ones_like, np.full_like})
_ARITHMETIC = {np.add: xp.add, np.subtract: xp.subtract, np.multiply: xp.multiply, np.divide: xp.divide}
_NUMPYS_OWN = np.ndarray.__array_function__


@extend_array
class Protocols(Array):
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        is_scaling = type(inputs[0]) is np.float64 and inputs[-1] is self and type(self) is Array and not options
        if is_scaling and method == "__call__" and ufunc in _ARITHMETIC:  # as in `alpha * x`
            return _ARITHMETIC[ufunc](*inputs)
        outputs = options.get("out", ())
        if foreign := [each for each in (*inputs, *outputs) if has_own_ufuncs(each)]:
            if not all(map(is_pandas, foreign)):
                return NotImplemented
            # pandas would only defer back. With the values, it keeps its labels.
            if method != "at" and not any(isinstance(each, Array) for each in outputs):
                named = {name: as_numpy(each) for name, each in options.items()}
                return getattr(ufunc, method)(*map(as_numpy, inputs), **named)
        result = with_numpys_dtypes(call_ufunc, ufunc, method, inputs, options)
        return following_numpy(result) if self.follows_numpy and not outputs else result

    def __array_function__(
        self, function: Callable[..., Any], types: Collection[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if any(not issubclass(each, Array) and each.__array_function__ is not _NUMPYS_OWN for each in types):
            return NotImplemented  # another library's arrays, whose units or chunks we would drop
        if function in _MADE_LIKE and args and args[0] is self and callers.is_in(sys._getframe(1), "skimage."):
            # It makes its outputs so, and fills them in compiled loops.
            return function(np.empty(self.shape, self.dtype), *map(as_numpy, args[1:]), **kwargs)
        result = with_numpys_dtypes(call_function, function, args, kwargs)
        return following_numpy(result) if self.follows_numpy and "out" not in kwargs else result
