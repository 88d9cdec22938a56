"""What Python, NumPy and pandas try on a foreign object gives the same on our arrays as on NumPy's."""

import array
import collections
import fractions
import math
import random

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support.oracle import assert_same

import vkfuse as vf

pytestmark = [pytest.mark.usefixtures("provider"), pytest.mark.providers("cpu")]


class Wrapper:
    """An array-like of a library that we have never heard of."""

    def __init__(self, values):
        self.values = np.asarray(values)

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, dtype)


class Interface:
    def __init__(self, values):
        self.values = np.asarray(values)
        self.__array_interface__ = self.values.__array_interface__


class Items:
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index]


class Quantity(Wrapper):
    units = "degree"

    def __array_ufunc__(self, *args, **options):
        return NotImplemented


ARRAYS = {
    "i": np.int32([1, 2, 3]),
    "u": np.uint8([1, 2, 3]),
    "f": np.float64([1.5, np.nan, -3]),
    "mask": np.array([True, False, True]),
    "at": np.array([2, 0]),
    "m": np.arange(9.0).reshape(3, 3),
}
NAMES = {
    **{each.__name__: each for each in (array, collections, fractions, math, Wrapper, Interface, Items)},
    "np": np, "pd": pd, "sparse": scipy.sparse,
}  # fmt: skip
CODE = """
i == Wrapper([1, 2, 0]); Wrapper([1, 2, 0]) != i; i < Wrapper([1, 5, 0]); Wrapper([1, 2, 0]) - i; m @ Wrapper([1, 2, 0])
i == Interface([1, 2, 0]); i + Interface([1, 2, 0]); i == Items([1, 2, 0]); Items([1, 2, 0]) * i
i == collections.deque([1, 2, 0]); i == array.array('i', [1, 2, 0]); i + memoryview(b'123'); i == range(1, 4)
u == bytearray([1, 2, 0]); i == None; i != None; i == 'text'; i == object(); i == fractions.Fraction(2); None in i
m * np.matrix(np.eye(3)); np.matrix(np.eye(3)) * m; m @ sparse.csr_array(np.eye(3)); sparse.csr_array(np.eye(3)) @ m
bytes(i); bytes(u); bytes(f); bytes(m.T); bytes(mask); bytes(i.sum()); bytearray(u); array.array('i', i).tolist()
int.from_bytes(i, 'little'); math.floor(f[0]); math.ceil(f[0]); 'ab' * i[1]
collections.deque([1]) * i[1]; [*reversed(i)]; sorted(i, reverse=True); sum(i); max(i); {i[0]: 1}[1]; 2 in i
s.iloc[mask]; s.loc[mask]; s[mask]; s.iloc[at]; s.take(at); s.where(mask); s.mask(mask, f); s.isin(i * 10)
s.index[mask]; s.array[mask]; s + f; f + s; i == s; s == i; np.add(f, s); np.maximum(s, i); s.dot(i); i @ s
d.iloc[mask]; d.iloc[:, mask]; d.loc[mask]; d[mask]; d.iloc[at, at]; m - d; d * i; m == d; d @ m; d.where(m > 3)
pd.isna(f); pd.Series(f); pd.Series(u); pd.Series(mask); pd.DataFrame(m); pd.DataFrame({'f': f, 'u': u}); pd.Index(i)
d.assign(new=f); s.reindex(at); pd.Categorical(i).codes
"""
WRITES = ["s.iloc[mask] = 0", "s[mask] = 0", "s.loc[mask] = at", "d.iloc[mask] = 0", "d['new'] = f"]


def _scope(make):
    series, frame = pd.Series([10, 20, 30], [2, 1, 0]), pd.DataFrame(np.arange(9.0).reshape(3, 3).T)
    return NAMES | {name: make(each) for name, each in ARRAYS.items()} | {"s": series, "d": frame}


def _assert_alike(ours, numpys):
    if isinstance(numpys, pd.DataFrame):
        pd.testing.assert_frame_equal(ours, numpys)
    elif isinstance(numpys, pd.Series):
        pd.testing.assert_series_equal(ours, numpys)
    elif isinstance(numpys, np.ndarray | np.generic | pd.Index | pd.api.extensions.ExtensionArray):
        assert_same(ours, numpys)
    else:
        assert type(ours) is type(numpys)
        assert ours == numpys


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("code", [each.strip() for each in CODE.strip().replace("\n", ";").split(";")])
def test_an_expression_gives_what_it_gives_on_numpys_arrays(code):
    _assert_alike(eval(code, _scope(vf.asarray)), eval(code, _scope(np.array)))


@pytest.mark.parametrize("code", WRITES)
def test_pandas_assigns_through_our_masks(code):
    ours, numpys = _scope(vf.asarray), _scope(np.array)
    exec(code, ours)
    exec(code, numpys)
    _assert_alike(ours["s"], numpys["s"])
    _assert_alike(ours["d"], numpys["d"])


@pytest.mark.parametrize("code", ["x *= q", "x[:] = q", "vf.sin(q)", "vf.add(x, q)", "vf.asarray(q)"])
def test_units_are_not_dropped(code):
    with pytest.raises(TypeError, match="drop the units"):
        exec(code, {"vf": vf, "x": vf.ones(2), "q": Quantity([90.0, 45.0])})


def test_a_data_frame_of_columns_is_in_fortran_order():
    frame = pd.DataFrame({"a": [1.0, 2, 3], "b": [4, 5, 6]})
    assert_same(vf.asarray(frame).ravel("K"), np.asarray(frame).ravel("K"))


def test_a_bytearray_is_not_made_of_wide_integers_one_by_one():
    with pytest.raises(BufferError, match="tobytes"):
        bytearray(vf.asarray(ARRAYS["i"]))


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("shape", [(10,), (10, 2), (7, 2, 3)])
@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("part", [..., slice(1, None), slice(None, None, -2)])
def test_numpys_shuffle_gives_its_own_permutation(shape, generator, part):
    expected = np.arange(math.prod(shape)).reshape(shape)
    x = vf.asarray(expected)
    for each in (x, expected):
        generator(0).shuffle(each[part])
    assert_same(x, expected)


def test_a_swap_that_python_spells_out_keeps_numpys_meaning():
    expected = np.arange(20).reshape(10, 2)
    x = vf.asarray(expected)
    for each in (x, expected):
        each[0], each[1] = each[1], each[0]
        random.Random(0).shuffle(each[:, 0])
    assert_same(x, expected)


def test_flat_sees_writes_made_while_it_is_iterated():
    x = vf.arange(3)
    for position, value in enumerate(x.flat):
        x[(position + 1) % 3] += value
    assert x.tolist() == [3, 1, 3]


def test_from_dlpack_takes_an_exporter_from_before_version_1():
    class Old:
        def __dlpack__(self, stream=None):
            return ARRAYS["m"].__dlpack__()

        def __dlpack_device__(self):
            return ARRAYS["m"].__dlpack_device__()

    assert_same(vf.from_dlpack(Old()), ARRAYS["m"])
    assert_same(vf.asarray(Old()), ARRAYS["m"])
