"""Functions and objects whose next answer no test can foresee."""

import datetime
import io
import pickle
import random
import sys
import warnings
from types import ModuleType
from typing import Any

import numpy as np

from vkfuse._jit.reads.objects import MISSING, is_a, of_class

DRAW = (
    "jit: the function draws from {}, and every call would repeat that draw: use a generator from "
    "vf.random.default_rng, or draw outside and pass the numbers as an argument"
)
_CLOCK = (
    "jit: the function uses {}, and every call would repeat that reading: read it outside and pass it as an argument"
)
ITERATOR = "jit: the function takes items from a {}, which only the first call would do: pass the items as an argument"

_ENTROPY = {"posix.urandom", "posix.getrandom"}
# The functions of `time` that read the clock unless they get this many arguments.
_TIME_IS_GIVEN = {"sleep": 0, "mktime": 0, "strptime": 0, "strftime": 2, "localtime": 1, "gmtime": 1, "ctime": 1}
# What pybind11 binds its plain functions to.
_FUNCTION_RECORDS = "PyCapsule", "pybind11_"
_EXTERNAL = {"posix", "io", "_io", "_socket", "select", "_queue", "sqlite3", "_sqlite3", "mmap", "resource"}


def hosts_generators() -> tuple[type, ...]:
    """Not a constant: NumPy imports its random module on first use, and that takes a sixth of vkfuse's own import."""
    numpys = np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence
    return *numpys, random.Random, getattr(sys.modules.get("torch"), "Generator", random.Random)


def default_generator_of(function: Any) -> object:
    """PyTorch's functions draw from one that they are not given."""
    is_torchs = describe(function)[0].partition(".")[0] == "torch"
    return getattr(sys.modules.get("torch"), "default_generator", None) if is_torchs else None


def state_of(generator: Any) -> bytes:
    if type(generator).__module__.startswith("torch"):
        return bytes(generator.get_state().numpy())
    return b"" if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


def name_of(generator: object) -> str:
    if generator is getattr(np.random.random, "__self__", None):
        return "np.random"
    if type(generator).__module__.startswith("torch"):
        return "PyTorch's generator"
    return "Python's random" if isinstance(generator, random.Random) else f"NumPy's {type(generator).__name__}"


def is_iterator(value: object) -> bool:
    """One that is written in Python keeps its place in attributes, which can be followed."""
    if is_a(value, io.IOBase):
        return set(str(getattr(value, "mode", "r"))).isdisjoint("wax") and value not in (sys.stdout, sys.stderr)
    method = of_class(type(value), "__next__")
    return method is not MISSING and not hasattr(method, "__code__")


def describe(function: Any) -> tuple[str, str, Any]:
    """The module, name and receiver of a function or class that is not written in Python."""
    receiver, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if receiver is None or is_a(receiver, ModuleType) or type(receiver).__name__.startswith(_FUNCTION_RECORDS):
        return str(getattr(function, "__module__", None)), name, None
    return (receiver if is_a(receiver, type) else type(receiver)).__module__, name, receiver


def drawn_by(function: Any, arguments: list[Any]) -> str | None:
    """The refusal of a call that draws from a source whose state cannot be watched."""
    module, name, receiver = describe(function)
    if f"{module}.{name}" in _ENTROPY:
        return DRAW.format("the system's randomness")
    if name == "seed" and is_a(receiver, hosts_generators()) and (not arguments or arguments[0] is None):
        return DRAW.format(f"a {type(receiver).__name__} without a seed")
    return None


def discards_entropy(function: Any, arguments: list[Any]) -> bool:
    """`np.random.RandomState` seeds itself from the system before it takes the seed that it is given."""
    return function is np.random.RandomState and any(each is not None for each in arguments)


def read_by(function: Any, arguments: list[Any]) -> str | None:
    """The refusal of a call that reads a clock or the terminal."""
    module, name, receiver = describe(function)
    if module == "time" and len(arguments) < _TIME_IS_GIVEN.get(name, 2):
        return _CLOCK.format(f"time.{name}()")
    if name in ("now", "utcnow", "today") and is_a(receiver, type) and issubclass(receiver, datetime.date):
        return _CLOCK.format(f"{receiver.__name__}.{name}()")
    if function is np.datetime64 and any(type(each) is str and each in ("now", "today") for each in arguments):
        return _CLOCK.format("np.datetime64('now')")
    return _CLOCK.format("input()") if (module, name) == ("builtins", "input") else None


def only_writes(function: Any, arguments: list[Any]) -> bool:
    _, name, receiver = describe(function)
    if function is open:
        return any(type(each) is str and each.strip("bt") in ("w", "a") for each in arguments[1:])
    return (
        function is print
        or function is warnings.warn
        or (name in ("write", "writelines", "flush") and is_a(receiver, io.IOBase))
    )


def is_in_memory(stream: object) -> bool:
    return is_a(stream, (io.StringIO, io.BytesIO))


def is_external(function: Any) -> bool:
    module, name, receiver = describe(function)
    if module in _EXTERNAL:
        return name not in ("fspath", "StringIO", "BytesIO") and not is_in_memory(receiver)
    return function is np.fromfile or function is np.memmap or (module == "_thread" and name.startswith("start_"))
