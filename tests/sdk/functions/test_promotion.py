"""Result dtypes are NumPy's, but for float32 where NumPy would make a float of small integers or Python numbers."""

import itertools

import numpy as np
import pytest
from support.oracle import quietly
from support.plans import lazy, plan_of

import vkfuse as vf
from vkfuse_plan.dtypes import DTYPES
from vkfuse_plan.ops import UFUNCS

OPERANDS = [*(np.ones(2, dtype) for dtype in DTYPES), True, 3, 1.5, 1j]


def stand_in(operand):
    return lazy(2, dtype=operand.dtype) if isinstance(operand, np.ndarray) else operand


def check(ours, numpys, *operands):
    arrays = [each for each in operands if isinstance(each, np.ndarray)]
    try:
        with quietly():
            expected = numpys(*operands).dtype
    except TypeError:
        with pytest.raises(TypeError):
            ours(*map(stand_in, operands))
        return
    if expected.kind == "f" and all(each.dtype.kind in "biu" and each.itemsize <= 2 for each in arrays):
        overflows = numpys is np.power and operands[0] is OPERANDS[-2] and operands[1].dtype.char in "BhH"
        expected = np.float64 if overflows else np.float32  # as 1.5 ** 255 does
    result = ours(*map(stand_in, operands))
    assert result.dtype == expected, operands
    if result.node.args:
        plan_of(result)


def with_an_array(count):
    return [each for each in itertools.product(OPERANDS, repeat=count) if any(map(np.ndim, each))]


@pytest.mark.parametrize("name", UFUNCS)
def test_elementwise_functions(name):
    for operands in with_an_array(UFUNCS[name].ufunc.nin):
        check(getattr(vf, name), getattr(np, name), *operands)


def test_where():
    for operands in with_an_array(2):
        check(lambda a, b: vf.where(True, a, b), lambda a, b: np.where(True, a, b), *operands)


def test_matmul():
    for operands in itertools.product(OPERANDS[: len(DTYPES)], repeat=2):
        check(vf.matmul, np.matmul, *operands)


@pytest.mark.parametrize("prefix", ["", "nan"])
@pytest.mark.parametrize("name", ["sum", "mean", "var", "std", "min", "max"])
def test_reductions(prefix, name):
    for operands in with_an_array(1):
        check(getattr(vf, prefix + name), getattr(np, prefix + name), *operands)


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        ("vf.asarray(0.5)", "float32"), ("vf.asarray(1j)", "complex64"), ("vf.asarray(1)", "int64"),
        ("vf.asarray(np.float64(0.5))", "float64"), ("vf.asarray(10**30, 'float32')", "float32"),
        ("vf.zeros(2)", "float32"), ("vf.sqrt(2)", "float32"), ("vf.where(True, 1, 0.5)", "float32"),
        ("vf.zeros(2) * np.float64(2)", "float64"), ("np.float32(2) * vf.zeros(2, 'float16')", "float32"),
    ],
)  # fmt: skip
def test_python_numbers_are_weak_and_numpy_scalars_are_not(expression, dtype):
    assert eval(expression).dtype == dtype
