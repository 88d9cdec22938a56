"""The methods that hand an array's values to the host: as NumPy's arrays, DLPack, Python's numbers, bytes and text."""

import math
import operator
import sys
from collections.abc import Coroutine
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vkfuse._client.waiting import checked_timeout
from vkfuse._core import callers, memory_order
from vkfuse._core.array_base import ArrayBase
from vkfuse._core.device import DLPACK_HOST
from vkfuse._core.reading import read, read_async
from vkfuse._core.tape import tapes
from vkfuse._core.to_host import dlpack, foreign, printing
from vkfuse._core.to_host.host_reads import refuse_read
from vkfuse_plan.dtypes import kind_of


class Exports(ArrayBase):
    __slots__ = ()

    def _check_read(self, out: NDArray[Any] | None) -> None:
        refuse_read(self.node, "a copy on the host, as by np.asarray(x) or x.numpy(),")
        if out is not None and not (
            (out.shape, out.dtype) == (self.shape, self.dtype) and out.flags.c_contiguous and out.flags.writeable
        ):
            raise ValueError(f"numpy: out must be a writable, C-contiguous {self.dtype} array of shape {self.shape}")

    def numpy(self, out: NDArray[Any] | None = None, *, timeout_s: float | None = None) -> NDArray[Any]:
        """Wait for the values and copy them into a new NumPy array, or into `out`.

        Raises TimeoutError if they have not been computed within `timeout_s`. The work goes on, for a later call.
        """
        self._check_read(out)
        return read(self, out, checked_timeout("numpy", timeout_s))

    def numpy_async(self, out: NDArray[Any] | None = None) -> Coroutine[Any, Any, NDArray[Any]]:
        """`numpy` for asyncio. If it is cancelled the work goes on, for a later call."""
        self._check_read(out)
        return read_async(self, out)

    # pandas takes masks, keys and columns only from arrays that it knows. This is how it knows a wrapper of NumPy's.
    _typ = "npy_extension"

    def to_numpy(self, dtype: DTypeLike | None = None, copy: bool = False, na_value: Any = math.nan) -> NDArray[Any]:
        """`np.asarray` as pandas and xarray call it, with `na_value` for NaN. pandas keeps the copy as a column."""
        values = self.__array__(copy=copy or callers.is_in(sys._getframe(1), "pandas.") or None)
        if na_value is not math.nan and kind_of(self.dtype) in "fc":
            values = np.where(np.isnan(values), na_value, values)
        return np.asarray(values, dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """Read-only where NumPy's own array would have been shared, since no write to the copy can reach this one."""
        if copy is False:
            raise ValueError("a vkfuse array lives in the daemon: reading it always copies")
        values = self.numpy()
        if dtype is not None and np.dtype(dtype) != self.dtype:
            return values.astype(dtype)
        if callers.transforms_in_place(self, caller := sys._getframe(1)):
            raise ValueError(
                "scikit-learn's copy=False cannot write into a vkfuse array, which is read-only to NumPy: pass "
                "x.numpy(), or leave copy=False out and assign the result, as in x[...] = result"
            )
        if callers.applies_strides(caller) and not self._is_all_of_its_memory():
            raise ValueError(
                "NumPy's as_strided would apply the strides of this view to a copy in C order: import it from "
                "vkfuse.numpy.lib.stride_tricks"
            )
        is_own = copy or self.is_scalar or callers.needs_writable(caller)
        is_own = is_own or (self.follows_numpy and callers.is_in(caller, "numpy.ma."))
        return values if is_own else foreign.stand_in(self, values)

    def _is_all_of_its_memory(self) -> bool:
        return self.element_strides is None and (self.alias is None or math.prod(self.alias.family.shape) == self.size)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """For Pillow, which given strides asks for `tobytes()`. Others would take it for memory that they share."""
        if not callers.is_in(sys._getframe(1), "PIL.Image."):
            raise AttributeError("a vkfuse array has no __array_interface__: pass x.numpy()")
        return {"shape": self.shape, "typestr": self.dtype.str, "strides": (), "version": 3}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for it, which is all that some functions do before they ignore an output.

        A scalar from `vkfuse.numpy` is also one of NumPy's, and so may be a float or a number.
        """
        caller = sys._getframe(1)
        if self.is_scalar:
            is_integer = kind_of(self.dtype) in "iu"
            if callers.wants_numpys_scalar(caller, follows_numpy=self.follows_numpy, is_integer=is_integer):
                return self.dtype.type
        elif self.follows_numpy and self.ndim == 1 and callers.is_grid_of_parameters(caller):
            return np.ndarray
        if callers.is_ndimages_output(self, caller):
            raise ValueError(
                "scipy.ndimage cannot write into a vkfuse array, which is read-only to NumPy: pass NumPy's arrays, "
                "or leave the output out and assign the result, as in x[...] = result"
            )
        return type(self)

    def __dlpack__(
        self, /, *, stream: None = None, max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None, copy: bool | None = None,
    ) -> Any:  # fmt: skip
        """A copy of the values in host memory."""
        if copy is False:
            raise BufferError("a vkfuse array lives in the daemon: exporting it always copies")
        # Before version 1, DLPack cannot say that an array is read-only.
        values = self.__array__(copy=True if copy or max_version is None or max_version < (1, 0) else None)
        return dlpack.exported(values, stream=stream, max_version=max_version, dl_device=dl_device)

    def __dlpack_device__(self, /) -> tuple[int, int]:
        return DLPACK_HOST

    def _only_element(self, error: type[Exception]) -> Any:
        if self.size != 1:
            raise error(f"an array of shape {self.shape} is not one number: reduce it first, as with any() or sum()")
        return read(self).item()

    def _number(self, error: type[Exception]) -> Any:
        refuse_read(self.node, "a Python number, as by float(x), math.exp(x) or x.item(),")
        return self._only_element(error)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def tobytes(self, order: str = "C") -> bytes:
        is_fortran = memory_order.letter("tobytes", order, self) == "F"
        return self.numpy().tobytes("F" if is_fortran else "C")

    def __bool__(self) -> bool:
        return bool(self._only_element(ValueError))

    def __int__(self) -> int:
        return int(self._only_element(TypeError))

    def __float__(self) -> float:
        is_text = tapes and callers.is_formatting(sys._getframe(1))
        return float(self._only_element(TypeError) if is_text else self._number(TypeError))

    def __trunc__(self) -> int:
        return int(self)

    def __floor__(self) -> int:
        return math.floor(cast(float, self._only_element(TypeError)))

    def __ceil__(self) -> int:
        return math.ceil(cast(float, self._only_element(TypeError)))

    def __complex__(self) -> complex:
        return complex(self._number(TypeError))

    def __bytes__(self) -> bytes:
        return bytes(self.numpy())

    def __index__(self) -> int:
        if self.shape or kind_of(self.dtype) not in "iu":
            callers.note_refused_index(self, sys._getframe(1))
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self._number(ValueError))

    def __repr__(self) -> str:
        return printing.as_repr(self)

    def __str__(self) -> str:
        return printing.as_str(self)

    def __format__(self, spec: str) -> str:
        return format(read(self), spec) if spec else str(self)

    def __hash__(self) -> int:
        if not self.is_scalar:
            raise TypeError(f"an array of shape {self.shape} is not hashable")
        return hash(self._only_element(TypeError))
