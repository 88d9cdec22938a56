"""A write costs what it writes, and nobody who holds the old value can tell."""

import multiprocessing
import pickle

import numpy as np
import pytest
from support.oracle import equal

import vkfuse as vf

ROWS, COLUMNS = 520, 256
MEBIBYTE = 1 << 20


def pair(dtype="float32", seed=0):
    host = np.random.default_rng(seed).integers(-40, 40, (ROWS, COLUMNS)).astype(dtype)
    return vf.asarray(host), host


class Counted:
    """The writes since it was made."""

    def __init__(self):
        self._before = vf.stats()

    @property
    def in_place(self):
        return vf.stats()["writes_in_place"] - self._before["writes_in_place"]

    @property
    def reasons(self):
        before = self._before["write_copies"]
        return " ".join(why for why, nbytes in vf.stats()["write_copies"].items() if nbytes > before.get(why, 0))


WRITES = [
    "x[3] = 7",
    "x[5:9, ::3] += 2",
    "x[::-7, 1] = x[::7, 2]",
    "x[1:4] = x[:3]",
    "x[[4, 9, 4]] = xp.asarray([[1], [2], [3]])",
    "x[xp.asarray([4, 9]), 3] += 5",
    "np.add.at(x, (xp.asarray([1, 1, 2]), xp.asarray([0, 0, 5])), 3)",
    "x[x > 3] = 0",
    "x += 1",
    "np.multiply(x, x, out=x)",
    "np.negative(x[2], out=x[6])",
    "row = x[1].copy(); x[1] = x[8]; x[8] = row",
    "x.T[2] = 1",
    "x.reshape(-1)[100:200] *= 2",
    "pivot = x[2, 2]; x[2] -= pivot",
    "for i in range(1, 6): x[i] += x[i - 1]",
    "kept = [x[i] * 2 for i in range(3)]; x[0] = 0",
    "total = x.sum(axis=0); x[0] = 0; x[1] = total",
]


@pytest.mark.parametrize("statement", WRITES)
def test_a_write_copies_nothing(provider, statement):
    x, host = pair()
    counted, ours, numpys = Counted(), {"x": x, "xp": vf, "np": np}, {"x": host, "xp": np, "np": np}
    exec(statement, ours)
    exec(statement, numpys)
    assert equal(x, host)
    assert counted.in_place >= 1 and not counted.reasons
    for name in {"row", "pivot", "total"} & set(ours):
        assert equal(ours[name], numpys[name])
    assert all(map(equal, ours.get("kept", ()), numpys.get("kept", ())))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "int64"])
def test_neighbours_in_a_word_stay(provider, dtype):
    x, host = pair(dtype)
    counted = Counted()
    for each in (x, host):
        each[3, 1:6] = 1
        each[[7, 9], [1, 2]] = 0
    assert equal(x, host) and counted.in_place == 2


def test_several_results_each_take_an_input(provider):
    (x, host_x), (m, host_m) = pair(), pair(seed=1)
    counted = Counted()
    for _ in range(2):
        x, m = m * 2 + x, x - m
        host_x, host_m = host_m * 2 + host_x, host_x - host_m
        vf.eval(x, m)
    assert equal(x, host_x) and equal(m, host_m) and counted.in_place == 2


@pytest.mark.parametrize("expression", ["x[::-1] + x", "x + x[0]", "x.reshape(-1)[(x.reshape(-1) > 0) * 5] + 1"])
def test_an_input_that_is_read_elsewhere_is_not_written_over(provider, expression):
    x, host = pair()
    x = eval(expression)
    assert equal(x, eval(expression, {"x": host}))


def test_a_large_overlap_is_read_before_it_is_written(provider):
    x, host = pair()
    counted = Counted()
    x[1:] = x[:-1]
    host[1:] = host[:-1]
    assert equal(x, host) and "reads much of the old value" in counted.reasons


def test_another_array_keeps_the_old_value(provider):
    x, host = pair()
    copy, lazy, counted = x.copy(), x + 1, Counted()
    x[0] = 99
    assert "because another array" in vf.explain(x).groups[-1].reason
    assert equal(x[0], np.full(COLUMNS, 99)) and equal(copy, host) and equal(lazy, host + 1)
    assert "still needs the old value" in counted.reasons and "still needs the old value" in repr(vf.report())
    x[1] = 99
    assert "in place" in vf.explain(x).groups[-1].reason


def test_a_name_and_a_pickle_keep_the_old_value(provider):
    (x, host), (y, _) = pair(), pair()
    vf.publish("old", x)
    pickled, counted = multiprocessing.reduction.ForkingPickler.dumps(y), Counted()
    x[0] = y[0] = 99
    vf.eval(x, y)
    assert equal(vf.lookup("old"), host) and equal(pickle.loads(pickled), host)
    assert equal(x, y) and float(x[0, 0]) == 99 and not counted.in_place
    vf.unpublish("old")


def _read_when_told(link, x):
    link.recv()
    link.send(x.numpy())


def test_a_child_keeps_the_old_value(provider):
    x, host = pair()
    ours, theirs = (context := multiprocessing.get_context("fork")).Pipe()
    (child := context.Process(target=_read_when_told, args=(theirs, x))).start()
    counted = Counted()
    x[0] = 99
    assert float(x[0, 0]) == 99 and "another process" in counted.reasons
    ours.send(None)
    assert equal(ours.recv(), host)
    child.join()


def test_jit_writes_to_its_arguments_in_place(provider):
    @vf.jit
    def step(cache, weights, row):
        cache[4] = row
        weights -= 2 * cache
        return cache[4].sum()

    (cache, host_cache), (weights, host_weights) = pair(), pair(seed=1)
    counted = Counted()
    for number in range(3):
        before = cache.copy() if number == 1 else None
        assert float(step(cache, weights, vf.full(COLUMNS, float(number)))) == number * COLUMNS
        assert before is None or equal(before, host_cache)
        host_cache[4] = number
        host_weights -= 2 * host_cache
    assert equal(cache, host_cache) and equal(weights, host_weights) and counted.in_place == 5


@pytest.fixture(params=["cpu", "vulkan"])
def little_memory(request, start_daemon):
    host = "48MiB" if request.param == "cpu" else "8MiB"
    start_daemon(request.param, memory_limit="64MiB", host_memory_limit=host, client_memory_limit="48MiB")


def test_an_array_of_most_of_the_memory_can_be_written(little_memory):
    x = vf.zeros((40, MEBIBYTE // 4))
    vf.eval(x)
    x[3] = 1
    x += 1
    assert float(x.sum()) == 41 * MEBIBYTE // 4


def test_a_few_scattered_writes_need_little_memory_beside_the_array(little_memory):
    for dtype in map(np.dtype, ("float32", "int8", "float16")):
        vf.eval(x := vf.zeros(40 * MEBIBYTE // dtype.itemsize, dtype))
        places = vf.asarray([5, -1, 5])
        x[places] = vf.asarray([1, 2, 3], dtype)
        np.add.at(x, places, 1)
        assert x[4:7].tolist() == [0, 5, 0] and float(x[-1]) == 3
        del x


@pytest.mark.parametrize("is_between_writes", [False, True])
def test_a_read_that_runs_out_of_memory_can_be_tried_again(start_daemon, is_between_writes):
    start_daemon("cpu", host_memory_limit="48MiB")
    x, host = pair()
    hog = vf.zeros(40 * MEBIBYTE // 4)
    vf.eval(hog)

    def program(xp, x):
        x[0] += 1
        largest = xp.sort((x[:, :, None] + xp.arange(24, dtype="float32")).reshape(ROWS, -1))[0, -1]
        if is_between_writes:
            x[1] += largest
        return x.sum() + largest

    result, expected = program(vf, x), program(np, host)
    with pytest.raises(vf.OutOfMemory):
        float(result)
    del hog
    assert float(result) == expected and equal(x, host)


def test_only_the_run_that_times_its_variants_copies(start_daemon, tmp_path):
    start_daemon("cpu", selection="profile", cache_dir=tmp_path)
    (x, host), counts = pair(), []
    for _ in range(3):
        counted = Counted()
        x *= 2
        host *= 2
        assert equal(x, host)
        counts.append(counted.in_place)
    assert counts == [0, 1, 1]
