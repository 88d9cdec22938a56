"""Integer arrays and masks among slices, read and written, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support.numpy_code import assert_alike, expected, run
from support.oracle import assert_same, kinds, read

import vkfuse as vf

on_cpu = pytest.mark.providers("cpu")
VIEWS = [lambda x: x, lambda x: x.T, lambda x: x[::-1], lambda x: x[..., None][..., 1:, :]]


@st.composite
def keys(draw, shape):
    """Mostly valid keys. Now and then an index is out of range, or the arrays do not broadcast."""
    picked = draw(hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3))
    key, rest = [], list(shape)
    while rest and draw(st.integers(0, 5)):
        kind = draw(st.sampled_from(["slice", "integer", "array", "array", "mask", "none", "bool", "ellipsis"]))
        if kind in ("none", "bool"):
            key.append(None if kind == "none" else draw(st.sampled_from([True, np.True_, np.array(True), False])))
        elif kind == "ellipsis":
            key.append(...)
            rest = rest[draw(st.integers(0, len(rest))) :]
        elif kind == "mask":
            covered = [rest.pop(0) for _ in range(draw(st.integers(1, len(rest))))]
            key.append(draw(hnp.arrays(bool, covered)))
        elif kind == "slice":
            key.append(draw(st.slices(rest.pop(0))))
        else:
            n = rest.pop(0)
            positions = st.integers(-n, max(n - 1, 0) + (draw(st.integers(0, 20)) == 20))
            lengths = draw(hnp.broadcastable_shapes(picked, max_dims=len(picked), max_side=3))
            key.append(draw(positions if kind == "integer" else hnp.arrays(np.int16, lengths, elements=positions)))
    return tuple(key)


def outcome(action):
    try:
        return np.asarray(action())
    except IndexError:
        return IndexError


@on_cpu
@settings(max_examples=250)
@given(data=st.data(), shape=hnp.array_shapes(max_dims=4, max_side=4), view=st.sampled_from(VIEWS))
def test_any_key_reads_and_writes_as_in_numpy(provider, data, shape, view):
    base = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    key = data.draw(keys(view(base).shape))
    forms = st.sampled_from([vf.asarray, np.asarray, lambda index: index.tolist() if index.size else index])
    our_key = tuple(data.draw(forms)(each) if isinstance(each, np.ndarray) else each for each in key)
    ours = vf.asarray(base)
    picked = outcome(lambda: view(base)[key])
    actual = outcome(lambda: view(ours)[our_key])
    if picked is IndexError:
        assert actual is IndexError or actual.size == 0  # with nothing to read, a resident index is not looked at
        return
    assert_same(actual, picked)
    lengths = [data.draw(st.sampled_from([n, 1])) for n in picked.shape][data.draw(st.integers(0, picked.ndim)) :]
    values = -1 - np.arange(np.prod(lengths), dtype=np.int32).reshape(lengths)
    if data.draw(st.booleans()):
        np.add.at(view(base), key, np.broadcast_to(values, picked.shape).copy())
        np.add.at(view(ours), our_key, values)
    else:
        view(base)[key] = values
        view(ours)[our_key] = values
    assert_same(ours, base)


def test_gathers_and_scatters_run_on_the_provider(provider):
    code = "w = k[:, i]; k[b] = -k[:, ::-1].reshape(-1)[:6]; f.T[i[:3], 1:] = 7; f[f < 0] = 0; w"
    (ours, written), (numpys, wanted) = run(code, vf), expected(code)
    for actual, each in zip(
        read(provider, ours, written["k"], written["f"]), [numpys, wanted["k"], wanted["f"]], strict=True
    ):
        assert_same(actual, each)


@on_cpu
@pytest.mark.parametrize(
    "code",
    [
        "x[b] += 1; x", "x[i, i] *= 2; x", "w = x[[0, 1]]; w += 1; w", "w = x[b]; x[0] = 0; w", "x[[]]", "x[range(2)]",
        "x[x.argmax(0)[0]]", "x[[i[0], i[1]]]", "x[np.ix_([0, 2], [1, 3])]", "x[np.uint64(1), np.int8(-1)]",
        "w = x[1]; x[b] = 0.1; w", "x[i[:3]] = x; x", "k[b] = 2.7; k", "x[: i[0], i[2] :]", "s[1, :, [0, 1]]",
    ],
)  # fmt: skip
def test_usual_code(provider, code):
    assert_alike(run(code, vf), expected(code))


@on_cpu
def test_a_number_assigned_through_a_mask_is_one_group_and_no_wait(provider):
    x = vf.asarray(np.float32([1, -2, 3]))
    before = vf.stats()["plans_run"]
    x[x < 0] = 0
    assert (vf.stats()["plans_run"], kinds(x), x.tolist()) == (before, ["elementwise"], [1, 0, 3])


@on_cpu
@pytest.mark.parametrize(
    "key",
    [
        [0, 3], [-4], (0, np.array([1, 4])), np.uint64([2**64 - 1]), [2**70], [0.0], np.ones(4, bool),
        ([0, 1], [0, 1, 2]), ([0], [0], [0]), "a", ([0], ..., ...),
    ],
    ids=str,
)  # fmt: skip
def test_a_bad_host_index_raises_at_the_line_and_touches_nothing(provider, key):
    x = vf.ones((3, 4))
    for action in (lambda: x[key], lambda: x.__setitem__(key, 5), lambda: np.add.at(x, key, 5)):
        with pytest.raises(IndexError):
            action()
    assert_same(x, np.ones((3, 4), np.float32))


@on_cpu
def test_a_bad_resident_index_raises_at_the_read_of_what_depends_on_it(provider):
    x, index = vf.asarray([1, 2, 3]), vf.asarray([0, 2**32])
    picked, written = x[index], x.copy()
    written[index] = 0
    for each in (picked, written):
        with pytest.raises(IndexError, match=str(2**32)):
            each.numpy()
    assert x.tolist() == [1, 2, 3]
