"""The supported dtypes, and where promotion differs from NumPy's."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import DTypeLike

DType: TypeAlias = np.dtype[Any]
DTypeName = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip
# A Python int, float or complex is "weak": its type stands in for a dtype and gives way to the arrays beside it.
OperandType: TypeAlias = DType | type

DTYPES: dict[DTypeName, DType] = {name: np.dtype(name) for name in get_args(DTypeName)}
NAMES: dict[DType, DTypeName] = {dtype: name for name, dtype in DTYPES.items()}

BOOL = DTYPES["bool"]
INT32 = DTYPES["int32"]
INT64 = DTYPES["int64"]
UINT32 = DTYPES["uint32"]
UINT64 = DTYPES["uint64"]
FLOAT16 = DTYPES["float16"]
FLOAT32 = DTYPES["float32"]
FLOAT64 = DTYPES["float64"]
COMPLEX64 = DTYPES["complex64"]
COMPLEX128 = DTYPES["complex128"]

DEFAULTS: dict[type, DType] = {bool: BOOL, int: INT64, float: FLOAT32, complex: COMPLEX64}


def supported(dtype: DTypeLike) -> DType:
    """The native-endian form of `dtype`; TypeError if vkfuse has no such dtype."""
    given = np.dtype(dtype)
    name = NAMES.get(given if given.isnative else given.newbyteorder("="))
    if name is None:
        raise TypeError(f"dtype {given} is not supported: vkfuse holds {', '.join(DTYPES)}")
    return DTYPES[name]


def prefers_float32(types: Iterable[OperandType]) -> bool:
    """Whether a floating result of these operands is float32: none is a float array or an integer past 16 bits."""
    return all(
        each is not complex if isinstance(each, type) else each.kind in "biu" and each.itemsize <= 2 for each in types
    )


@lru_cache(maxsize=None, typed=True)
def result_type(*types: OperandType) -> DType:
    """The dtype that holds all of `types`."""
    if all(isinstance(each, type) for each in types):
        return DEFAULTS[max((kind for kind in DEFAULTS if kind in types), key=list(DEFAULTS).index)]
    common = np.result_type(*(each(0) if isinstance(each, type) else each for each in types))
    return FLOAT32 if common.kind == "f" and prefers_float32(types) else common


def floating(dtype: DType) -> DType:
    """The dtype of a mean of `dtype`."""
    return dtype if dtype.kind in "fc" else FLOAT32 if dtype.itemsize <= 2 else FLOAT64


def working(dtype: DType) -> DType:
    """The dtype in which results of `dtype` are computed before they are rounded once."""
    return FLOAT32 if dtype == FLOAT16 else dtype
