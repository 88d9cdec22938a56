"""Three workers on two daemons, of which two share the first."""

import gc
import os
import pickle
import runpy
import subprocess
import sys
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import wait
from distributed.core import error_message
from support.clusters import daemon_pid, kill, kill_daemon_once, local_cluster
from support.daemons import OPTIMISED, PATIENCE_S, ROOT, wait_until
from support.oracle import assert_same, assert_within, normal, wide

import vkfuse as vf
import vkfuse.dask
from vkfuse_plan import errors

LIMIT = 1 << 20
EXAMPLE = ROOT / "examples" / "dask_pca.py"
VALUES = normal(96, 64)


class Rig:
    def __init__(self, client, daemons):
        self.client, self.daemons = client, daemons
        self.register()

    def register(self):
        self.client.register_plugin(vkfuse.dask.Daemons(runtime_dirs=[each.runtime_dir for each in self.daemons]))

    def workers(self):
        """The workers of each daemon."""
        pids = self.client.run(daemon_pid)
        return [[name for name, pid in pids.items() if pid == each.status()["pid"]] for each in self.daemons]

    def totals(self):
        figures = [each.status() for each in self.daemons]
        totals = Counter({"groups": sum(sum(each["groups_run"].values()) for each in figures)})
        for name in ("uploaded_bytes", "downloaded_bytes", "resident_bytes"):
            totals[name] = sum(each[name] for each in figures)
        return totals

    def since(self, before, *names):
        now = self.totals()
        return [now[name] - before[name] for name in names]

    def on(self, worker, function, *args):
        future = self.client.submit(function, *args, workers=[worker], pure=False)
        wait(future, PATIENCE_S)
        return future

    def kill_first_daemon(self):
        kill(self.daemons[0].status()["pid"])


@pytest.fixture(scope="module")
def _rig(start_module_daemon, tmp_path_factory):
    daemons = [start_module_daemon("cpu", host_memory_limit=LIMIT) for _ in range(2)]
    # The client and the scheduler have no daemon, and may not start one.
    os.environ["VKFUSE_RUNTIME_DIR"] = str(tmp_path_factory.mktemp("nowhere"))
    with local_cluster(3) as client:
        client.run(gc.disable)  # a chunk that only a collection frees may stay resident for hours
        yield Rig(client, daemons)


@pytest.fixture
def rig(_rig):
    yield _rig
    for daemon in _rig.daemons:
        wait_until(daemon.status, "the daemon runs")
        assert "Traceback" not in daemon.read_output()


@pytest.fixture
def quiet_rig(rig):
    """Earlier tests' chunks have all been given back."""
    wait_until(lambda: not rig.totals()["resident_bytes"], "no chunk is left")
    return rig


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Three patterns and noise, under a brightness and a contrast of each image's own."""
    count, rng = 17_000, np.random.default_rng(0)
    pixels = (normal(count, 3) * np.float32([3, 2, 1])) @ normal(3, 64) + normal(count, 64)
    values = pixels * rng.uniform(1, 9, (count, 1)) + rng.uniform(0, 200, (count, 1))
    np.save(path := tmp_path_factory.mktemp("images") / "images.npy", values.astype(np.float32).reshape(-1, 8, 8))
    assert path.stat().st_size > 4 * LIMIT
    return path


def check_pca(path, variances, axes, scores):
    x = wide(np.load(path)).reshape(-1, 64)
    rows = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
    values, vectors = (each[..., :-4:-1] for each in np.linalg.eigh(np.cov(rows, rowvar=False)))
    vectors = vectors * np.sign((vectors * axes).sum(0))
    assert_within(variances, values, 1e-5 * values)
    assert_within(axes, vectors, 1e-5)
    assert_within(scores, (rows - rows.mean(0)) @ vectors, 1e-4)


def chunked(values=VALUES, rows=16):
    return da.from_array(values, (rows, -1)).to_backend("vkfuse")


def test_workers_are_spread_over_the_daemons(rig):
    assert list(map(len, rig.workers())) == [2, 1]


def test_a_task_is_one_group_and_its_chunk_stays(quiet_rig):
    """A task reads one byte of each new array, to learn whether it failed."""
    rig, before = quiet_rig, quiet_rig.totals()
    x = chunked()
    y = (da.sqrt(x * x + 1) * 2 - x).persist()
    wait(y, PATIENCE_S)
    assert rig.since(before, "groups", "uploaded_bytes", "downloaded_bytes") == [6, VALUES.nbytes, 6]
    wait_until(lambda: rig.totals()["resident_bytes"] == VALUES.nbytes, "only the results are held")
    before = rig.totals()
    holders = rig.client.who_has(y)
    sums = [rig.on(holders[each.key][0], lambda b: (b * b).sum(1), each) for each in rig.client.futures_of(y)]
    assert rig.since(before, "groups", "uploaded_bytes", "downloaded_bytes") == [6, 0, 6]
    expected = (np.sqrt(wide(VALUES) ** 2 + 1) * 2 - VALUES) ** 2
    total = sum(np.asarray(each).sum() for each in rig.client.gather(sums))
    assert total == pytest.approx(expected.sum(), 1e-6)
    assert rig.since(before, "downloaded_bytes") == [6 + len(VALUES) * 4]


def test_a_slice_does_not_keep_its_chunk_resident(quiet_rig):
    rig = quiet_rig
    row = rig.on(rig.workers()[0][0], lambda: (vf.asarray(VALUES) + 1)[3])
    wait_until(lambda: rig.totals()["resident_bytes"] == VALUES[3].nbytes, "only the row is held")
    assert_same(row.result(), VALUES[3] + 1)


def test_chunks_travel_by_value_between_daemons_and_by_ticket_within_one(rig):
    (first, second), (other,) = rig.workers()
    chunk = rig.on(first, lambda: {"x": vf.asarray(VALUES), "count": 2})
    before = rig.totals()
    near = rig.on(second, lambda part: part["x"] * part["count"], chunk)
    assert rig.since(before, "downloaded_bytes", "uploaded_bytes") == [1, 0]
    far = [rig.on(other, lambda part: part["x"] * part["count"], chunk) for _ in range(2)]
    assert rig.since(before, "downloaded_bytes", "uploaded_bytes") == [VALUES.nbytes + 4, VALUES.nbytes]
    for each in rig.client.gather([near, *far]):
        assert_same(each, VALUES * 2)


def test_an_error_belongs_to_the_task_that_made_it(rig):
    stray = rig.client.submit(lambda: vf.asarray(VALUES)[vf.asarray([0, 50]) * 2])
    assert isinstance(stray.exception(PATIENCE_S), IndexError)


@pytest.mark.parametrize("kind", [each for each in vars(errors).values() if isinstance(each, type)])
def test_each_of_our_errors_can_reach_the_client(kind):
    assert type(pickle.loads(error_message(kind("why"))["exception"].data)) is kind


def test_dask_arrays_work_across_daemons(rig):
    x = da.from_array(VALUES, (20, 30)).to_backend("vkfuse")
    found = dask.compute(x.T @ x, x.std(0), x.argmax(1), x.rechunk((50, 7))[::-1].cumsum(0)[-1])
    exact = wide(VALUES)
    for ours, expected in zip(found, (exact.T @ exact, exact.std(0), exact.argmax(1), exact.sum(0)), strict=True):
        assert type(ours) is vf.Array
        np.testing.assert_allclose(np.asarray(ours), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("repeats", "is_killed"), [(1, False), (1, True), (12, False)])
def test_rechunking_from_peer_to_peer(quiet_rig, tmp_path, repeats, is_killed):
    """Dask has one format for parts below 64 KiB, and another for the rest."""

    def trip(block):
        vf.eval(block := block + 1)
        if is_killed:
            kill_daemon_once(tmp_path / "killed")
        return block

    rig, values = quiet_rig, np.tile(VALUES, (repeats, 1))
    x = chunked(values, 48 * repeats)
    with dask.config.set({"array.chunk-size": 1}):  # or Dask would first join the chunks
        columns = x.map_blocks(trip, meta=x._meta).rechunk((-1, 32), method="p2p").persist()
    parts = rig.client.gather(rig.client.futures_of(columns))
    assert {type(each) for each in parts} == {vf.Array}
    assert_same(columns.to_backend("numpy").compute(), values + 1)


@pytest.mark.parametrize("repeats", [1, 24])
def test_bfloat16_is_rechunked_between_peers(quiet_rig, repeats):
    values = np.tile(VALUES, (repeats, 1)).astype(vf.bfloat16)
    with dask.config.set({"array.chunk-size": 1}):
        columns = chunked(values, 48 * repeats).rechunk((-1, 32), method="p2p").persist()
    found = columns.compute()
    assert (type(found), found.dtype, found.tobytes()) == (vf.Array, vf.bfloat16, values.tobytes())


def test_resident_chunks_are_not_the_workers_memory(quiet_rig):
    def spill_all(dask_worker):
        held = dask_worker.data.fast.total_weight
        while dask_worker.data.fast:
            dask_worker.data.evict()
        return held, dask_worker.data.spilled_total.memory

    rig, (worker,) = quiet_rig, quiet_rig.workers()[1]
    ours, numpys = rig.on(worker, vf.asarray, VALUES), rig.on(worker, lambda: VALUES[:10].copy())
    before = rig.totals()
    assert rig.client.run(spill_all, workers=[worker])[worker] == (VALUES[:10].nbytes,) * 2
    assert rig.since(before, "downloaded_bytes", "resident_bytes") == [0, 0]
    assert rig.client.nbytes([ours.key], summary=False) == {ours.key: VALUES.nbytes}
    assert_same(rig.on(worker, lambda a, b: a[:10] - b, ours, numpys).result(), np.zeros((10, 64), np.float32))


def test_more_persisted_chunks_than_the_daemons_hold_move_to_the_workers(quiet_rig, images):
    rig, x = quiet_rig, (vkfuse.dask.load(images, (425, 8, 8)) * 2).persist()
    wait(x, PATIENCE_S)
    assert 0 < rig.totals()["resident_bytes"] <= 2 * LIMIT < x.nbytes
    assert_same((x - 1).max(0).compute(), np.load(images).max(0) * 2 - 1)


def test_a_task_that_can_never_fit_fails(rig):
    with pytest.raises(vf.OutOfMemory):
        rig.client.submit(lambda: vf.arange(LIMIT) + 1).result(PATIENCE_S)


def test_a_task_that_always_kills_its_daemon_fails(rig):
    def poison():
        kill(daemon_pid())
        raise vf.DaemonLost("as a plan would that crashes the driver")

    error = rig.on(rig.workers()[1][0], poison).exception()
    assert isinstance(error, vf.DaemonLost) and "was tried 4 times" in error.__notes__[-1]


def counted(path):
    with path.open("a") as file:
        file.write("x")
    return vf.asarray(VALUES) + 1


def test_persisted_chunks_come_back_unasked(rig, tmp_path):
    (first, _), (other,) = rig.workers()
    lost, kept = (rig.on(worker, counted, tmp_path / name) for worker, name in ((first, "lost"), (other, "kept")))
    rig.kill_first_daemon()
    wait_until(lambda: (tmp_path / "lost").read_text() == "xx", "it has been computed again")
    for each in rig.client.gather([lost, kept]):
        assert_same(each, VALUES + 1)
    assert [(tmp_path / name).read_text() for name in ("lost", "kept")] == ["xx", "x"]


@pytest.mark.parametrize("asker", ["client", "holder", "neighbour", "stranger"])
def test_a_lost_chunk_is_computed_again_for_whoever_asks(rig, asker):
    """The holder's own watch is held back, so that the request is what finds the loss."""

    def watch(dask_worker, action):
        getattr(dask_worker.periodic_callbacks["vkfuse"], action)()

    (holder, neighbour), (stranger,) = rig.workers()
    workers = {"holder": holder, "neighbour": neighbour, "stranger": stranger}
    chunk = rig.on(holder, lambda: vf.asarray(VALUES) + 1)
    rig.client.run(watch, action="stop")
    try:
        rig.kill_first_daemon()
        asked = chunk if asker == "client" else rig.on(workers[asker], lambda x: x * 1, chunk)
        assert_same(asked.result(PATIENCE_S), VALUES + 1)
    finally:
        rig.client.run(watch, action="start")


def test_arrays_in_the_graph_outlive_a_daemon(rig, tmp_path):
    def add(x):
        y = x + 1
        vf.eval(y)
        kill_daemon_once(tmp_path / "killed")
        return y + x

    given = rig.client.submit(vf.asarray, VALUES).result()
    assert_same(rig.client.submit(add, given).result(PATIENCE_S), VALUES + 1 + VALUES)
    assert_same((da.from_array(given, (40, -1)) * 2).compute(), VALUES * 2)


def test_other_results_pass_untouched(rig):
    def ring():
        (items := [{"count": 1}]).append(items)
        return items

    worker = rig.workers()[0][0]
    assert rig.on(worker, lambda items: items[1] is items, rig.on(worker, ring)).result() is True


def test_pca_when_a_daemon_is_killed_midway(quiet_rig, images, tmp_path):
    def trip(block, block_id=None):
        if block_id[0] == 20:
            kill_daemon_once(tmp_path / "killed")
        return block

    rig, x = quiet_rig, vkfuse.dask.load(images, (425, 8, 8))
    restarts = sum(each.status()["restarts"] for each in rig.daemons)
    check_pca(images, *runpy.run_path(EXAMPLE)["pca"](x.map_blocks(trip, meta=x._meta), 3))
    assert sum(each.status()["restarts"] for each in rig.daemons) == restarts + 1


def test_registering_again_keeps_the_chunks(rig):
    x = (chunked() + 1).persist()
    wait(x, PATIENCE_S)
    rig.register()
    assert list(map(len, rig.workers())) == [2, 1]
    assert_same((x * 2).compute(), (VALUES + 1) * 2)


def test_a_worker_that_restarts_or_joins_fills_the_gap(rig):
    (worker,) = rig.workers()[1]
    kill(rig.client.run(os.getpid, workers=[worker])[worker])
    wait_until(lambda: worker not in (now := rig.client.nthreads()) and len(now) == 3, "it has been restarted")
    rig.client.cluster.scale(4)
    rig.client.wait_for_workers(4, PATIENCE_S)
    pids = [rig.on(each, daemon_pid).result() for each in rig.client.nthreads()]
    assert Counter(pids) == {each.status()["pid"]: 2 for each in rig.daemons}


def test_workers_without_a_daemon_retire_and_the_last_ones_fail(rig):
    """This ends the cluster."""
    rig.client.run(lambda: setattr(sys.modules["vkfuse._client.session"], "RESTART_TIMEOUT_S", 0.1))
    survivors, x = set(rig.workers()[1]), (chunked(rows=4) + 1).persist()
    wait(x, PATIENCE_S)
    rig.daemons[0].kill()
    assert_same(x.compute(), VALUES + 1)
    for worker in rig.client.nthreads().keys() - survivors:
        rig.client.submit(vf.sync, workers=[worker], allow_other_workers=True, pure=False).result(PATIENCE_S)
    wait_until(lambda: rig.client.nthreads().keys() == survivors, "the others have retired")
    rig.daemons[1].kill()
    with pytest.raises(vf.DaemonLost, match="no daemon runs"):
        x.compute()
    for each in rig.daemons:
        each.start()


def test_the_example_with_a_gpu_daemon(start_module_daemon, images, tmp_path):
    limits = {"memory_limit": LIMIT, "host_memory_limit": LIMIT}
    daemons = [start_module_daemon(name, further_variables=OPTIMISED, **limits) for name in ("kompute", "cpu")]
    options = ["--components=3", "--chunk=108800B", "--runtime-dirs", *(each.runtime_dir for each in daemons)]
    environment = os.environ | {"VKFUSE_PROVIDER": "auto", "VKFUSE_RUNTIME_DIR": str(tmp_path / "nowhere")}
    command = [sys.executable, EXAMPLE, images, tmp_path / "out.npz", *options]
    output = subprocess.check_output(command, env=environment, text=True, timeout=2 * PATIENCE_S)
    assert output == "3 components of 17000 images, in 40 chunks\n"
    with np.load(tmp_path / "out.npz") as found:
        check_pca(images, **found)
    figures = [each.status() for each in daemons]
    assert all(each["groups_run"][each["provider"]] for each in figures)
    # Each pass uploads the file once. Only moments and scores come back.
    assert 2 <= sum(each["uploaded_bytes"] for each in figures) / images.stat().st_size < 2.25
    assert sum(each["downloaded_bytes"] for each in figures) < 0.25 * images.stat().st_size
