"""What the array API standard lets a program ask about dtypes and about the library."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from vkfuse._array import Array, Casting
from vkfuse._core.device import DEVICE, check_device
from vkfuse_plan import dtypes, graph
from vkfuse_plan.dtypes import BOOL, COMPLEX64, DTYPES, EXTRA, FLOAT32, INT64, ROWS, DType, OperandType, supported
from vkfuse_plan.limits import MAX_RANK

Kind: TypeAlias = DTypeLike | tuple[DTypeLike, ...]


def _dtype(x: Array | DTypeLike) -> DType:
    return supported(x.dtype if isinstance(x, Array | np.ndarray | np.generic) else x)


@dataclass(frozen=True)
class FloatInfo:
    """NumPy's `finfo` in Python numbers, which do not widen the arrays that they meet."""

    dtype: DType
    bits: int
    precision: int
    eps: float
    min: float
    max: float
    smallest_normal: float
    smallest_subnormal: float
    resolution: float

    @property
    def tiny(self) -> float:
        return self.smallest_normal


def finfo(type: Array | DTypeLike, /) -> FloatInfo:
    info = dtypes.finfo_of(_dtype(type))
    limits = (info.eps, info.min, info.max, info.smallest_normal, info.smallest_subnormal, info.resolution)
    return FloatInfo(info.dtype, info.bits, int(info.precision), *map(float, limits))


def iinfo(type: Array | DTypeLike, /) -> "np.iinfo[Any]":
    return np.iinfo(_dtype(type))


def _is_extra(dtype: object) -> bool:
    """Whether it is a dtype that `np.isdtype` refuses, or the type of its scalars."""
    return getattr(getattr(dtype, "type", dtype), "__name__", None) in EXTRA


def isdtype(dtype: DType, kind: Kind) -> bool:
    if isinstance(kind, tuple):
        return any([isdtype(dtype, each) for each in kind])  # noqa: C419 - a wrong kind raises wherever it stands
    if not (_is_extra(dtype) or _is_extra(kind)):
        return np.isdtype(dtype, kind)
    if isinstance(kind, str):
        return np.isdtype(np.dtype(dtypes.stand_ins([supported(dtype)])[0][0]), kind)
    return bool(np.dtype(dtype) == kind)


def can_cast(from_: Array | DTypeLike, to: DTypeLike, /, casting: Casting = "safe") -> bool:
    return np.can_cast(_dtype(from_), dtypes.as_dtype(to), casting)


def result_type(*arrays_and_dtypes: Array | DTypeLike | complex) -> DType:
    def type_of(each: Any) -> OperandType:
        if isinstance(each, Array):
            return graph.type_of(each.as_operand())  # a live float is weak
        return BOOL if type(each) is bool else type(each) if type(each) in (int, float, complex) else _dtype(each)

    if not arrays_and_dtypes:
        raise ValueError("result_type: needs at least one array or dtype")
    return dtypes.result_type(*map(type_of, arrays_and_dtypes))


class NamespaceInfo:
    def capabilities(self) -> dict[str, bool | int]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        return DEVICE

    def devices(self) -> tuple[str, ...]:
        return (DEVICE,)

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        check_device(device)
        return {"real floating": FLOAT32, "complex floating": COMPLEX64, "integral": INT64, "indexing": INT64}

    def dtypes(self, *, device: str | None = None, kind: Kind | None = None) -> dict[str, DType]:
        """The standard's dtypes."""
        check_device(device)
        standard = {name: dtype for name, dtype in DTYPES.items() if ROWS[name].is_standard}
        return {name: dtype for name, dtype in standard.items() if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    return NamespaceInfo()
