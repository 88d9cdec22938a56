"""The array API standard, with array-api-strict as the judge."""

import inspect

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support.effort import pick
from support.oracle import quietly

import vkfuse as vf

DTYPES = ["bool", "int8", "int64", "uint16", "float32", "float64", "complex128"]
ELEMENTWISE = [name for name in strict.__all__ if "elementwise" in getattr(getattr(strict, name), "__module__", "")]
# x and y have one shape and dtype, and `axis` is one of their axes.
EXPRESSIONS = [
    *(f"xp.{name}(x, axis=axis)" for name in (
        "sum", "prod", "mean", "std", "var", "min", "max", "any", "all", "argmin", "argmax", "count_nonzero", "sort",
        "argsort", "flip", "unstack", "diff", "cumulative_sum", "expand_dims", "linalg.vector_norm", "fft.fft",
    )),
    "xp.cumulative_prod(x, axis=axis, include_initial=True)",
    # The standard leaves the place of NaN open. Descending, the judge puts it first and vkfuse last.
    "xp.argsort(xp.where(x == x, x, xp.zeros_like(x)), axis=axis, descending=True)",
    "xp.concat([x, y], axis=axis)", "xp.stack([x, y], axis=axis)", "xp.roll(x, 2, axis=axis)", "xp.tile(x, (2, 1))",
    "xp.repeat(x, 2, axis=axis)", "xp.moveaxis(x, axis, 0)", "xp.tril(x, k=axis)", "x @ y.mT", "xp.vecdot(x, y)",
    "xp.tensordot(x, y, axes=((axis,), (axis,)))", "xp.where(x == y, x, y)", "xp.nonzero(x)", "x[x != y]",
    "xp.isin(x, y)", "xp.take_along_axis(x, xp.argsort(y, axis=axis), axis=axis)", "xp.unique_all(x)",
    "xp.searchsorted(xp.sort(xp.reshape(x, (-1,))), y, side='right')", "xp.clip(x, 1, y)", "xp.linalg.trace(x)",
]  # fmt: skip


@pytest.fixture(scope="module", autouse=True)
def daemon(start_module_daemon):
    return start_module_daemon("cpu")


def functions(module):
    return {name: each for name in module.__all__ if inspect.isfunction(each := getattr(module, name))}


@pytest.mark.parametrize(("theirs", "ours"), [(strict, vf), (strict.linalg, vf.linalg), (strict.fft, vf.fft)])
def test_every_function_takes_the_standards_arguments(theirs, ours):
    assert vf.__array_api_version__ == strict.__array_api_version__
    for name, function in functions(theirs).items():
        if "strict" not in name:
            parameters = inspect.signature(function).parameters.values()
            by_position = [None for each in parameters if each.kind == each.POSITIONAL_ONLY]
            by_name = {
                each.name: None for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
            }
            inspect.signature(getattr(ours, name)).bind(*by_position, **by_name)


def agree(expression, x, y, axis=0):
    """Whether the standard defines the expression for these operands. If so, the results must be the same."""
    with quietly():
        try:
            expected = eval(expression, {"xp": strict, "x": strict.asarray(x), "y": strict.asarray(y), "axis": axis})
        except (TypeError, ValueError, IndexError):
            return False
    actual = eval(expression, {"xp": vf, "x": vf.asarray(x), "y": vf.asarray(y), "axis": axis})
    for ours, theirs in zip(*(each if isinstance(each, tuple) else [each] for each in (actual, expected)), strict=True):
        theirs = np.from_dlpack(theirs)
        if x.dtype.kind in "biu" and x.itemsize <= 2 and theirs.dtype.kind == "f":
            theirs = theirs.astype(np.float32)
        tolerance = {"f": 1e-5, "d": 1e-12, "D": 1e-12}.get(theirs.dtype.char, 0)
        np.testing.assert_allclose(ours.numpy(), theirs, tolerance, tolerance, strict=True, err_msg=expression)
    return True


@st.composite
def operands(draw, dtype, shapes):
    """Quarters, whose sums are exact in any order, and the special values."""
    kind = np.dtype(dtype).kind
    quarters = st.integers(-20, 20).map(lambda n: n / 4)
    elements = {
        "f": quarters | st.sampled_from([np.nan, np.inf, -np.inf, -0.0]),
        "c": st.builds(complex, quarters, quarters),
        "i": st.integers(-9, 9),
    }.get(kind)
    shape = draw(shapes)
    return [draw(hnp.arrays(dtype, shape, elements=elements, fill=st.nothing())) for _ in range(2)]


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=3)
@given(data=st.data())
def test_elementwise_functions(dtype, data):
    x, y = data.draw(operands(dtype, st.just(24)))
    assert sum(agree(f"xp.{name}({arguments})", x, y) for name in ELEMENTWISE for arguments in ("x", "x, y")) >= 10


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=pick(quick=4, thorough=8))
@given(data=st.data())
def test_other_functions(dtype, data):
    x, y = data.draw(operands(dtype, hnp.array_shapes(max_dims=3, min_side=0, max_side=4)))
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    assert sum(agree(expression, x, y, axis) for expression in EXPRESSIONS) >= 10
