"""The methods of NumPy's arrays. Most are NumPy's function of the same name, with the array first."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import DTypeLike

from vkfuse._array import Array, Casting, Like, extend_array, following_numpy, mutable, pickled
from vkfuse._conversion import storable, with_numpys_dtypes
from vkfuse._core import memory_order
from vkfuse._functions import namespace as xp
from vkfuse._numpy.functions import call_function
from vkfuse_plan.dtypes import as_dtype, is_supported, kind_of

_REDUCTIONS = ("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all")
_USUAL = frozenset({"axis", "keepdims"})
# How many arguments after the array mean the same in NumPy's method and in our function.
_ALIKE = {"dot": 1, "clip": 2, "round": 1, "cumsum": 1, "cumprod": 1, "swapaxes": 2, "squeeze": 1, "repeat": 2}


def _method(name: str) -> Callable[..., Array]:
    function, alike_count = getattr(np, name), 1 if name in _REDUCTIONS else _ALIKE.get(name, 0)
    ours, usual = getattr(xp, name), _USUAL if name in _REDUCTIONS else frozenset()

    def call(self: Array, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) <= alike_count and usual.issuperset(kwargs):  # these need no translating
            return ours(self, *args, **kwargs)
        return call_function(function, (self, *args), kwargs)

    def method(self: Array, *args: Any, **kwargs: Any) -> Any:
        if self.follows_numpy:
            return following_numpy(with_numpys_dtypes(call, self, args, kwargs))
        return call(self, args, kwargs)

    method.__name__ = name
    method.__doc__ = f"`numpy.{name}` of this array."
    return method


class Flat:
    """`x.flat`: the elements in C order, to read and write by their position."""

    def __init__(self, base: Array) -> None:
        self.base = base

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Array]:
        return (self[position] for position in range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        return self.base.flatten().__array__(dtype, copy)

    def __eq__(self, other: Any) -> Array:  # type: ignore[override]
        return xp.equal(self.base.flatten(), other)

    def __ne__(self, other: Any) -> Array:  # type: ignore[override]
        return xp.not_equal(self.base.flatten(), other)

    def __getitem__(self, key: Any) -> Array:
        return self.base.flatten()[key]

    def __setitem__(self, key: Any, value: Like) -> None:
        """As in NumPy, the values are repeated or cut to the number of places."""
        flat, values = self.base.flatten(), storable(value, self.base.dtype).astype(self.base.dtype)
        if values.size:
            flat[key] = values.reshape(()) if values.size == 1 else xp.resize(values, flat[key].shape)
            self.base[...] = flat.reshape(self.base.shape)


@extend_array
class Methods(Array):
    sum, prod, mean, var, std, min, max, argmin, argmax, any, all = map(_method, _REDUCTIONS)
    cumsum, cumprod, clip, round, dot, trace = map(_method, ("cumsum", "cumprod", "clip", "round", "dot", "trace"))
    ravel, swapaxes, squeeze, diagonal, repeat = map(_method, ("ravel", "swapaxes", "squeeze", "diagonal", "repeat"))
    take, argsort, argpartition, searchsorted = map(_method, ("take", "argsort", "argpartition", "searchsorted"))
    T, mT = property(xp.transpose), property(xp.matrix_transpose)

    @property
    def real(self) -> Array:
        return xp.real(self)

    @real.setter
    def real(self, value: Like) -> None:
        xp.real(self)[...] = value

    @property
    def imag(self) -> Array:
        return xp.imag(self)

    @imag.setter
    def imag(self, value: Like) -> None:
        if kind_of(self.dtype) != "c":
            raise TypeError(f"a {self.dtype} array has no imaginary part to set")
        xp.imag(self)[...] = value

    @property
    def flat(self) -> Flat:
        return Flat(self)

    @flat.setter
    def flat(self, value: Like) -> None:
        self.flat[:] = value

    def astype(
        self, dtype: DTypeLike, order: str = "K", casting: Casting = "unsafe", subok: bool = True, copy: bool = True
    ) -> Array:
        if self.follows_numpy and not is_supported(as_dtype(dtype)):  # text, objects and dates are NumPy's to hold
            return cast(Array, self.numpy().astype(dtype, cast(Any, order), casting)[() if self.is_scalar else ...])
        if casting != "unsafe" and not xp.can_cast(self, dtype, casting):
            raise TypeError(f"astype: cannot cast from {self.dtype} to {as_dtype(dtype)} by the rule {casting!r}")
        if order != "K":
            return xp.asarray(self, dtype, order, copy=copy or None)
        return xp.astype(self, dtype, copy=copy)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
        return xp.reshape(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def flatten(self, order: str = "C") -> Array:
        return xp.ravel(self, order).copy()

    def transpose(self, *axes: Any) -> Array:
        return xp.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def conj(self) -> Array:
        return xp.conj(self) if kind_of(self.dtype) == "c" else self

    conjugate = conj

    def nonzero(self) -> tuple[Array, ...]:
        return xp.nonzero(self)

    def compress(self, condition: Any, axis: int | None = None) -> Array:
        return cast(Array, np.compress(condition, self, axis))

    def choose(self, choices: Any, **options: Any) -> Array:
        return cast(Array, np.choose(self, choices, **options))

    def fill(self, value: Like) -> None:
        self[...] = storable(value, self.dtype).reshape(())

    def put(self, indices: Any, values: Like, mode: Literal["raise", "wrap", "clip"] = "raise") -> None:
        xp.put(self, indices, values, mode)

    def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        """In place. Every kind of sort is stable here."""
        self[...] = xp.sort(self, axis)

    def partition(self, kth: Any, axis: int = -1) -> None:
        self[...] = xp.partition(self, kth, axis)

    def item(self, *index: Any) -> Any:
        if not index:
            return self._number(ValueError)
        key = index[0] if len(index) == 1 else index
        return (self[key] if isinstance(key, tuple) else self.flat[key]).item()

    def is_integer(self) -> bool:
        return float(self).is_integer()

    def as_integer_ratio(self) -> tuple[int, int]:
        return cast(float, self.item()).as_integer_ratio()

    @property
    def numerator(self) -> int:
        if not self.is_scalar or kind_of(self.dtype) not in "iu":
            raise AttributeError("only an integer scalar has a numerator and a denominator")
        return int(self)

    @property
    def denominator(self) -> int:
        return self.numerator.denominator

    def __contains__(self, value: Any) -> bool:
        return bool(xp.any(self == value))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may be kept for years, so it names only what will stay."""
        if self.is_scalar:
            return operator.getitem, (mutable(self.copy()), ())
        return pickled(self, xp.asarray, self.numpy(), None, memory_order.letter("pickle", "A", self))

    def __round__(self, ndigits: int | None = None) -> Array | int:
        """As for NumPy's scalars, one number rounded without `ndigits` is a Python integer."""
        is_whole = ndigits is None and not self.shape
        return round(self._only_element(TypeError)) if is_whole else xp.round(self, ndigits or 0)
