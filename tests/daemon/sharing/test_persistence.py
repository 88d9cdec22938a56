"""What `publish(persist=True)` has returned from is there after any end of the daemon."""

import errno
import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
from support.oracle import equal

import vkfuse as vf
from vkfuse_plan.dtypes import DTYPES
from vkfuse_plan.limits import CHUNK_NBYTES

VALUES = np.arange(6000, dtype=np.float32).reshape(20, 300)
NAMES = ["", ".", "..", "../../x", "/etc/x", "a\0b", "a\nb", "%s {0} $HOME *", "É", "é", "e\u0301", "😀" * 256, " "]


@pytest.fixture
def daemon(start_daemon, tmp_path):
    return start_daemon(state_dir=tmp_path / "state [1] \udce9")


@pytest.fixture
def files(tmp_path):
    return lambda pattern="*.*": sorted(tmp_path.glob(f"*/arrays-v1/{os.geteuid()}/{pattern}"))


def restart(daemon):
    daemon.kill()
    daemon.start()


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape, np.asarray(actual).tobytes()) == (
        expected.dtype, expected.shape, expected.tobytes(),
    )  # fmt: skip


def test_every_kind_of_array_and_of_name_comes_back_from_plain_npy_files(start_daemon, tmp_path, files):
    daemon = start_daemon("vulkan", state_dir=tmp_path / "state")
    stored = {name: VALUES[0, :77].astype(dtype) for name, dtype in DTYPES.items()}
    stored |= {name: VALUES + number for number, name in enumerate(NAMES)}
    stored |= {"empty": VALUES[:0], "0-d": VALUES[1, 1, ...], "transposed": VALUES.T}
    stored["large"] = np.random.default_rng(0).integers(0, 255, CHUNK_NBYTES + 12345, np.uint8)
    for name, values in stored.items():
        vf.publish(name, values, persist=True)
    vf.publish("passing", VALUES)
    restart(daemon)
    assert vf.published() == sorted(stored) and vf.stats()["resident_bytes"] == 0
    for name, values in stored.items():
        assert_same(vf.lookup(name), values)
    for path in files("*.json"):
        record = json.loads(path.read_text())
        assert_same(np.load(path.with_suffix(f".{record['version']}.npy")), stored[record["name"]])
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {*files(), tmp_path / "state/arrays-v1/lock"}


def test_unpublish_and_persist_false_remove_the_stored_copy(daemon, files):
    for name in ("a", "b", "c", "c"):
        vf.publish(name, VALUES, persist=True)
    vf.unpublish("a")
    vf.publish("b", VALUES + 1, persist=False)
    assert len(files()) == 2
    restart(daemon)
    assert vf.published() == ["c"]
    vf.unpublish("c")
    assert files() == []


def test_a_name_stays_on_disk_unless_the_call_says_otherwise(daemon, files):
    vf.publish("m", VALUES, persist=True)
    for value in (VALUES + 1, VALUES[:0], VALUES + 2):  # all but the first over a name that has not been looked up
        vf.publish("m", value)
        restart(daemon)
    assert equal(vf.lookup("m"), VALUES + 2)
    for suffix in ("npy", "json"):
        os.truncate(*files(f"*.{suffix}"), 5)
        restart(daemon)
        vf.publish("m", VALUES + 3)
        restart(daemon)
        assert equal(vf.lookup("m"), VALUES + 3) and len(files()) == 2
    vf.unpublish("m")
    vf.publish("m", VALUES)
    assert files() == []


def test_a_persisted_array_that_a_client_holds_outlives_the_daemon_unless_it_was_replaced(daemon):
    vf.publish("kept", own := vf.asarray(VALUES), persist=True)
    vf.publish("replaced", VALUES, persist=True)
    found, stale = vf.lookup("kept"), vf.lookup("replaced")
    lazy, passed = found[3] * 2, pickle.loads(ForkingPickler.dumps(found.reshape(-1)))
    vf.publish("replaced", VALUES + 1, persist=True)
    restart(daemon)
    assert equal(lazy, VALUES[3] * 2) and equal(own + found, VALUES * 2) and equal(passed, VALUES.ravel())
    with pytest.raises(vf.ArrayLost):
        stale.numpy()


WRITER = """
import itertools, numpy as np, vkfuse as vf
try:
    for n in itertools.count(int(vf.lookup("m").numpy()[0]) + 1):
        vf.publish("m", np.full(200_000 + n, n), persist=True)
        print(n, flush=True)
except vf.DaemonLost:
    pass
"""


def test_a_kill_at_any_moment_leaves_the_last_value_or_the_next(daemon, files):
    vf.publish("m", np.full(200_000, 0), persist=True)
    for delay_s in np.random.default_rng(0).uniform(0, 0.02, 4):
        with subprocess.Popen([sys.executable, "-c", WRITER], env=daemon.environment, stdout=subprocess.PIPE) as writer:
            last = writer.stdout.readline()
            time.sleep(delay_s)
            daemon.kill()
            writer.kill()
            last = int([last, *writer.stdout][-1])
        daemon.start()
        (value,) = np.unique(found := vf.lookup("m").numpy())
        assert value in (last, last + 1, last + 2) and found.size == 200_000 + value and len(files()) == 2


def test_a_full_disk_raises_and_keeps_the_old_value(daemon, files):
    vf.publish("m", VALUES, persist=True)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
    with pytest.raises(vf.StorageError, match="'m' keeps its old value") as caught:
        vf.publish("m", np.ones(1 << 20), persist=True)
    assert isinstance(caught.value, OSError) and caught.value.errno == errno.EFBIG
    assert equal(vf.lookup("m"), VALUES) and len(files()) == 2
    restart(daemon)
    assert equal(vf.lookup("m"), VALUES)


def _flip_a_bit(path):
    raw = bytearray(path.read_bytes())
    raw[-5] ^= 1
    path.write_bytes(raw)


DAMAGE = {
    "cut short": ("npy", lambda path: os.truncate(path, 1000)),
    "emptied": ("npy", lambda path: os.truncate(path, 0)),
    "deleted": ("npy", Path.unlink),
    "another shape": ("npy", lambda path: np.save(path, VALUES.T.copy())),
    "a bad header": ("npy", lambda path: path.write_bytes(path.read_bytes().replace(b"}", b"("))),
    "one bit": ("npy", _flip_a_bit),
    "a bad record": ("json", lambda path: path.write_bytes(b'{"name": "\xff')),
}


def test_a_damaged_array_is_reported_by_name_and_the_rest_load(daemon, files):
    vf.publish("whole", VALUES, persist=True)
    for name, (suffix, damage) in DAMAGE.items():
        before = set(files(f"*.{suffix}"))
        vf.publish(name, VALUES, persist=True)
        damage(*set(files(f"*.{suffix}")) - before)
    restart(daemon)
    for name in DAMAGE:
        with pytest.raises(vf.ArrayDamaged, match=name):
            vf.lookup(name)
        assert name == "a bad record" or repr(name) in daemon.log.read_text()
    assert (vf.published(), vf.stats()["damaged"], vf.stats()["resident_bytes"]) == (["whole"], len(DAMAGE), 0)
    assert equal(vf.lookup("whole"), VALUES)
    for name in DAMAGE:
        vf.publish(name, VALUES, persist=True)
        assert equal(vf.lookup(name), VALUES)
    assert len(files()) == 2 + 2 * len(DAMAGE)
    for name in DAMAGE:
        vf.unpublish(name)
    assert len(files()) == 2


def test_the_first_format_stays_readable(start_daemon, tmp_path):
    shutil.copytree(Path(__file__).with_name("arrays-v1"), tmp_path / f"arrays-v1/{os.geteuid()}")
    start_daemon(state_dir=tmp_path)
    assert_same(vf.lookup("weights/é"), np.float16([[1, 2, 3], [4, 5, 6]]))
