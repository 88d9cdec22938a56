"""A name holds lists, tuples and dicts of arrays, which are replaced and stored as one."""

import collections
import json
import os
import subprocess
import sys
import time
from typing import NamedTuple

import msgspec
import numpy as np
import pytest
from support.daemons import PATIENCE_S, run_python, wait_until
from support.oracle import equal

import vkfuse as vf
from vkfuse._client.session import session
from vkfuse_plan.limits import CHUNK_NBYTES

VALUES = np.arange(600, dtype=np.float32).reshape(20, 30)
MEBIBYTE = 1 << 20


class Layer(NamedTuple):
    weight: object
    bias: object


@pytest.fixture
def daemon(start_daemon, tmp_path):
    return start_daemon(state_dir=tmp_path)


@pytest.fixture
def files(tmp_path):
    return lambda pattern="*.*": sorted(tmp_path.glob(f"arrays-v1/{os.geteuid()}/{pattern}"))


def restart(daemon):
    daemon.kill()
    daemon.start()


def assert_same(found, given):
    if isinstance(given, dict | list | tuple):
        assert (type(found), len(found)) == (type(given), len(given))
        if isinstance(given, dict):
            assert [(type(key), key) for key in found] == [(type(key), key) for key in given]
        for key in given if isinstance(given, dict) else range(len(given)):
            assert_same(found[key], given[key])
    else:
        assert type(found) is vf.Array and found.dtype == given.dtype and equal(found, given)


def every_kind(convert):
    x = convert(VALUES)
    return {
        "layers": [Layer(x, x[0] * 2), Layer(x.T, convert(np.int8([1, 2, 3])))],
        "é\0": collections.OrderedDict(z=x, a=x.reshape(-1), m=(x.sum(), x[:0], convert(np.complex64([1j])))),
        3: {True: [], ("a", 1): {}, "3": ((), [[]])},
    }


@pytest.mark.parametrize("name", ["cpu", "vulkan", "kompute"])
def test_a_tree_comes_back_as_it_was_given_also_after_a_restart(start_daemon, tmp_path, files, name):
    daemon, expected = start_daemon(name, state_dir=tmp_path), every_kind(np.asarray)
    large = np.random.default_rng(0).integers(0, 255, CHUNK_NBYTES + 12345, np.uint8)
    vf.publish("own", own := every_kind(vf.asarray), persist=True)
    vf.publish("host", [expected, large, *VALUES], persist=True)
    assert_same(found := vf.lookup("own"), expected)
    restart(daemon)
    for tree in (own, found, vf.lookup("own")):
        assert_same(tree, expected)
    assert_same(vf.lookup("host"), [expected, large, *VALUES])
    assert len(files()) == 4


def test_lists_of_numbers_are_arrays_and_other_containers_are_their_plain_kind(daemon):
    for given, expected in [
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        ((np.float16(1), np.float16(2)), np.float16([1, 2])),
        ({"step": 3, "scale": [0.5, 2.0]}, {"step": np.array(3), "scale": np.float32([0.5, 2])}),
        ([VALUES, 1], [VALUES, np.array(1)]),
        (collections.defaultdict(list, {np.int64(1): VALUES, np.str_("a"): VALUES}), {1: VALUES, "a": VALUES}),
        *[(each, each) for each in ([], (), {}, [VALUES], Layer(VALUES[:0], {}))],
    ]:
        vf.publish("m", given, persist=True)
        assert_same(vf.lookup("m"), expected)


def test_a_named_tuple_keeps_its_fields_where_its_class_is_unknown(daemon):
    vf.publish("m", Layer(VALUES, VALUES[1]))
    script = "import vkfuse as vf; m = vf.lookup('m'); print(type(m).__name__, m._fields, m.bias[0].item())"
    assert run_python(script, daemon.environment) == "Layer ('weight', 'bias') 30.0"


def test_what_cannot_be_published_is_named_and_changes_nothing(daemon):
    vf.publish("m", [VALUES])
    looped = {}
    looped["self"] = [looped]
    for given, error, text in [
        ({"a": [VALUES, None]}, TypeError, r"x\['a'\]\[1\] is not an array"),
        ({"a": "text"}, TypeError, r"x\['a'\] is not an array"),
        ({"a": {VALUES.dtype}}, TypeError, r"x\['a'\] is not an array"),
        ({"a": [[1, 2], [3]]}, ValueError, r"x\['a'\] is not an array"),
        ({"a": {1.5: VALUES}}, TypeError, r"x\['a'\] has the key 1.5"),
        ({1 << 70: VALUES}, TypeError, "has the key"),
        ({"\udc80": VALUES}, ValueError, "surrogates"),
        (looped, ValueError, "contain itself"),
        ([VALUES] * 70_000, vf.Error, "at most 65536"),
        ({"k" * (9 << 20): VALUES}, vf.Error, "keys"),
        ([VALUES, vf.asarray(VALUES)[vf.asarray([20])]], IndexError, "out of bounds"),
    ]:
        with pytest.raises(error, match=text):
            vf.publish("m", given)
        assert_same(vf.lookup("m"), [VALUES])


def test_an_array_that_occurs_twice_is_kept_once_and_written_to_apart(daemon, files):
    x = vf.asarray(VALUES)
    vf.publish("m", [x, x, x.reshape(-1), VALUES, VALUES], persist=True)
    assert vf.stats()["published_bytes"] == np.load(*files("*.npy")).nbytes == 2 * VALUES.nbytes
    restart(daemon)
    first, second, *_ = vf.lookup("m")
    assert (vf.stats()["published"], vf.stats()["resident_bytes"]) == (1, 2 * VALUES.nbytes)
    first += 1
    assert equal(second, VALUES)
    vf.unpublish("m")
    del first, second, _
    assert (vf.stats()["resident_bytes"], files()) == (0, [])


def test_thousands_of_arrays_take_few_requests_and_two_files(daemon, files):
    x = vf.asarray(np.arange(2000))
    with session.lock:  # or the background thread would add requests of its own
        before = vf.stats()["requests"]
        tree = {f"layer {n}": np.full(3, n) if n % 2 else x[n] + np.int64(0) for n in range(2000)}
        vf.publish("m", tree, persist=True)
        assert vf.stats()["requests"] - before < 50 and len(files()) == 2
        restart(daemon)
        before = vf.stats()["requests"]
        found = vf.lookup("m")
        assert vf.stats()["requests"] - before == 3
    assert [each.numpy().max() for each in found.values()] == list(range(2000))


def test_a_tree_counts_as_a_whole_against_its_users_limit(start_daemon):
    start_daemon(client_memory_limit="10MiB")
    vf.publish("other", np.zeros(3 * MEBIBYTE, np.uint8))
    for value in (1, 2):  # the old tree makes room for the new
        vf.publish("m", [np.full(2 * MEBIBYTE, value, np.uint8) for _ in range(3)])
    kept = vf.lookup("m")
    with pytest.raises(vf.OutOfMemory, match="published"):  # but not what the new one keeps of it
        vf.publish("m", [*kept, lazy := kept[0] + 1])
    assert vf.stats()["published_bytes"] == 9 * MEBIBYTE and len(vf.lookup("m")) == 3
    vf.publish("m", [*kept[1:], lazy, lazy])
    assert [int(each[0]) for each in vf.lookup("m")] == [2, 2, 3, 3]


WRITER = """
import itertools, numpy as np, vkfuse as vf
try:
    for n in itertools.count(int(vf.lookup("m")[0].numpy()[0]) + 1):
        vf.publish("m", [np.full(2000, n) for _ in range(50 + n % 3)])
        print(n, flush=True)
except vf.DaemonLost:
    pass
"""


def whole_value():
    found = vf.lookup("m")
    (value,) = np.unique([each.numpy() for each in found])
    assert len(found) == 50 + value % 3
    return value


def test_readers_and_a_restart_after_a_kill_see_one_whole_tree(daemon, files):
    vf.publish("m", [np.full(2000, 0)] * 50, persist=True)
    for delay_s in np.random.default_rng(0).uniform(0, 0.02, 4):
        goal = whole_value() + 3
        with subprocess.Popen([sys.executable, "-c", WRITER], env=daemon.environment, stdout=subprocess.PIPE) as writer:
            wait_until(lambda: whole_value() >= goal, "the tree has been replaced")  # noqa: B023
            time.sleep(delay_s)
            daemon.kill()
            writer.kill()
            last = int(writer.communicate(timeout=PATIENCE_S)[0].split()[-1])
        daemon.start()
        assert last <= whole_value() <= last + 2 and len(files()) == 2


@pytest.mark.parametrize(
    ("suffix", "old", "new"), [("json", b"float32", b"int32"), ("json", b'"b"', b'"c"'), ("npy", b"\x80?", b"\x81?")]
)
def test_a_changed_tree_is_damaged_as_a_whole(daemon, files, suffix, old, new):
    vf.publish("m", {"a": VALUES, "b": VALUES + 1}, persist=True)
    held, (path,) = vf.lookup("m")["b"], files(f"*.{suffix}")
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    restart(daemon)
    for use in (lambda: vf.lookup("m"), held.numpy):
        with pytest.raises(vf.ArrayDamaged):
            use()
    assert vf.stats()["resident_bytes"] == 0 and len(files()) == 2


def test_a_daemon_from_before_trees_can_read_the_record_of_an_array_and_not_that_of_a_tree(daemon, files):
    """It sweeps no files beside a record that it cannot read, and would serve a tree's bytes if it could."""
    fields = [("name", str), ("dtype", str), ("shape", list[int]), ("is_public", bool), ("version", str)]
    first_record = msgspec.defstruct("Record", fields)
    vf.publish("m", VALUES, persist=True)
    assert msgspec.json.decode(files("*.json")[0].read_bytes(), type=first_record).shape == [20, 30]
    vf.publish("m", [VALUES, VALUES[1]], persist=True)
    with pytest.raises(ValueError, match="dtype"):
        msgspec.json.decode(raw := files("*.json")[0].read_bytes(), type=first_record)
    assert equal(np.load(*files("*.npy"))[json.loads(raw)["offsets"][1] :].view(np.float32), VALUES[1])


def test_a_tree_that_a_jitted_function_looks_up_is_live(daemon):
    traces = []

    @vf.jit
    def apply(x):
        traces.append(1)
        model = vf.lookup("m")
        for layer in model["layers"]:
            x = x * layer.weight + layer.bias
        return x + sum(model["rest"].values())

    for n, count in [(1, 2), (2, 2), (3, 2), (4, 3)]:
        vf.publish("m", {"layers": [Layer(VALUES * 0 + n, VALUES)] * count, "rest": {"a": VALUES * n}})
        assert equal(apply(VALUES * 0), VALUES * sum(n**power for power in range(count)) + VALUES * n)
    assert len(traces) == 2


@pytest.mark.providers("cpu")
def test_the_daemon_checks_trees_itself(peer):
    peer.ask(["upload", 0, ["uint8", 4], 0, b"1234"])
    leaf, pair = ["array", "uint8", [4]], ["container", "list", 2, [], ""]
    for tree, arrays in [
        ([pair, leaf], [0]), ([leaf, leaf], [0, 0]), ([pair, leaf, leaf], [0]), ([pair, leaf, leaf], [0, 0, 0]),
        ([["container", "dict", 1, [], ""], leaf], [0]), ([["container", "list", 1 << 60, [], ""]], []),
    ]:  # fmt: skip
        assert peer.ask(["publish", "m", tree, arrays, True, False])[1][0] in ("ProtocolError", "ValueError")
    assert vf.published() == []
