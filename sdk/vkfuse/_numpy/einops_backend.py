"""einops finds the backend for an array among the subclasses of its own, so one is defined when it is imported."""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from vkfuse._array import Array
from vkfuse._functions import namespace as xp
from vkfuse_plan.dtypes import kind_of

_BACKENDS = "einops._backends"


class _Backend:
    """What differs from NumPy's backend, which calls all its functions through `np`."""

    framework_name = "vkfuse"

    def __init__(self) -> None:
        self.np = xp

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Array)

    def from_numpy(self, x: Any) -> Array:
        return xp.asarray(x)

    def to_numpy(self, x: Array) -> Any:
        return x.numpy()

    def is_float_type(self, x: Array) -> bool:
        return kind_of(x.dtype) == "f"


def _define(backends: ModuleType) -> None:
    """A class holds its subclasses only weakly, so the module keeps this one."""
    if numpys := getattr(backends, "NumpyBackend", None):
        vars(backends)["VkfuseBackend"] = type("VkfuseBackend", (_Backend, numpys), {})


class _AfterImport:
    """Stands in for the module's loader. It leaves all other imports to the finders behind it."""

    def __init__(self) -> None:
        self._is_finding = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _BACKENDS or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None:
            self._loader, spec.loader = spec.loader, self
        return spec  # type: ignore[no-any-return]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _define(module)


if _BACKENDS in sys.modules:
    _define(sys.modules[_BACKENDS])
else:
    sys.meta_path.insert(0, _AfterImport())
