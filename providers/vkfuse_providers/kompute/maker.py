"""Vulkan objects from Kompute: a manager, tensors, algorithms and sequences. It needs `scripts/kp_addition.cpp`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import kp
import numpy as np

from vkfuse_providers.gpu.commands.maker import BufferWish, Commands, DeviceWish, MadeBuffer, Maker, Pipeline
from vkfuse_providers.gpu.compiling.compiler import Kernel
from vkfuse_providers.gpu.device.features import Device
from vkfuse_providers.gpu.device.fences import check
from vkfuse_providers.spec import Unavailable

_INTERFACE = 1
# A tensor's size is amended, and kp reads no data into one of this type.
_ONE_WORD = np.zeros(1, np.uint32), kp.TensorTypes.storage


def has_addition() -> bool:
    return hasattr(kp, "vkfuse") and kp.vkfuse.INTERFACE == _INTERFACE


class _Made(NamedTuple):
    # kp's object. After a failure it has been destroyed.
    own: Any
    result: int
    # By their kinds, such as `Buffer`.
    handles: dict[str, Any]


class KomputeMaker(Maker):
    def __init__(self, physical: Device, wish: DeviceWish) -> None:
        self._ffi, self._errors = physical.vk.ffi, physical.vk.exception_codes
        opening = functools.partial(kp.Manager, physical.index, [wish.family], wish.extensions)
        made = self._make(opening, instance=physical.instance, device_next=wish.chain, device_features=wish.features)
        if made.result:
            raise Unavailable(f"{physical.name} cannot be opened: VkResult {made.result}")
        self._manager, self.device = made.own, made.handles["Device"]
        # An algorithm counts its bindings by its tensors. No command uses the set that it makes of them.
        storage, null = physical.vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT, self._ffi.NULL
        if (made := self._tensor(BufferWish(4, storage, [0xFFFFFFFF], null, null))).result:
            self._manager.destroy()
            raise Unavailable(f"{physical.name} has too little free memory: end what else uses it")
        self._stand_in = made.own

    def _make(self, function: Callable[[], Any], **amendments: Any) -> _Made:
        ffi, wanted = self._ffi, kp.vkfuse.Amendments()
        for name, value in amendments.items():
            setattr(wanted, name, int(ffi.cast("uintptr_t", value)) if isinstance(value, ffi.CData) else value)
        own, result, handles = kp.vkfuse.amended(function, wanted)
        if result:
            own.destroy()
        return _Made(own, result, {kind: ffi.cast(f"Vk{kind}", handle) for kind, handle in handles.items()})

    def _tensor(self, wish: BufferWish) -> _Made:
        kp.vkfuse.forget_destroyed(self._manager)
        return self._make(
            functools.partial(self._manager.tensor_t, *_ONE_WORD),
            buffer_nbytes=wish.nbytes,
            buffer_usage=wish.usage,
            buffer_next=wish.external,
            import_info=wish.source,
            memory_choices=wish.memory_choices,
        )

    def buffer(self, wish: BufferWish) -> MadeBuffer | None:
        tensor, result, handles = self._tensor(wish)
        return None if result else MadeBuffer(handles["Buffer"], handles["DeviceMemory"], tensor.destroy)

    def pipeline(self, kernel: Kernel, cache: Any, stage_flags: int, stage_chain: Any) -> Pipeline:
        kp.vkfuse.forget_destroyed(self._manager)
        # kp reads push constants with the dtype of the specialization constants.
        constants = np.array(kernel.constants, np.uint32), np.zeros(2, np.uint32)
        tensors = [self._stand_in] * kernel.shader.bindings
        building = functools.partial(self._manager.algorithm, tensors, kernel.shader.spirv, (1, 1, 1), *constants)
        algorithm, result, handles = self._make(
            building, pipeline_cache=cache, stage_flags=stage_flags, stage_next=stage_chain
        )
        if result:
            raise self._errors[result]
        return Pipeline(
            handles["Pipeline"], handles["PipelineLayout"], handles["DescriptorSetLayout"], algorithm.destroy
        )

    def commands(self) -> Commands:
        kp.vkfuse.forget_destroyed(self._manager)
        sequence, result, handles = self._make(self._manager.sequence)
        check(result, "a new sequence")
        return Commands(handles["CommandBuffer"], sequence.destroy)

    def close(self) -> None:
        self._manager.destroy()
