"""DLPack, for which NumPy does the work. It knows no bfloat16, so that passes through it labelled as uint16."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan.dtypes import DTYPES, NAMES, ROWS, DTypeName

# Where a capsule of each name has its DLDataType: a code, a number of bits and a number of lanes. See dlpack.h.
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_UNSIGNED = 1
_RELABELLED: dict[tuple[int, int], DTypeName] = {
    (row.dlpack_code, 8 * row.itemsize): name for name, row in ROWS.items() if row.dlpack_code is not None
}
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _label(capsule: object) -> "ctypes.Array[ctypes.c_uint8]":
    """The code and the number of bits, in place."""
    if (name := _name_of(capsule)) not in _TYPE_OFFSETS:
        raise BufferError(f"from_dlpack: a capsule named {name!r} holds no tensor, or has been used already")
    return (ctypes.c_uint8 * 2).from_address(_pointer_of(capsule, name) + _TYPE_OFFSETS[name])


def exported(values: NDArray[Any], **request: Any) -> Any:
    if (code := ROWS[NAMES[values.dtype]].dlpack_code) is None:
        return values.__dlpack__(**request)
    capsule = values.view(f"u{values.itemsize}").__dlpack__(**request)
    _label(capsule)[0] = code
    return capsule


class _Relabelling:
    """An exporter as NumPy sees it. `name` is the dtype that its tensor had, if that was relabelled."""

    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter
        self.name: DTypeName | None = None

    def __dlpack__(self, **request: Any) -> Any:
        label = _label(capsule := self._exporter.__dlpack__(**request))
        self.name = _RELABELLED.get((label[0], label[1]))
        if self.name is not None:
            label[0] = _UNSIGNED
        return capsule


def imported(exporter: Any, device: Any) -> NDArray[Any]:
    if isinstance(exporter, np.ndarray) and exporter.dtype.kind == "V":  # it cannot export its own bfloat16
        return exporter
    values = np.from_dlpack(relabelling := _Relabelling(exporter), device=device)
    return values if relabelling.name is None else values.view(DTYPES[relabelling.name])
