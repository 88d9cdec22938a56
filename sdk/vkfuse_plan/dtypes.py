"""The table of dtypes, and where promotion differs from NumPy's."""

import importlib
from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

DType: TypeAlias = np.dtype[Any]
DTypeName = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip
# A Python int, float or complex is "weak": its type stands in for a dtype and gives way to the arrays beside it.
OperandType: TypeAlias = DType | type


@dataclass(frozen=True, slots=True)
class Row:
    """What code needs to know of a dtype. How a shader holds it is in the GPU providers' `codegen/operations.py`."""

    # b, i, u, f or c: bool, signed, unsigned, real floating or complex.
    kind: str
    itemsize: int
    # For a narrow float: the dtype in which its results are computed before they are rounded once.
    computed_in: DTypeName | None = None
    # Whether the array API standard has it.
    is_standard: bool = True

    # The rest is for a dtype that NumPy lacks. This module has its scalar type and `finfo`, and is imported when the
    # dtype is first used.
    library: str = "numpy"
    # NumPy's dtype whose place it takes in promotion. The two together give the dtype that they are computed in.
    promotes_like: DTypeName | None = None
    # Its `DLDataTypeCode`.
    dlpack_code: int | None = None


ROWS: dict[DTypeName, Row] = {
    "bool": Row("b", 1),
    "int8": Row("i", 1),
    "int16": Row("i", 2),
    "int32": Row("i", 4),
    "int64": Row("i", 8),
    "uint8": Row("u", 1),
    "uint16": Row("u", 2),
    "uint32": Row("u", 4),
    "uint64": Row("u", 8),
    "float16": Row("f", 2, computed_in="float32", is_standard=False),
    "bfloat16": Row(
        "f", 2, computed_in="float32", is_standard=False,
        library="ml_dtypes", promotes_like="float16", dlpack_code=4,
    ),
    "float32": Row("f", 4),
    "float64": Row("f", 8),
    "complex64": Row("c", 8),
    "complex128": Row("c", 16),
}  # fmt: skip
# The dtypes that NumPy lacks. A plugin gets none of them unless it asks.
EXTRA: frozenset[DTypeName] = frozenset(name for name, row in ROWS.items() if row.library != "numpy")


@cache
def _extra_dtype(name: DTypeName) -> DType:
    dtype: DType = np.dtype(getattr(importlib.import_module(ROWS[name].library), name))
    return dtype


@lru_cache(maxsize=256)
def _extra_name(dtype: DType) -> DTypeName | None:
    return next((name for name in EXTRA if name == dtype.name and _extra_dtype(name) == dtype), None)


class _Dtypes(dict[DTypeName, DType]):
    def __missing__(self, name: DTypeName) -> DType:
        return _extra_dtype(name)


class _Names(dict[DType, DTypeName]):
    def __missing__(self, dtype: DType) -> DTypeName:
        if (name := _extra_name(dtype)) is None:
            raise KeyError(dtype)
        return name


# Both answer a subscript for every row, but list only NumPy's own dtypes.
DTYPES: dict[DTypeName, DType] = _Dtypes({name: np.dtype(name) for name in ROWS if name not in EXTRA})
NAMES: dict[DType, DTypeName] = _Names({dtype: name for name, dtype in DTYPES.items()})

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

NARROWED = {FLOAT64: FLOAT32, COMPLEX128: COMPLEX64}
WIDENED = {narrow: wide for wide, narrow in NARROWED.items()}

# True while one of NumPy's own functions is being answered, which gives NumPy's dtypes and never prefers float32.
follows_numpy: ContextVar[bool] = ContextVar("follows_numpy", default=False)

_SMALLEST_NORMAL, _LARGEST = float(np.finfo(FLOAT32).smallest_normal), float(np.finfo(FLOAT32).max)
_BLUR_OF_SPREAD = 1e-3


class _Kinds(dict[DType, str]):
    def __missing__(self, dtype: DType) -> str:
        name = _extra_name(dtype if dtype.isnative else dtype.newbyteorder("="))
        return dtype.kind if name is None else ROWS[name].kind


# A row's `kind`, and NumPy's letter for a dtype that has no row. It is a bare lookup because recording asks often.
kind_of: Callable[[DType], str] = _Kinds({dtype: ROWS[name].kind for dtype, name in NAMES.items()}).__getitem__


def is_supported(dtype: DType) -> bool:
    return dtype in NAMES or _extra_name(dtype) is not None


def is_narrow(dtype: DType) -> bool:
    """Whether it is a float that is computed in a wider one."""
    return ROWS[NAMES[dtype]].computed_in is not None


@lru_cache(maxsize=256)
def finfo_of(dtype: DType) -> "np.finfo[Any]":
    """The limits of a floating dtype, or of the parts of a complex one."""
    limits: np.finfo[Any] = importlib.import_module(ROWS[NAMES[dtype]].library).finfo(dtype)
    return limits


def squares_may_leave(dtype: DType, wide: DType) -> bool:
    """Whether the square of a float of `dtype` may overflow or flush to zero in `wide`."""
    return 2 * finfo_of(dtype).maxexp > finfo_of(wide).maxexp


@lru_cache(maxsize=256)
def _supported(given: DType) -> DType:
    if not is_supported(native := given if given.isnative else given.newbyteorder("=")):
        raise TypeError(f"dtype {given} is not supported: vkfuse holds {', '.join(ROWS)}")
    return DTYPES[NAMES[native]]


def as_dtype(dtype: DTypeLike) -> DType:
    """`np.dtype`, which does not know the name of an extra dtype until its library has been imported."""
    return DTYPES[dtype] if type(dtype) is str and dtype in EXTRA else np.dtype(dtype)


def supported(dtype: DTypeLike) -> DType:
    """The native-endian form of `dtype`; TypeError if vkfuse has no such dtype."""
    return _supported(as_dtype(dtype))


def as_bytes(scalars: Iterable[Any]) -> list[bytes]:
    """Those of each of NumPy's scalars. `tobytes` makes an array first, and takes five times as long."""
    return [b"".join((each,)) for each in scalars]


def _holds_alone(number: float) -> bool:
    """A lone number has no spread, and must keep its digits before the point, unless it is as round as 2.5e12."""
    size = abs(number)
    if size < 2.0**24:
        return size >= _SMALLEST_NORMAL or size == 0
    if size < 2.0**53:
        return abs(float(np.float32(number)) - number) < 1 or float(f"{number:.1e}") == number
    return not _LARGEST < size < np.inf


def is_in_float32s_range(values: ArrayLike) -> bool:
    """Whether none would overflow or flush to zero."""
    sizes = np.abs(values)
    return not np.any(((sizes > 0) & (sizes < _SMALLEST_NORMAL)) | ((sizes > _LARGEST) & (sizes < np.inf)))


def _is_ordinary(values: NDArray[np.float64]) -> bool:
    """A quick test that most data passes: one value, or of modest size and spread far wider than its blur."""
    least, most = float(values.min()), float(values.max())
    if least == most:
        return _holds_alone(least)
    size = max(-least, most)
    if not (size < 2.0**24 and size * 2.0**-24 < _BLUR_OF_SPREAD * (most - least)):
        return False
    return least >= _SMALLEST_NORMAL or np.count_nonzero(np.abs(values) >= _SMALLEST_NORMAL) == np.count_nonzero(values)


def _holds_lines(table: NDArray[Any]) -> bool:
    """Timestamps in one column have a spread of their own. Only lost whole digits count, or chance would decide."""
    known = np.where(np.isfinite(table), table, np.nan)
    blur = np.abs(known.astype(FLOAT32) - known)
    for axis in range(known.ndim):
        worst, spread = np.fmax.reduce(blur, axis), np.fmax.reduce(known, axis) - np.fmin.reduce(known, axis)
        if np.any((worst >= 1) & (spread > 0) & (worst > _BLUR_OF_SPREAD * spread)):
            return False
    return True


def float32_holds(values: ArrayLike) -> bool:
    """Whether none would overflow, flush to zero, or be blurred by more than a thousandth of their spread."""
    if type(values) is float:
        return _holds_alone(values)
    given = np.asarray(values)
    if given.dtype == FLOAT64 and given.size and _is_ordinary(given):
        return True
    finite = given[np.isfinite(given)].astype(np.result_type(given, FLOAT64), copy=False)
    parts = (finite.real, finite.imag) if kind_of(finite.dtype) == "c" else (finite,)
    if not finite.size or not is_in_float32s_range(finite):
        return not finite.size
    if not (spread := max(map(np.ptp, parts))):
        return all(_holds_alone(float(part[0])) for part in parts)
    blur = np.abs(finite.astype(NARROWED[finite.dtype]) - finite).max()
    return bool(blur <= _BLUR_OF_SPREAD * spread) and (blur < 1 or given.ndim < 2 or _holds_lines(given.real))


def for_python_floats(values: ArrayLike) -> DType:
    """The dtype of Python's floats or complex numbers where the user gave none."""
    wide = FLOAT64 if type(values) is float or not np.iscomplexobj(values) else COMPLEX128
    return wide if follows_numpy.get() or not float32_holds(values) else NARROWED[wide]


def is_small_integer(dtype: DType) -> bool:
    """Whether float32 holds each of its values exactly. bool counts."""
    return kind_of(dtype) in "biu" and dtype.itemsize <= 2


def prefers_float32(types: Iterable[OperandType]) -> bool:
    """Whether no operand sets the width of a floating result: all are Python's numbers or small integers."""
    return all(isinstance(each, type) or is_small_integer(each) for each in types)


def preferred(numpys: DType, types: Collection[OperandType]) -> DType:
    """Our dtype for a result of these operands to which NumPy gives `numpys`."""
    if kind_of(numpys) == "f" and prefers_float32(types):
        return FLOAT32
    return COMPLEX64 if kind_of(numpys) == "c" and all(isinstance(each, type) for each in types) else numpys


def stand_ins(types: Sequence[OperandType]) -> tuple[tuple[OperandType, ...], dict[DType, DType]]:
    """`types` as NumPy can promote them, and the extra dtypes that some in its answer then stand for."""
    found, stands_for = list(types), {}
    for place, each in enumerate(types):
        if not isinstance(each, type) and (name := _extra_name(each)) and (like := ROWS[name].promotes_like):
            if DTYPES[like] in types:
                found[place] = working(each)
            else:
                found[place], stands_for[DTYPES[like]] = DTYPES[like], each
    return tuple(found), stands_for


@lru_cache(maxsize=None, typed=True)
def promotions(*types: OperandType) -> tuple[DType, DType]:
    """The dtype that holds all of `types`: ours, and NumPy's."""
    given, stands_for = stand_ins(types)
    numpys = supported(np.result_type(*(each(0) if isinstance(each, type) else each for each in given)))
    numpys = stands_for.get(numpys, numpys)
    return preferred(numpys, types), numpys


def result_type(*types: OperandType) -> DType:
    return promotions(*types)[follows_numpy.get()]


def floating(dtype: DType) -> DType:
    """The dtype of a mean of `dtype`."""
    return dtype if kind_of(dtype) in "fc" else result_type(dtype, float)


def usual(dtype: DType) -> DType:
    """`dtype` if NumPy has it, or else NumPy's that holds its values: for code that knows no extra dtype."""
    return dtype if dtype in NAMES else working(dtype)


def working_name(name: DTypeName) -> DTypeName:
    return ROWS[name].computed_in or name


@lru_cache(maxsize=256)
def working(dtype: DType) -> DType:
    """The dtype in which results of `dtype` are computed before they are rounded once."""
    return DTYPES[working_name(NAMES[dtype])] if is_supported(dtype) else dtype
