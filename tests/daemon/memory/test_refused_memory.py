"""The driver refuses memory that its budget promised, as when another program has just taken it."""

import json
import os
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.daemons import GPU_PROVIDERS, vkfuse
from support.oracle import equal
from support.replays import replayed, start_audited

import vkfuse as vf

MEBIBYTE = 1 << 20


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    """The variables that put scarce_memory.cpp in front of the driver, as a layer that is always on."""
    root = tmp_path_factory.mktemp("layer")
    (folder := root / "vulkan/implicit_layer.d").mkdir(parents=True)
    source, library = Path(__file__).with_name("scarce_memory.cpp"), root / "scarce_memory.so"
    subprocess.run(["g++", "-shared", "-fPIC", "-o", library, source], check=True)
    described = {
        "name": "VK_LAYER_VKFUSE_scarce_memory",
        "type": "GLOBAL",
        "library_path": str(library),
        "api_version": "1.3.0",
        "implementation_version": "1",
        "description": "Refuses memory",
        "functions": {"vkGetInstanceProcAddr": "GetInstanceProcAddr", "vkGetDeviceProcAddr": "GetDeviceProcAddr"},
        "disable_environment": {"AMPLE_MEMORY": "1"},
    }
    (folder / "scarce_memory.json").write_text(json.dumps({"file_format_version": "1.0.0", "layer": described}))
    return {"XDG_DATA_HOME": str(root)}


def values(seed, nbytes):
    return np.random.default_rng(seed).integers(0, 1000, nbytes // 4).astype(np.float32)


def allow(path, *numbers):
    """In one step, since the layer takes an empty file for no limit."""
    path.with_suffix(".new").write_text(" ".join(map(str, numbers)))
    path.with_suffix(".new").replace(path)


def so_far(path, daemon):
    """The bytes that are allocated, and how many allocations there have been."""
    return [int(number) for number in path.with_suffix(f".{daemon.pid}").read_text().split()]


@pytest.mark.parametrize("name", GPU_PROVIDERS)
@pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
def test_the_driver_may_begin_to_refuse_at_any_allocation(start_daemon, layer, tmp_path, name):
    allowed = tmp_path / "allowed"
    daemon = start_daemon(name, memory_limit="256MiB", further_variables=layer | {"SCARCE_MEMORY": str(allowed)})
    assert equal(kept := vf.asarray(values(0, 64)) + 1, values(0, 64) + 1)
    arrays, host = [], values(1, 17 * MEBIBYTE)
    for more in range(6):
        allow(allowed, 1 << 40, so_far(allowed, daemon)[1] + more)
        arrays.append(vf.asarray(host) + more)
        assert equal(arrays[-1], host + more)
    assert equal(kept + 1, values(0, 64) + 2) and vf.stats()["pid"] == daemon.pid


def test_a_replay_does_with_the_workspace_that_it_can_get(start_daemon, layer, tmp_path):
    allowed = tmp_path / "allowed"
    start_audited(start_daemon, tmp_path, "vulkan", layer | {"SCARCE_MEMORY": str(allowed)}, memory_limit="16MiB")
    x = vf.asarray(host := values(0, 1024))

    def run():
        with vf.fusion(False):
            assert equal(-abs(x), -host)

    run()
    allow(allowed, 0)  # its one slab is smaller than the usual workspace and that array
    with replayed():
        run()
        run()


@pytest.mark.parametrize("name", GPU_PROVIDERS)
def test_arrays_spill_and_come_back_when_the_driver_refuses(start_daemon, layer, tmp_path, name):
    allowed = tmp_path / "allowed"
    daemon = start_daemon(name, memory_limit="64MiB", further_variables=layer | {"SCARCE_MEMORY": str(allowed)})
    assert equal(vf.asarray(values(0, 64)) + 1, values(0, 64) + 1)
    allow(allowed, so_far(allowed, daemon)[0] + 18 * MEBIBYTE)

    expected = [values(seed, 1_500_000) for seed in range(12)]
    arrays = []
    for each in expected:
        arrays.append(vf.asarray(each) + 1)
        vf.eval(arrays[-1])
    # From here on not a byte is given: none for slabs, for downloads of any size, or for a client's memory.
    allow(allowed, 0)
    assert all(equal(array + 1, each + 2) for array, each in zip(arrays, expected, strict=True))
    assert all(equal(arrays[0][:size] + 1, expected[0][:size] + 2) for size in (4, 5000, 300_000))
    stats = vf.stats()
    assert stats["spilled_bytes"] > 0 and stats["groups_run"]["cpu"] == 0

    large = values(0, 8 * MEBIBYTE)
    with pytest.warns(vf.FallbackWarning, match="no room"):
        assert equal(vf.asarray(large) + 1, large + 1)
    allowed.unlink()
    assert equal(vf.asarray(large) + 1, large + 1)
    assert vf.stats()["groups_run"]["cpu"] == 1


@pytest.mark.parametrize("name", GPU_PROVIDERS)
def test_a_submission_that_the_driver_has_no_memory_for_is_made_again(start_daemon, layer, tmp_path, name):
    daemon = start_daemon(name, further_variables=layer | {"SCARCE_MEMORY": str(tmp_path / "allowed")})
    calls = ["CreateDescriptorPool", "AllocateDescriptorSets", "AllocateCommandBuffers", "BeginCommandBuffer"]
    calls += ["EndCommandBuffer", "QueueSubmit", *["CreateCommandPool"] * (name == "kompute")]
    vf.eval(x := vf.asarray(host := values(0, 64)) + 1)
    for count, call in enumerate([None, *calls], 1):  # the first builds the pipelines
        vf.sync()
        refusal = tmp_path / f"allowed.{daemon.pid}.vk{call}"
        if call is not None:
            refusal.touch()
        for _ in range(count):  # so that no earlier recording serves
            x[1:3] += 1
            host[1:3] += 1
        vf.eval(x)
        vf.sync()
        assert not refusal.exists() and equal(x, host + 1)
    assert vf.stats()["pid"] == daemon.pid


@pytest.mark.parametrize("name", GPU_PROVIDERS)
def test_a_pipeline_that_the_driver_has_no_memory_for_fails_only_its_read(start_daemon, layer, tmp_path, name):
    scarce = layer | {"SCARCE_MEMORY": str(tmp_path / "allowed")}
    daemon = start_daemon(name, disabled_features="warmup", further_variables=scarce)
    x, steps = vf.asarray(host := values(0, 64)), {"CreateComputePipelines": np.sign}
    if name == "kompute":  # each algorithm has a set of its own
        steps |= {"CreateDescriptorPool": np.negative, "AllocateDescriptorSets": np.square}
    for call, function in steps.items():
        vf.sync()
        (tmp_path / f"allowed.{daemon.pid}.vk{call}").touch()
        with pytest.raises(vf.OutOfMemory, match="could not build a pipeline"):
            (result := function(x)).numpy()
        assert equal(result, function(host))


@pytest.mark.parametrize("name", GPU_PROVIDERS)
@pytest.mark.parametrize("nbytes", [0, 80 * MEBIBYTE])
def test_a_device_that_is_full_from_the_start_is_named(layer, tmp_path, name, nbytes):
    allow(tmp_path / "allowed", nbytes)
    done = vkfuse("serve", "--provider", name, SCARCE_MEMORY=str(tmp_path / "allowed"), **layer)
    assert done.returncode == 1 and "has too little free memory" in " ".join(done.stderr.split())


@pytest.mark.parametrize("name", GPU_PROVIDERS)
def test_a_daemon_out_of_address_space_fails_only_the_request(start_daemon, name):
    daemon = start_daemon(name)
    kept = vf.asarray(host := values(0, MEBIBYTE)) + 1
    assert equal(kept, host + 1)
    mapped_nbytes = int(Path(f"/proc/{daemon.pid}/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    before = resource.prlimit(daemon.pid, resource.RLIMIT_AS)
    resource.prlimit(daemon.pid, resource.RLIMIT_AS, (mapped_nbytes + 600 * MEBIBYTE, before[1]))
    with pytest.raises(vf.OutOfMemory):
        (kept[:, None] + kept[:1500]).numpy()
    assert equal(kept + 1, host + 2) and vf.stats()["pid"] == daemon.pid
