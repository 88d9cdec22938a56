"""The Vulkan handles inside kp's objects. kp does not hand them out, but their C++ layout is known for one release.

kp checks no allocation, never asks for cached memory, and holds the GIL while it builds a pipeline. So it makes its
tensors and algorithms from next to nothing, and is then lent a buffer or a pipeline that was made with more care.
Even one word may be refused, which crashes kp, so every tensor is made at the start.
"""

import ctypes
import importlib.metadata
from typing import Any, TypeVar

from vkfuse_providers.spec import Unavailable

_KNOWN_RELEASE = "0.9.0"


class Shared(ctypes.Structure):
    """A std::shared_ptr to a Vulkan handle."""

    _fields_ = (("handle", ctypes.POINTER(ctypes.c_void_p)), ("counts", ctypes.c_void_p))

    def get(self, vk: Any, kind: str) -> Any:
        return vk.ffi.cast(f"Vk{kind}", self.handle[0])


class _Resource(ctypes.Structure):
    """A handle, and whether kp is to destroy it."""

    _fields_ = (("shared", Shared), ("is_owned", ctypes.c_bool))

    def take_over(self, vk: Any, kind: str) -> Any:
        """kp's own handle, which the caller is to destroy."""
        self.is_owned = False
        return self.shared.get(vk, kind)

    def lend(self, vk: Any, handle: Any) -> None:
        """After `take_over`. The caller keeps `handle` for as long as kp may use it."""
        self.shared.handle[0] = int(vk.ffi.cast("uintptr_t", handle))


class SequenceMembers(ctypes.Structure):
    _fields_ = (
        ("itself", Shared),
        ("physical", Shared),
        ("device", Shared),
        ("queue", Shared),
        ("family", ctypes.c_uint32),
        ("pool", _Resource),
        ("commands", Shared),
    )


class TensorMembers(ctypes.Structure):
    _fields_ = (
        ("virtuals", ctypes.c_void_p),
        ("kind", ctypes.c_uint32),
        ("dtype", ctypes.c_uint32),
        ("size", ctypes.c_uint32),
        ("itemsize", ctypes.c_uint32),
        ("data", ctypes.c_void_p),
        ("physical", Shared),
        ("device", Shared),
        ("primary", _Resource),
        ("staging", _Resource),
        ("primary_memory", _Resource),
    )


class AlgorithmMembers(ctypes.Structure):
    _fields_ = (
        ("device", Shared),
        ("tensors", ctypes.c_void_p * 3),
        ("descriptors_module_layout_and_cache", _Resource * 6),
        ("pipeline", _Resource),
    )


_Members = TypeVar("_Members", bound=ctypes.Structure)


def inside(wrapper: Any, members: type[_Members]) -> _Members:
    """The first members of the C++ object. pybind11 keeps its address just after Python's header."""
    return ctypes.POINTER(members).from_address(id(wrapper) + object.__basicsize__).contents


def check_release() -> None:
    found = next((each.version for each in importlib.metadata.distributions(name="kp")), "unknown")
    if found != _KNOWN_RELEASE:
        raise Unavailable(f"kp's release is {found}, not {_KNOWN_RELEASE}: scripts/run in vkfuse's source builds that")
