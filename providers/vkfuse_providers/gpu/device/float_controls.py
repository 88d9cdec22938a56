"""Asking a driver for IEEE 754 arithmetic.

Unasked, it may take every number for finite and fold x - x to 0, flush subnormals, and truncate where it should round.
glslang keeps only one width for each execution mode, so the modes are written into its SPIR-V.
"""

import struct
from collections.abc import Collection
from enum import IntEnum
from typing import Any, TypeAlias

from vkfuse_providers.gpu.device.physical import NVIDIA

EXTENSION = "VK_KHR_shader_float_controls"


class Control(IntEnum):
    """SPIR-V's execution modes, under the names that Vulkan's properties have."""

    DenormPreserve = 4459
    SignedZeroInfNanPreserve = 4461
    RoundingModeRTE = 4462


# Each with the width in bits of the floats that it governs.
Controls: TypeAlias = frozenset[tuple[Control, int]]

# The widths that must be treated alike, by VkShaderFloatControlsIndependence.
_TIED_WIDTHS: dict[int, list[tuple[int, ...]]] = {0: [(32,), (16, 64)], 1: [(16,), (32,), (64,)], 2: [(16, 32, 64)]}
_INDEPENDENT = 1
_CAPABILITIES = {Control.DenormPreserve: 4464, Control.SignedZeroInfNanPreserve: 4466, Control.RoundingModeRTE: 4467}
_HEADER_WORDS = 5
_OP_EXTENSION, _OP_ENTRY_POINT, _OP_EXECUTION_MODE, _OP_CAPABILITY = 10, 15, 16, 17
_SPIRV_EXTENSION = struct.unpack("<6I", b"SPV_KHR_float_controls\0\0")


def wanted(properties: Any, vendor: int) -> Controls:
    """All that a shader may ask for at once, on a device with these VkPhysicalDeviceFloatControlsProperties.

    NVIDIA's driver keeps subnormals in float32's operators only if asked to for float16. It rounds to nearest unasked,
    and if asked to for float32, it also makes each division exact, which takes softmax 2.6 times as long.
    """
    needless = [(Control.RoundingModeRTE, 32)] if vendor == NVIDIA else []
    independence = {
        Control.DenormPreserve: properties.denormBehaviorIndependence,
        Control.SignedZeroInfNanPreserve: _INDEPENDENT,
        Control.RoundingModeRTE: properties.roundingModeIndependence,
    }
    return frozenset(
        (control, width)
        for control in Control
        for tied in _TIED_WIDTHS[independence[control]]
        if all(getattr(properties, f"shader{control.name}Float{width}") for width in tied)
        if [(control, width) for width in tied] != needless
        for width in tied
    )


def allow_float16(controls: Controls) -> bool:
    """Whether float16 keeps NaN and rounds to nearest. Its subnormals are left to the provider's first kernel."""
    return controls >= {(Control.SignedZeroInfNanPreserve, 16), (Control.RoundingModeRTE, 16)}


def _instruction(opcode: int, *operands: int) -> list[int]:
    return [(len(operands) + 1) << 16 | opcode, *operands]


def asking_for(controls: Collection[tuple[Control, int]], spirv: bytes) -> bytes:
    """`spirv`, a module with one entry point, with these execution modes."""
    if not controls:
        return spirv
    words = memoryview(spirv).cast("I")
    extensions_at = _HEADER_WORDS
    while words[extensions_at] & 0xFFFF == _OP_CAPABILITY:
        extensions_at += words[extensions_at] >> 16
    entry_at = extensions_at
    while words[entry_at] & 0xFFFF != _OP_ENTRY_POINT:
        entry_at += words[entry_at] >> 16
    modes_at, entry_point = entry_at + (words[entry_at] >> 16), words[entry_at + 2]

    capabilities = sorted({_CAPABILITIES[control] for control, _ in controls})
    needs = [word for each in capabilities for word in _instruction(_OP_CAPABILITY, each)]
    needs += _instruction(_OP_EXTENSION, *_SPIRV_EXTENSION)
    modes = [word for each in sorted(controls) for word in _instruction(_OP_EXECUTION_MODE, entry_point, *each)]
    added_needs, added_modes = (struct.pack(f"<{len(each)}I", *each) for each in (needs, modes))
    return b"".join([words[:extensions_at], added_needs, words[extensions_at:modes_at], added_modes, words[modes_at:]])
