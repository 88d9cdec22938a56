"""The elementwise operations that are no NumPy ufuncs. Each writes into `out`, which its operands broadcast to."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan import ops
from vkfuse_plan.dtypes import BOOL, INT64, UINT64, kind_of
from vkfuse_providers.cpu.blocks import registers
from vkfuse_providers.cpu.erf import erf

Values: TypeAlias = NDArray[Any]

_MIN_MASKED_SIZE = 1 << 12
_FAR_ANGLE = 2.0**26
_PHILOX_MULTIPLIERS = np.array([[0xCD9E8D57], [0xD2511F53]], UINT64)
_PHILOX_KEY_STEPS = np.arange(10, dtype=UINT64)[:, None, None] * np.array([[0x9E3779B9], [0xBB67AE85]], UINT64)
# As in random.glsl.
_NORMAL_MIDDLE = (
    3.642766e-08, -3.9353858e-07, -2.0120192e-06, 6.788075e-05, -0.00048133679, -0.003469135, 0.23928364, 2.2179198,
)  # fmt: skip
_NORMAL_TAIL = -7.576725e-05, 0.00036929303, -0.000794864, 0.0012937934, -0.0024529644, 0.004464388, 1.1845318, 4.475362


def _cast(value: Values, out: Values) -> None:
    if kind_of(value.dtype) == "c" and kind_of(out.dtype) not in "cb":
        value = value.real
    np.copyto(out, value, casting="unsafe")


def _where(condition: Values, chosen: Values, otherwise: Values, out: Values) -> None:
    if condition.size == 1:
        out[...] = chosen if condition else otherwise
    elif out.size < _MIN_MASKED_SIZE or out.itemsize > 8:
        out[...] = np.where(condition, chosen, otherwise)
    else:  # NumPy's own branches for each element, which on mixed conditions is several times slower than a mask
        mask = registers.get(-3, condition.shape, np.dtype(f"u{out.itemsize}"))
        mask[...] = condition
        bits, first, second = (each.view(mask.dtype) for each in (out, chosen, otherwise))
        np.bitwise_xor(first, second, out=bits)
        bits &= np.negative(mask, out=mask)
        bits ^= second


def _complex(real: Values, imag: Values, out: Values) -> None:
    out.real[...], out.imag[...] = real, imag


def philox_blocks(number: Values, key: Values, draw: Values) -> Values:
    """Philox4x32-10 (Salmon and others, 2011) for vectors of uint64: a row of four words for each `number`."""
    # Words 0 and 2 are the rows of one array, and 1 and 3 those of another. Only their low halves count.
    multiplied, passed, product = registers.get(-2, (3, 2, number.size), UINT64)
    multiplied[0], multiplied[1], passed[0], passed[1] = number, draw, number >> 32, draw >> 32
    for keys in np.stack([key, key >> 32]) + _PHILOX_KEY_STEPS:
        multiplied &= 0xFFFFFFFF
        np.multiply(multiplied[::-1], _PHILOX_MULTIPLIERS, out=product)
        np.right_shift(product, 32, out=multiplied)
        multiplied ^= passed
        multiplied ^= keys
        passed, product = product, passed
    words = np.empty((number.size, 4), np.uint32)
    words[:, 0], words[:, 1], words[:, 2], words[:, 3] = multiplied[0], passed[0], multiplied[1], passed[1]
    return words


def _philox(position: Values, key: Values, draw: Values, out: Values) -> None:
    first, last = int(position.min()) // 4, int(position.max()) // 4
    if key.size == draw.size == 1 and first >= max(0, last - position.size):
        # Neighbouring positions share a block.
        blocks = philox_blocks(np.arange(first, last + 1, dtype=np.uint64), key.ravel(), draw.ravel())
        within = np.subtract(position, 4 * first, out=registers.get(-3, out.shape, INT64))
        blocks.take(within, out=out, mode="clip")
    else:
        flat = np.broadcast_to(position, out.shape).ravel().astype(np.uint64)
        blocks = philox_blocks(flat >> 2, *(np.broadcast_to(each, out.shape).ravel() for each in (key, draw)))
        out[...] = blocks[np.arange(flat.size), flat & 3].reshape(out.shape)


def _polynomial(x: Values, coefficients: tuple[float, ...]) -> Values:
    total: Values = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= x
    total += coefficients[-1]
    return total


def _normal(word: Values, out: Values) -> None:
    flat = word.ravel()
    chance = (2 * flat + 1).astype(np.float32) * np.float32(2.0**-32)
    depth = -np.log2(chance * (2 - chance))
    size = _polynomial(depth - 4, _NORMAL_MIDDLE)
    far = np.flatnonzero(depth > 8)
    size[far] = _polynomial(np.sqrt(depth[far]) - 4, _NORMAL_TAIL)
    size *= 1 - chance
    out[...] = (size.view(np.uint32) | (flat & 0x80000000)).view(np.float32).reshape(word.shape)


def _in_double(ufunc: np.ufunc) -> Callable[..., object]:
    """With AVX-512, NumPy's float32 loops miss results that the dtype holds exactly, such as log10(100)."""
    return lambda *operands, out: ufunc(*operands, out=out, dtype=np.float64 if out.dtype == np.float32 else None)


def _periodic(ufunc: np.ufunc) -> Callable[..., None]:
    """Next to far multiples of a right angle, glibc's float64 functions are out by up to 140,000 places."""

    def apply(x: Values, out: Values) -> None:
        if x.dtype != np.float64 or not (is_far := np.abs(x) > _FAR_ANGLE).any():
            ufunc(x, out=out)
            return
        is_far = np.broadcast_to(is_far, out.shape)
        far = ufunc(np.broadcast_to(x, out.shape)[is_far], dtype=np.longdouble)
        ufunc(x, out=out)
        out[is_far] = far

    return apply


def _pow(x: Values, y: Values, out: Values) -> None:
    # A gamma has next to no exact results to miss, and is common enough to need the speed.
    is_gamma = y.size == 1 and kind_of(y.dtype) == "f" and 4 * y.item() % 1 != 0
    if not is_gamma:
        _in_double(np.power)(x, y, out=out)
    elif y.item() > 0 and (is_zero := np.equal(x, 0, out=registers.get(-3, x.shape, BOOL))).any():
        # The vector loop hands each zero to scalar code, eight times slower, and a gamma often follows a clamp.
        ones = registers.get(-2, x.shape, x.dtype)
        ones[...] = is_zero
        np.power(np.add(x, ones, out=out), y, out=out)
        out -= ones
    else:
        np.power(x, y, out=out)


def _spreading(ufunc: np.ufunc) -> Callable[..., None]:
    """NumPy compares with a single number three times more slowly than with an array full of it."""

    def apply(a: Values, b: Values, out: Values) -> None:
        if b.size == 1:
            out[...] = b
            b = out
        ufunc(a, b, out=out)

    return apply


def _logaddexp(a: Values, b: Values, out: Values) -> None:
    """NumPy's own loses what rounding takes from the distance, which the exponential magnifies."""
    larger, smaller = np.maximum(a, b, dtype=np.float64), np.minimum(a, b, dtype=np.float64)
    distance = smaller - larger
    taken = distance - smaller
    lost = (smaller - (distance - taken)) - (larger + taken)
    ratio = np.exp(distance)
    ratio = np.where(distance > -1000, ratio + ratio * lost, 0)
    np.add(larger, np.log1p(ratio), out=out)


def _take(address: Values, table: Values, out: Values) -> None:
    wide = registers.get(-3, out.shape, INT64)
    wide[...] = address
    table.take(wide, out=out, mode="clip")


def _search(side: Any) -> Callable[..., None]:
    return lambda value, table, out: np.copyto(out, table.searchsorted(value, side))


FUNCTIONS: dict[str, Callable[..., object]] = {
    **{name: op.ufunc for name, op in ops.UFUNCS.items()},
    ops.CAST: _cast,
    ops.WHERE: _where,
    **{name: _in_double(ops.UFUNCS[name].ufunc) for name in ("exp2", "log2", "log10")},
    **{name: _periodic(ops.UFUNCS[name].ufunc) for name in ("sin", "cos", "tan")},
    "maximum": _spreading(np.maximum),
    "minimum": _spreading(np.minimum),
    "pow": _pow,
    "logaddexp": _logaddexp,
    "erf": erf,
    "real": lambda z, out: np.copyto(out, z.real),
    "imag": lambda z, out: np.copyto(out, z.imag),
    "complex": _complex,
    "philox": _philox,
    "normal": _normal,
    ops.TAKE: _take,
    ops.SEARCH_LEFT: _search("left"),
    ops.SEARCH_RIGHT: _search("right"),
}
