"""What a device says of its processors and their tensor cores."""

import ctypes
from dataclasses import dataclass, replace
from typing import Any

from vkfuse_providers.gpu.device.physical import AMD, API_1_3, INTEL, MESA, NVIDIA, Physical
from vkfuse_providers.tuning.speeds import MEASURED, UNMEASURED, DeviceClass, Speeds, Vendor

MATRIX, MATRIX2 = "VK_KHR_cooperative_matrix", "VK_NV_cooperative_matrix2"
# The Vulkan features that kernels with float16 and with cooperative matrices use, by the struct that holds them.
FLOAT16_NEEDS: dict[str, tuple[str, ...]] = {
    "ShaderFloat16Int8Features": ("shaderFloat16",),
    "16BitStorageFeatures": ("storageBuffer16BitAccess",),
}
MATRIX_NEEDS = FLOAT16_NEEDS | {
    "CooperativeMatrixFeaturesKHR": ("cooperativeMatrix",),
    "VulkanMemoryModelFeatures": ("vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
    "SubgroupSizeControlFeatures": ("subgroupSizeControl", "computeFullSubgroups"),
    "Maintenance4Features": ("maintenance4",),
}
# The binding is older than MATRIX2. These are the extension's structure types.
_FEATURES2, _DIMENSIONS2 = 1000593000, 1000593001
_FLOAT16, _FLOAT32, _WORKGROUP, _SUBGROUP = 0, 1, 2, 3
# Every side of every tile is a multiple of this.
_TILE_GRAIN = 32
_VENDORS: dict[int, Vendor] = {AMD: "amd", INTEL: "intel", MESA: "mesa", NVIDIA: "nvidia"}


def _struct(name: str, fields: str) -> Any:
    own = [(field, ctypes.c_uint32) for field in fields.split()]
    return type(name, (ctypes.Structure,), {"_fields_": [("sType", ctypes.c_uint32), ("pNext", ctypes.c_void_p), *own]})


_Features2 = _struct("Features2", "workgroups flexible reductions conversions elements tensors blocks")
_Dimensions2 = _struct("Dimensions2", "m n k AType BType CType ResultType saturatingAccumulation scope threads")
_NEEDS2 = ("workgroups", "flexible", "reductions", "conversions", "elements", "tensors")


def matrix2_features() -> Any:
    """The ctypes struct that switches on what kernels use of MATRIX2."""
    return _Features2(_FEATURES2, **dict.fromkeys(_NEEDS2, 1))


@dataclass(frozen=True)
class Cores:
    # Multiprocessors, where the device tells.
    count: int | None = None
    subgroup_size: int = 0
    # The (m, n, k) of a subgroup's product of float16 matrices with float32 sums.
    matrix_shape: tuple[int, int, int] | None = None
    # The sizes of the workgroups that can multiply whole tiles.
    matrix2_threads: frozenset[int] = frozenset()
    # Whether each thread holds eight elements of a square matrix, and no other thread holds the same.
    has_packable_matrices: bool = False
    # Whether they are likely to be slower than plain tiles. They are then used only if forced, or timed and quicker.
    has_slow_matrices: bool = False
    speeds: Speeds = UNMEASURED
    # Whether its maker promises exp2 within 2 ULP, where Vulkan allows too much for exp to rest on it.
    has_close_exp2: bool = False
    # Whether every kernel runs in full subgroups of 32 threads, without asking.
    has_subgroups_of_32: bool = False
    # Whether a thread's elements are those that assembling.glsl gives it. The provider finds that out by trying.
    holds_lines: bool = False
    # lavapipe ends a thread's loops after so many rounds in all.
    max_loop_rounds: int | None = None
    is_hardware: bool = True
    # Whether float64 runs at about half the speed of float32, where most GPUs have a thirtieth or less.
    has_fast_float64: bool = False

    @property
    def matrix_side(self) -> int:
        """Where `has_packable_matrices`, which are square."""
        assert self.matrix_shape is not None
        return self.matrix_shape[0]


def are_matrices_slow(vendor: int, least_subgroup_size: int) -> bool:
    """Intel's gain only from Xe2 on, which is the first without subgroups of 8. Before, they lose or are emulated."""
    return vendor == INTEL and least_subgroup_size < 16


def meets(device: Physical, needs: dict[str, tuple[str, ...]]) -> bool:
    return all(getattr(device.query("Features", part), name) for part, names in needs.items() for name in names)


def _listed(device: Physical, function: str, make: Any) -> list[Any]:
    """The entries of a listing that multiply float16 into float32. `make` gives a blank array and its address."""
    ffi = device.vk.ffi
    address = device.vk.lib.vkGetInstanceProcAddr(device.instance, function.encode())
    call, count = ffi.cast("int32_t(*)(void*, uint32_t*, void*)", address), ffi.new("uint32_t*")
    call(device.physical, count, ffi.NULL)
    entries, pointer = make(count[0])
    call(device.physical, count, ffi.cast("void*", pointer))
    wanted = (_FLOAT16, _FLOAT16, _FLOAT32, _FLOAT32, 0)
    return [x for x in entries if (x.AType, x.BType, x.CType, x.ResultType, x.saturatingAccumulation) == wanted]


def _matrix_shape(device: Physical) -> tuple[int, int, int] | None:
    vk = device.vk
    if MATRIX not in device.extensions or device.properties.apiVersion < API_1_3:
        return None
    if not meets(device, MATRIX_NEEDS):
        return None
    stages = device.query("Properties", "SubgroupSizeControlProperties").requiredSubgroupSizeStages
    if not stages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
        return None

    def make(count: int) -> tuple[Any, Any]:
        blank = [[vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR]] * count
        return (entries := vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", blank)), entries

    listed = _listed(device, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", make)
    shapes = [(each.MSize, each.NSize, each.KSize) for each in listed if each.scope == _SUBGROUP]
    return max((shape for shape in shapes if set(shape) <= {8, 16}), default=None)


def _matrix2_threads(device: Physical) -> frozenset[int]:
    if MATRIX2 not in device.extensions:
        return frozenset()
    features = _Features2(_FEATURES2)
    device.fill("Features", device.vk.ffi.cast("void*", ctypes.addressof(features)))
    if not all(getattr(features, name) for name in _NEEDS2):
        return frozenset()

    def make(count: int) -> tuple[Any, int]:
        return (entries := (_Dimensions2 * count)(*[(_DIMENSIONS2,)] * count)), ctypes.addressof(entries)

    listed = _listed(device, "vkGetPhysicalDeviceCooperativeMatrixFlexibleDimensionsPropertiesNV", make)
    fitting = (x for x in listed if x.scope == _WORKGROUP and not any(_TILE_GRAIN % side for side in (x.m, x.n, x.k)))
    return frozenset(each.threads for each in fitting)


def _speeds(device: Physical, *, is_for_data_centres: bool) -> Speeds:
    kind: DeviceClass = "data_centre" if is_for_data_centres else "discrete"
    if device.is_in_host_memory:
        kind = "integrated" if device.is_hardware else "software"
    return MEASURED.get((_VENDORS.get(device.properties.vendorID, "other"), kind), UNMEASURED)


def find_cores(device: Physical) -> Cores:
    is_lavapipe = device.properties.vendorID == MESA and not device.is_hardware
    return replace(_cores(device), max_loop_rounds=65535 if is_lavapipe else None)


def _cores(device: Physical) -> Cores:
    count, is_for_data_centres = None, False
    if "VK_NV_shader_sm_builtins" in device.extensions:
        told = device.query("Properties", "ShaderSMBuiltinsPropertiesNV")
        # Other cards since Volta hold 32 or 48 warps, and have far slower tensor cores.
        count, is_for_data_centres = told.shaderSMCount, told.shaderWarpsPerSM == 64
    elif "VK_AMD_shader_core_properties2" in device.extensions:
        count = device.query("Properties", "ShaderCoreProperties2AMD").activeComputeUnitCount
    shape = _matrix_shape(device)
    # Cards before Volta hold 64 warps too, and have no tensor cores.
    speeds = _speeds(device, is_for_data_centres=is_for_data_centres and shape is not None)
    is_nvidia = device.properties.vendorID == NVIDIA
    cores = Cores(count, speeds=speeds, has_close_exp2=is_nvidia, has_subgroups_of_32=is_nvidia)
    has_fast_float64 = not device.is_hardware or (is_for_data_centres and shape is not None)
    cores = replace(cores, is_hardware=device.is_hardware, has_fast_float64=has_fast_float64)
    if shape is None:
        return cores
    sizes = device.query("Properties", "SubgroupSizeControlProperties")
    subgroup_size = min(max(32, sizes.minSubgroupSize), sizes.maxSubgroupSize)
    is_even = len(set(shape)) == 1 and shape[0] ** 2 == 8 * subgroup_size
    is_packable = is_even and device.properties.vendorID in (NVIDIA, MESA)
    is_slow = are_matrices_slow(device.properties.vendorID, sizes.minSubgroupSize)
    threads = _matrix2_threads(device)
    cores = replace(cores, subgroup_size=subgroup_size, matrix_shape=shape, matrix2_threads=threads)
    return replace(cores, has_packable_matrices=is_packable, has_slow_matrices=is_slow)
