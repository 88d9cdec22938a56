"""Whether an operation on Python's numbers and small integers can be done in float32 where NumPy takes float64."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from vkfuse_plan import dtypes, ops
from vkfuse_plan.dtypes import DType

# No integer of 16 bits overflows, flushes or blurs in plain arithmetic with a number between these.
_ORDINARY = 1e-20, 1e4
_PLAIN = frozenset({"add", "subtract", "multiply", "divide"})


def suffices(name: str, *operands: DType | complex) -> bool:
    """An array is given by its dtype. `name` is an elementwise operation, or `where` without its condition."""
    numbers = [each for each in operands if not isinstance(each, np.dtype)]
    if name in _PLAIN and len(numbers) == 1 and _ORDINARY[0] < abs(numbers[0]) < _ORDINARY[1]:
        return True
    if name == ops.WHERE and len(sizes := {abs(each) for each in numbers} - {0}) == 1:
        return _ORDINARY[0] < min(sizes) < _ORDINARY[1] or _suffices(name, *operands)
    return _suffices(name, *operands)


@lru_cache(maxsize=1024, typed=True)
def _suffices(name: str, *operands: DType | complex) -> bool:
    """The values of an array are not known yet. Its first steps show blur, and values of all sizes overflow."""
    given = [each if isinstance(each, np.dtype | complex) else float(each) for each in operands]
    numbers = [each for each in given if not isinstance(each, np.dtype)]
    if not (dtypes.float32_holds(numbers) and all(map(dtypes.float32_holds, numbers))):
        return False
    if name not in ops.UFUNCS or name in ops.COMPARISONS or name == "nextafter":
        return True

    def results(samples: Callable[[DType], list[float]]) -> Any:
        with np.errstate(all="ignore"):
            return ops.UFUNCS[name].ufunc(*(samples(each) if isinstance(each, np.dtype) else each for each in given))

    return dtypes.float32_holds(results(_first_steps)) and dtypes.is_in_float32s_range(results(_all_sizes))


def _first_steps(dtype: DType) -> list[float]:
    return [0.0, 1.0] if dtype == dtypes.BOOL else [0.0, 1.0, 2.0]


def _all_sizes(dtype: DType) -> list[float]:
    least, most = (0, 1) if dtype == dtypes.BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return [float(min(max(sign << bits, least), most)) for bits in range(17) for sign in (-1, 1)]
