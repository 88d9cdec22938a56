"""Decisions about devices that the tests do not run on, from the values in their drivers' sources."""

from types import SimpleNamespace

import pytest
from support.plans import lazy, plan_of

from vkfuse_providers.gpu.codegen.program import Machine, Program
from vkfuse_providers.gpu.commands.buffers import CACHED, HOST, LOCAL, READABLE, memory_choices
from vkfuse_providers.gpu.compiling.compiler import Compiler, find_glslang
from vkfuse_providers.gpu.device.cores import Cores, are_matrices_slow
from vkfuse_providers.gpu.device.features import THREADS, Limits
from vkfuse_providers.gpu.device.float_controls import Control, allow_float16, wanted
from vkfuse_providers.gpu.device.physical import AMD, INTEL, NVIDIA
from vkfuse_providers.gpu.kernels.groups import emit
from vkfuse_providers.vulkan.maker import memory_types

ONLY_32_APART, ALL_APART = 0, 1
# RADV on a discrete card. The first type that the host can see is write-combined.
RADV_MEMORY = [LOCAL, LOCAL, HOST, LOCAL | HOST, LOCAL | HOST, HOST | CACHED, HOST | CACHED]


@pytest.mark.parametrize(
    ("types", "allowed", "tried"),
    [(RADV_MEMORY, -1, [5, 2]), (RADV_MEMORY, 0b0011111, [2]), ([LOCAL | HOST | CACHED], -1, [0]), ([LOCAL], -1, [])],
)
def test_downloads_go_through_cached_memory_where_there_is_any(types, allowed, tried):
    assert memory_types(memory_choices(types, -1, READABLE), allowed) == tried


def radv(has_packed_halves, uses_llvm):
    independence = ONLY_32_APART if has_packed_halves else ALL_APART
    offers = {f"shader{each.name}Float{n}": n != 16 or has_packed_halves for each in Control for n in (16, 32, 64)}
    offers["shaderDenormPreserveFloat32"] = not uses_llvm
    return SimpleNamespace(denormBehaviorIndependence=independence, roundingModeIndependence=independence, **offers)


@pytest.mark.parametrize("uses_llvm", [False, True])
def test_radv_has_float16_with_its_subnormals_from_vega_on(uses_llvm):
    controls = wanted(radv(True, uses_llvm), AMD)
    assert allow_float16(controls) and controls >= {(Control.DenormPreserve, 16), (Control.DenormPreserve, 64)}
    assert not allow_float16(wanted(radv(False, uses_llvm), AMD))


@pytest.mark.parametrize(
    ("vendor", "least_subgroup_size", "shape", "method"),
    [(INTEL, 8, (8, 8, 16), "tiles"), (INTEL, 16, (8, 16, 16), "tensor")]
    + [(vendor, 32, (16, 16, 16), "tensor") for vendor in (AMD, NVIDIA)],
    ids=["Arc A770", "Arc B580", "RDNA 3", "GeForce"],
)
def test_tensor_cores_are_the_usual_choice_only_where_they_gain(tmp_path, vendor, least_subgroup_size, shape, method):
    cores = Cores(None, 32, shape, has_slow_matrices=are_matrices_slow(vendor, least_subgroup_size))
    compiler, limits = Compiler(find_glslang(), frozenset(), tmp_path), Limits(1 << 31, 32, 65535, 48 << 10, 1 << 25)
    machine = Machine(compiler, limits, frozenset({"float16", "cooperative_matrix"}), True, cores, THREADS)
    (call,) = plan_of(lazy(1024, 1024, dtype="float16") @ lazy(1024, 1024, dtype="float16")).calls
    program = Program.for_group(machine, call.group)
    emit(program, call.group, range(program.input_count, program.array_count))
    assert list(program.choices.made["product"]) == [method] and "tensor" in program.choices.offered["product"]
