"""What `asarray` and DLPack take and refuse, and arrays as text."""

import collections
import datetime

import array_api_strict
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.oracle import assert_same

import vkfuse as vf

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
MASKED = np.ma.array([1.0, 2.0], mask=[0, 1])


@pytest.fixture(scope="module", autouse=True)
def daemon(start_module_daemon):
    return start_module_daemon("cpu")


class Tensor:
    """Stands in for a float8 PyTorch tensor that requires gradients, of which NumPy can make nothing."""

    __module__ = "torch"

    def __init__(self, dtype="torch.float8_e5m2"):
        self.dtype = dtype

    def is_floating_point(self):
        return True

    def float(self):
        return Tensor("torch.float32")

    def numpy(self, *, force=False):
        assert force
        return np.array([1.5, 2], self.dtype.removeprefix("torch."))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([[1, 2.5]], np.float32([[1, 2.5]])),
        (collections.namedtuple("Point", "x y")(1, 2.5), np.float32([1, 2.5])),
        ([np.float64(0.1), 1], np.array([0.1, 1])),
        ([range(2), (True, 5)], np.array([[0, 1], [1, 5]])),
        (pd.Series([1, None], dtype="Int32"), np.array([1, np.nan])),
        (pd.DataFrame({"a": [0.1, 2], "b": [True, False]}), np.array([[0.1, 1], [2, 0]])),
        (pd.DataFrame({"a": [1, None], "b": [0.5, 2]}).convert_dtypes(), np.array([[1, 0.5], [np.nan, 2]])),
        (Image.fromarray(PIXELS), PIXELS),
        ([Image.fromarray(PIXELS)] * 2, np.stack([PIXELS] * 2)),
        (Tensor(), np.float32([1.5, 2])),
        ([Tensor("torch.float16")], np.float16([[1.5, 2]])),
        (array_api_strict.asarray([1, 2]), np.array([1, 2])),
        (memoryview(b"\x01\x02"), np.uint8([1, 2])),
    ],
    ids=lambda each: type(each).__name__,
)
def test_values_of_other_libraries(given, expected):
    assert_same(vf.asarray(given), expected)


def test_a_one_bit_image_holds_ones_though_its_bytes_are_255():
    x = vf.asarray(Image.new("1", (3, 2), 1))
    assert x.numpy().tobytes() == b"\x01" * 6


def test_lists_of_our_arrays_are_joined_without_a_read():
    x = vf.asarray(np.array([0.3, 0.7]))
    before = vf.stats()["downloaded_bytes"]
    joined, cast = vf.asarray([x, [x[1], 0.1], np.ones(2)]), vf.asarray((x, x * 10), vf.int8)
    assert vf.stats()["downloaded_bytes"] == before
    assert_same(joined, np.array([[0.3, 0.7], [0.7, 0.1], [1, 1]]))
    assert_same(cast, np.int8([[0, 0], [3, 7]]))


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (np.array([1, 2], object), "object"),
        ([1, None], "object"),
        ({1: 2}, "this dict"),
        ("12", "string"),
        (["1", "2"], "string"),
        (np.array(["1"], np.dtypes.StringDType()), "string"),
        (np.array(["2020"], "datetime64[Y]"), "datetime"),
        (np.timedelta64(1, "s"), "timedelta"),
        ([datetime.date(2020, 1, 1)], "object"),
        (np.zeros(2, [("a", "f4")]), "structured"),
        (MASKED, "masked"),
        ([MASKED, MASKED], "masked"),
        ([1.0, np.ma.masked], "masked"),
        (pd.DataFrame({"a": [1], "when": pd.to_datetime(["2020"])}), "datetime .* column 'when'"),
        (pd.DataFrame({"price": ["1.5"]}), "column 'price'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_what_is_not_numbers_is_refused_by_name(given, named, dtype):
    with pytest.raises(TypeError, match=named):
        vf.asarray(given, dtype)


@pytest.mark.parametrize(
    "code", ["x + m", "np.add(m, x)", "np.concatenate([x, m])", "np.convolve(x, m)", "x.put(0, m)"]
)
def test_a_mask_is_not_dropped_on_other_ways_in(code):
    with pytest.raises(TypeError, match="masked"):
        eval(code, {"np": np, "x": vf.ones(2), "m": MASKED})


def test_a_list_that_holds_itself_is_refused():
    endless = []
    endless += [endless, endless]
    with pytest.raises(ValueError, match="nested"):
        vf.asarray(endless)


def test_dlpack_copies_both_ways():
    host = np.arange(6, dtype=np.float16).reshape(2, 3)
    x = vf.from_dlpack(host.T)
    host[...], exported = 0, np.from_dlpack(x * 2)
    assert_same(exported, np.arange(0, 12, 2, np.float16).reshape(2, 3).T)
    for refused in (lambda: vf.from_dlpack(host, copy=False), lambda: np.from_dlpack(x, copy=False)):
        with pytest.raises(BufferError, match="cop"):
            refused()


def test_only_the_one_device_is_known():
    x = vf.ones(2, device=vf.__array_namespace_info__().default_device())
    assert x.to_device(x.device) is x
    with pytest.raises(ValueError, match="'cuda'"):
        vf.zeros(2, device="cuda")


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (30,), (2, 3), (2000,), (40, 2, 50), (6, 7, 30)], ids=str)
@pytest.mark.parametrize("options", [{}, {"edgeitems": 1, "precision": 2, "threshold": 5, "linewidth": 40}], ids=len)
def test_text_is_numpys(shape, options):
    host = np.random.default_rng(0).standard_normal(shape, np.float32) * np.float32(100)
    x = vf.asarray(host)
    with np.printoptions(**options):
        assert (str(x), repr(x)) == (str(host), repr(np.asarray(host)).replace("array", "Array"))


def test_text_fetches_only_what_it_shows():
    x = vf.arange(10**6)[:, None] + vf.arange(10**6)
    before = vf.stats()["downloaded_bytes"]
    assert "1999998]]" in repr(x)
    assert vf.stats()["downloaded_bytes"] - before == 6 * 6 * 8


def test_a_ufunc_is_left_to_another_librarys_array():
    class Metres:
        def __array__(self, dtype=None, copy=None):
            return np.ones(2)

        def __array_ufunc__(self, ufunc, method, *inputs, **options):
            return "metres"

    assert np.add(vf.ones(2), Metres()) == "metres"
    assert np.add(vf.ones(2), pd.Series([1.0, 2.0])).tolist() == [2, 3]
