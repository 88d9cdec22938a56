"""Which row of speeds a device gets, and what `auto` makes of it."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.plans import lazy, plan_of

import vkfuse as vf
from vkfuse_providers.gpu.codegen.program import Machine, Program
from vkfuse_providers.gpu.compiling.compiler import Compiler, find_glslang
from vkfuse_providers.gpu.device import cores
from vkfuse_providers.gpu.device.features import THREADS, Limits
from vkfuse_providers.gpu.device.physical import AMD, INTEL, MESA, NVIDIA
from vkfuse_providers.gpu.kernels.groups import emit
from vkfuse_providers.tuning.speeds import MEASURED, UNMEASURED


def device(vendor, warps=0, shape=(16, 16, 16), *, is_hardware=True, is_in_host_memory=False):
    told = SimpleNamespace(shaderSMCount=132, shaderWarpsPerSM=warps, minSubgroupSize=32, maxSubgroupSize=32)
    return SimpleNamespace(
        properties=SimpleNamespace(vendorID=vendor),
        extensions={"VK_NV_shader_sm_builtins"} if warps else set(),
        query=lambda *_: told,
        shape=shape,
        is_hardware=is_hardware,
        is_in_host_memory=is_in_host_memory,
    )


H100, RADEON = device(NVIDIA, 64), device(AMD)


@pytest.fixture(autouse=True)
def made_up_matrices(monkeypatch):
    monkeypatch.setattr(cores, "_matrix_shape", lambda device: device.shape)


@pytest.fixture
def chosen(tmp_path):
    compiler, limits = Compiler(find_glslang(), frozenset(), tmp_path), Limits(1 << 31, 32, 65535, 48 << 10, 1 << 25)

    def chosen(device, m, k, n, dtype, stack=(), holds_lines=True):
        features = frozenset({"float16", "cooperative_matrix", "subgroups"})
        found = replace(cores.find_cores(device), holds_lines=holds_lines)
        machine = Machine(compiler, limits, features, True, found, THREADS, 1 << 30)
        (call,) = plan_of(lazy(*stack, m, k, dtype=dtype) @ lazy(k, n, dtype=dtype)).calls
        program = Program.for_group(machine, call.group)
        emit(program, call.group, range(program.input_count, program.array_count))
        return {name for names in program.choices.made.values() for name in names}

    return chosen


@pytest.mark.parametrize(
    ("found", "key"),
    [
        (H100, ("nvidia", "data_centre")),
        (device(NVIDIA, 48), ("nvidia", "discrete")),
        (device(NVIDIA, 64, shape=None), ("nvidia", "discrete")),
        (RADEON, ("amd", "discrete")),
        (device(INTEL, shape=None, is_in_host_memory=True), ("intel", "integrated")),
        (device(MESA, is_hardware=False, is_in_host_memory=True), ("mesa", "software")),
        (device(0x13B5, shape=None, is_in_host_memory=True), ("other", "integrated")),
    ],
    ids=["H100", "GeForce", "Pascal", "Radeon", "Iris", "lavapipe", "Mali"],
)
def test_a_device_gets_the_row_of_its_vendor_and_class_or_else_the_default(monkeypatch, found, key):
    monkeypatch.setitem(MEASURED, key, row := replace(UNMEASURED))
    assert cores.find_cores(found).speeds is row
    monkeypatch.delitem(MEASURED, key)
    assert cores.find_cores(found).speeds is UNMEASURED


def test_every_row_has_every_tile():
    def tiles(row):
        return {(product, tile[:4]) for product, each in {**row.tiles, "": row.double_tiles}.items() for tile in each}

    assert all(tiles(row) == tiles(UNMEASURED) for row in MEASURED.values())


@pytest.mark.parametrize(
    ("sizes", "dtype", "names"),
    [
        ((4096, 4096, 4096), "float32", {"1", "64x64x32", "halves"}),
        ((4096, 4096, 4096), "float16", {"128x64x64", "packed", "1"}),
        ((4096, 4096, 4096), vf.bfloat16, {"128x64x64", "packed", "1"}),
        ((1024, 1024, 1024), "float32", {"1", "halves"}),
        ((1024, 1024, 1024), "float16", {"1", "packed_weights", "64x64x64"}),
        ((256, 256, 256), "float32", {"tiles", "16x32x128", "1"}),
        ((64, 65536, 64), "float32", {"tiles", "256", "64x64x16"}),
    ],
)
def test_the_choices_on_an_h100(chosen, sizes, dtype, names):
    assert chosen(H100, *sizes, dtype) >= names


def test_nothing_is_packed_for_matrices_that_would_pass_through_shared_memory(chosen):
    assert "tiles" in chosen(H100, 4096, 4096, 4096, "float32", holds_lines=False)
    assert "tensor" in chosen(H100, 4096, 4096, 4096, "float16", holds_lines=False)


@pytest.mark.parametrize(("stack", "m"), [((256,), 1), ((70,), 3), ((8, 5), 10)])
def test_short_matrices_that_share_their_weights_are_multiplied_as_one(chosen, stack, m):
    whole = chosen(H100, math.prod(stack) * m, 4096, 4096, "float16")
    assert chosen(H100, m, 4096, 4096, "float16", stack) == whole


def test_rows_that_only_just_fit_the_spare_memory(chosen):
    for m in range((1 << 24) - 700, (1 << 24) - 550, 20):
        assert chosen(H100, m, 32, 72, "float16") & {"tensor", "packed", "packed_weights"}


def test_a_new_row_changes_the_choices_of_its_own_devices_only(monkeypatch, chosen):
    tiles = [tile._replace(speed=9) if tile.name == "32x32x8" else tile for tile in UNMEASURED.tiles["tiles"]]
    monkeypatch.setitem(MEASURED, ("amd", "discrete"), replace(UNMEASURED, tiles={**UNMEASURED.tiles, "tiles": tiles}))
    assert "32x32x8" in chosen(RADEON, 4096, 4096, 4096, "float32")
    assert "128x128x16" in chosen(device(NVIDIA, 48), 4096, 4096, 4096, "float32")
