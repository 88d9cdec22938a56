"""The methods of NumPy's arrays. Most are NumPy's function of the same name, with the array first."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from numpy.typing import DTypeLike

import vkfuse as vf

if TYPE_CHECKING:
    from vkfuse._array import Array, Like

Casting = Literal["no", "equiv", "safe", "same_kind", "unsafe"]

_REDUCTIONS = ("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all")
_USUAL = frozenset({"axis", "keepdims"})
# How many arguments after the array mean the same in NumPy's method and in our function.
_ALIKE = {"dot": 1, "clip": 2, "round": 1, "cumsum": 1, "cumprod": 1, "swapaxes": 2, "squeeze": 1, "repeat": 2}


def _method(name: str) -> Callable[..., "Array"]:
    function, alike_count = getattr(np, name), 1 if name in _REDUCTIONS else _ALIKE.get(name, 0)
    usual = _USUAL if name in _REDUCTIONS else frozenset()

    def method(self: "Array", *args: Any, **kwargs: Any) -> Any:
        if len(args) <= alike_count and usual.issuperset(kwargs):  # these need no translating
            return vf.__dict__[name](self, *args, **kwargs)
        return vf._numpy.call_function(function, (self, *args), kwargs)

    method.__name__ = name
    method.__doc__ = f"`numpy.{name}` of this array."
    return method


class Flat:
    """`x.flat`: the elements in C order, to read and write by their position."""

    def __init__(self, base: "Array") -> None:
        self.base = base

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator["Array"]:
        return (self[position] for position in range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        return self.base.flatten().__array__(dtype, copy)

    def __eq__(self, other: Any) -> "Array":  # type: ignore[override]
        return vf.equal(self.base.flatten(), other)

    def __ne__(self, other: Any) -> "Array":  # type: ignore[override]
        return vf.not_equal(self.base.flatten(), other)

    def __getitem__(self, key: Any) -> "Array":
        return self.base.flatten()[key]

    def __setitem__(self, key: Any, value: "Like") -> None:
        """As in NumPy, the values are repeated or cut to the number of places."""
        flat, values = self.base.flatten(), vf._conversion.storable(value, self.base.dtype).astype(self.base.dtype)
        if values.size:
            flat[key] = values.reshape(()) if values.size == 1 else vf.resize(values, flat[key].shape)
            self.base[...] = flat.reshape(self.base.shape)


class Methods:
    __slots__ = ()

    sum, prod, mean, var, std, min, max, argmin, argmax, any, all = map(_method, _REDUCTIONS)
    cumsum, cumprod, clip, round, dot, trace = map(_method, ("cumsum", "cumprod", "clip", "round", "dot", "trace"))
    ravel, swapaxes, squeeze, diagonal, repeat = map(_method, ("ravel", "swapaxes", "squeeze", "diagonal", "repeat"))
    take, argsort, argpartition, searchsorted = map(_method, ("take", "argsort", "argpartition", "searchsorted"))

    @property
    def _self(self) -> "Array":
        return cast("Array", self)

    @property
    def flat(self) -> Flat:
        return Flat(self._self)

    @flat.setter
    def flat(self, value: "Like") -> None:
        self.flat[:] = value

    def astype(
        self, dtype: DTypeLike, order: str = "K", casting: Casting = "unsafe", subok: bool = True, copy: bool = True
    ) -> "Array":
        if casting != "unsafe" and not np.can_cast(self._self.dtype, dtype, casting):
            raise TypeError(f"astype: cannot cast from {self._self.dtype} to {np.dtype(dtype)} by the rule {casting!r}")
        if order != "K":
            return vf.asarray(self._self, dtype, order, copy=copy or None)
        return vf.astype(self._self, dtype, copy=copy)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> "Array":
        return vf.reshape(self._self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def flatten(self, order: str = "C") -> "Array":
        return vf.ravel(self._self, order).copy()

    def transpose(self, *axes: Any) -> "Array":
        return vf.transpose(self._self, axes[0] if len(axes) == 1 else axes or None)

    def view(self, dtype: DTypeLike | None = None) -> "Array":
        """Another array over the same elements."""
        if dtype is not None and np.dtype(dtype) != self._self.dtype:
            raise TypeError(f"view: cannot read {self._self.dtype} bytes as {np.dtype(dtype)}: use x.numpy().view()")
        return self._self[...]

    def conj(self) -> "Array":
        return vf.conj(self._self) if self._self.dtype.kind == "c" else self._self

    conjugate = conj

    def nonzero(self) -> tuple["Array", ...]:
        return vf.nonzero(self._self)

    def compress(self, condition: Any, axis: int | None = None) -> "Array":
        return cast("Array", np.compress(condition, self._self, axis))

    def choose(self, choices: Any, **options: Any) -> "Array":
        return cast("Array", np.choose(self._self, choices, **options))

    def fill(self, value: "Like") -> None:
        self._self[...] = vf._conversion.storable(value, self._self.dtype).reshape(())

    def put(self, indices: Any, values: "Like", mode: Literal["raise", "wrap", "clip"] = "raise") -> None:
        vf.put(self._self, indices, values, mode)

    def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        """In place. Every kind of sort is stable here."""
        self._self[...] = vf.sort(self._self, axis)

    def partition(self, kth: Any, axis: int = -1) -> None:
        self._self[...] = vf.partition(self._self, kth, axis)
