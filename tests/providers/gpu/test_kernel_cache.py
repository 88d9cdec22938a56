"""Kernels are compiled once: not again for a new size or scalar, nor by the next daemon."""

import struct

import numpy as np
import pytest
from support.daemons import GPU_PROVIDERS
from support.oracle import assert_same, normal, read

import vkfuse as vf
from vkfuse_providers import diskcache


def compiled():
    return vf.stats()["kernels_compiled"]


@pytest.mark.one_gpu
@pytest.mark.parametrize("name", GPU_PROVIDERS)
def test_a_new_size_or_scalar_compiles_nothing(start_daemon, tmp_path, name):
    start_daemon(name, cache_dir=tmp_path)

    def run(rows, columns, number):
        x = vf.asarray(normal(rows, columns))
        for result in (x * number + 1, (x - number).sum(axis=1), x @ x.T + number, vf.image_normalize(x, gain=number)):
            read(name, result)

    at_start = compiled()
    run(100, 200, 0.5)
    after_first = compiled()
    run(100, 200, 0.0)
    run(104, 240, -3.0)
    run(92, 180, 1.0)
    assert at_start < after_first == compiled()


@pytest.mark.one_gpu
@pytest.mark.parametrize("name", GPU_PROVIDERS)
def test_the_next_daemon_compiles_only_what_was_damaged(start_daemon, tmp_path, name):
    daemon = start_daemon(name, cache_dir=tmp_path)

    def run_and_stop():
        assert_same(read(name, vf.asarray(np.float32([1, 2])) * 3), np.float32([3, 6]))
        count = compiled()
        daemon.stop()
        return count

    total = run_and_stop()
    files = sorted(tmp_path.rglob("*.spv"))
    assert len(files) == total >= 2
    whole_files = [file.read_bytes() for file in files]
    daemon.start()
    assert run_and_stop() == 0
    files[0].write_bytes(whole_files[0][:100])
    files[1].write_bytes(whole_files[1][:-8] + bytes(8))
    daemon.start()
    assert run_and_stop() == 2
    assert [file.read_bytes() for file in files] == whole_files


@pytest.mark.one_gpu
@pytest.mark.parametrize("name", GPU_PROVIDERS)
def test_a_cache_that_cannot_be_written_costs_only_time(start_daemon, tmp_path, name):
    (tmp_path / "file").touch()
    start_daemon(name, cache_dir=tmp_path / "file" / "cache")
    assert_same(read(name, vf.asarray(np.float32([1, 2])) * 3), np.float32([3, 6]))


def test_the_pipeline_cache_of_vulkan_is_written_and_mends_itself(start_daemon, tmp_path):
    daemon = start_daemon("vulkan", cache_dir=tmp_path)
    daemon.stop()
    (file,) = (tmp_path / "pipelines").iterdir()
    # The header that Vulkan lays down: its own length, its version, the vendor, the device and the cache's name.
    header = diskcache.load(file)[:32]
    assert (struct.unpack("<2I", header[:8]), header[16:].hex()) == ((32, 1), file.name)
    for damaged in (file.read_bytes()[:-1], file.read_bytes()[:32] + b"\xff" * 4096):
        file.write_bytes(damaged)
        daemon.start()
        assert_same(read("vulkan", vf.asarray(np.float32([1, 2])) * 3), np.float32([3, 6]))
        daemon.stop()
        assert diskcache.load(file)[:32] == header
