"""Each public module of NumPy has a twin here, whose names are looked up in it when they are first wanted."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from vkfuse.numpy import _calls, _index_tricks, _types, _ufuncs

_PREFIX = "vkfuse."
# They hold types, constants and tools, and nothing that takes or makes an array of numbers.
_UNCHANGED = frozenset(
    {"numpy.dtypes", "numpy.exceptions", "numpy.typing", "numpy.version", "numpy.f2py", "numpy.core"}
)
_REPLACED = {id(getattr(np, name)): ours for name, ours in (_index_tricks.NAMES | _types.NAMES).items()}
# By the id of NumPy's object, which is kept so that its id is. Its other names then give the same twin.
_twins: dict[int, tuple[object, Any]] = {}


def _twin(value: Any, module: str, name: str) -> Any:
    if id(value) in _REPLACED:
        return _REPLACED[id(value)]
    if isinstance(value, np.ufunc):
        return _ufuncs.twin(value)
    if module.startswith("vkfuse.numpy.random"):
        from vkfuse.numpy import _random  # numpy.random is slow to import

        if (found := _random.twin(value, module, name)) is not None:
            return found
    return value if isinstance(value, type) or not callable(value) else _calls.twin(value, module, name)


def _mirror(module: ModuleType, original: ModuleType) -> None:
    def look_up(name: str) -> Any:
        if name.startswith("__") and name not in _METADATA:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        value = getattr(original, name)
        if name.startswith("_"):
            return value
        if not isinstance(value, ModuleType):
            if id(value) not in _twins:
                _twins.setdefault(id(value), (value, _twin(value, module.__name__, name)))
            value = _twins[id(value)][1]
        elif _is_public(value.__name__):
            value = importlib.import_module(_PREFIX + value.__name__)
        elif original is np and name == "emath":
            value = importlib.import_module(f"{_PREFIX}numpy.lib.scimath")
        setattr(module, name, value)
        return value

    vars(module).update(__getattr__=look_up, __dir__=lambda: dir(original))
    vars(module)["__all__"] = list(getattr(original, "__all__", [each for each in dir(original) if each[0] != "_"]))


_METADATA = frozenset({"__version__", "__array_api_version__", "__array_namespace_info__", "__config__"})


def _is_public(name: str) -> bool:
    return name.startswith("numpy.") and "._" not in name


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        original = name.removeprefix(_PREFIX)
        if original == name or not _is_public(original):
            return None
        if original not in sys.modules and importlib.util.find_spec(original) is None:
            return None
        return ModuleSpec(name, self, is_package=hasattr(importlib.import_module(original), "__path__"))

    def exec_module(self, module: ModuleType) -> None:
        original = sys.modules[module.__name__.removeprefix(_PREFIX)]
        if ".".join(original.__name__.split(".")[:2]) in _UNCHANGED:
            vars(module).update(__getattr__=lambda name: getattr(original, name), __dir__=lambda: dir(original))
        else:
            _mirror(module, original)
        module.__doc__ = original.__doc__


def install(package: ModuleType) -> None:
    _mirror(package, np)
    sys.meta_path.append(_Finder())
