"""The features and limits that vkfuse uses on a device."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, get_args

from vkfuse_providers.gpu.device import float_controls
from vkfuse_providers.gpu.device.cores import FLOAT16_NEEDS, find_cores, meets
from vkfuse_providers.gpu.device.float_controls import Control, Controls
from vkfuse_providers.gpu.device.physical import MESA, Physical
from vkfuse_providers.spec import Unavailable
from vkfuse_settings import Settings

_API_1_1 = (1 << 22) | (1 << 12)
# Byte offsets are 32-bit in shaders and in kp.
_MAX_BINDING_NBYTES = 1 << 31
THREADS = 256
_SHARED_NBYTES_PER_THREAD = 32

# What kernels and drivers use where the device has it, and do without elsewhere.
Feature = Literal[
    "float64",
    "int64",
    "float16",
    "float_controls",
    "subnormals",
    "subgroups",
    "host_import",
    "cooperative_matrix",
    "cooperative_matrix2",
    "async_submit",
    "overlap",
    "warmup",
    "kept_weights",
]


@dataclass(frozen=True)
class Limits:
    """The setting `device_limits` can lower any of these, so that small data reaches every split."""

    binding_nbytes: int
    bindings: int
    groups_per_axis: int
    shared_nbytes: int
    staging_nbytes: int
    # In a workgroup.
    threads: int = THREADS

    @property
    def page_nbytes(self) -> int:
        """An array larger than this is kept in pages of this size, each with a binding of its own."""
        return 1 << (self.binding_nbytes.bit_length() - 1)


_LEAST = Limits(binding_nbytes=4096, bindings=4, groups_per_axis=1, shared_nbytes=16384, staging_nbytes=4096)


def _lowered(limits: Limits, settings: Settings) -> Limits:
    names = [field.name for field in dataclasses.fields(Limits)]
    for name, value in settings.device_limits.items():
        if name not in names:
            raise Unavailable(f"device_limits has no limit {name!r}: choose from {', '.join(names)}")
        if value < getattr(_LEAST, name):
            raise Unavailable(f"device_limits: {name} must be at least {getattr(_LEAST, name)}")
    return dataclasses.replace(
        limits, **{name: min(value, getattr(limits, name)) for name, value in settings.device_limits.items()}
    )


class Device(Physical):
    def __init__(self, settings: Settings, named: bool) -> None:
        super().__init__(settings.device, named)
        chosen, limits = self.properties, self.properties.limits
        if chosen.apiVersion < _API_1_1 or limits.maxComputeWorkGroupInvocations < THREADS:
            raise Unavailable(f"{self.name} lacks Vulkan 1.1 or workgroups of {THREADS}")
        if unknown := set(settings.disabled_features).difference(get_args(Feature)):
            raise Unavailable(f"disabled_features has no {min(unknown)!r}: choose from {', '.join(get_args(Feature))}")
        self.cores = find_cores(self)
        self.controls: Controls = frozenset()
        if float_controls.EXTENSION in self.extensions:
            self.controls = float_controls.wanted(self.query("Properties", "FloatControlsProperties"), chosen.vendorID)
        self.features = frozenset(self._features())
        self.do_without(settings.disabled_features)
        self.limits = _lowered(
            Limits(
                binding_nbytes=min(limits.maxStorageBufferRange, _MAX_BINDING_NBYTES),
                bindings=min(limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers, 120),
                groups_per_axis=min(limits.maxComputeWorkGroupCount[0], limits.maxComputeWorkGroupCount[1]),
                shared_nbytes=limits.maxComputeSharedMemorySize,
                staging_nbytes=32 << 20,
                threads=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
            ),
            settings,
        )
        most = min(self.limits.threads, self.limits.shared_nbytes // _SHARED_NBYTES_PER_THREAD)
        if settings.workgroup_size > most:
            raise Unavailable(f"workgroup_size is {settings.workgroup_size}, and {self.name} allows {most}")

    def do_without(self, features: Collection[str]) -> None:
        """Before a driver opens the device."""
        self.features = self.features.difference(features)
        if "float_controls" not in self.features:
            self.controls = frozenset()
        if not float_controls.allow_float16(self.controls):
            self.features -= {"float16"}
        if not self.features >= {"cooperative_matrix", "float16"}:
            self.features -= {"cooperative_matrix2"}

    def _features(self) -> list[Feature]:
        vk = self.vk
        core, subgroups = vk.vkGetPhysicalDeviceFeatures(self.physical), self.query("Properties", "SubgroupProperties")
        widths = (32, 64) if core.shaderFloat64 else (32,)
        present: dict[Feature, object] = {
            "float64": core.shaderFloat64,
            "int64": core.shaderInt64,
            "float16": "VK_KHR_shader_float16_int8" in self.extensions and meets(self, FLOAT16_NEEDS),
            "float_controls": self.controls >= {(Control.SignedZeroInfNanPreserve, width) for width in widths},
            "subgroups": subgroups.supportedStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
            and subgroups.supportedOperations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT,
            "host_import": "VK_EXT_external_memory_host" in self.extensions,
            "cooperative_matrix": self.cores.matrix_shape,
            "cooperative_matrix2": self.cores.matrix2_threads,
            "subnormals": True,  # unless the provider's first kernel finds them flushed
            "async_submit": True,
            # Dispatches that do not depend on each other go without a barrier between them.
            "overlap": self.is_hardware,
            "warmup": self.properties.vendorID == MESA and not self.is_hardware,
            "kept_weights": True,
        }
        return [feature for feature, has in present.items() if has]
