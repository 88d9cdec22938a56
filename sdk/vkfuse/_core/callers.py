"""Tells apart callers that reach the same special method and mean different things by it.

Native code has no frame of its own, so the frame that is given is that of the Python line which called it.
"""

import dis
import functools
import os
import threading
from types import CodeType, FrameType, FunctionType, ModuleType

_OURS = "vkfuse.", "vkfuse_plan."
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_STORE_SUBSCR = dis.opmap["STORE_SUBSCR"]
_refused_index = threading.local()

# They convert arrays for the rest of their library.
_CONVERTERS = "scipy._lib.", "scipy._external.", "sklearn.utils.", "sklearn.externals.", "sklearn.base."
# Their compiled loops refuse read-only input, though they only read it or use it as scratch.
_NEED_WRITABLE = (
    "skimage.", "scipy.fft.", "scipy.signal.", "scipy.sparse._", "scipy.sparse.linalg._interface.",
    "scipy.spatial.transform.", "sklearn.cluster.", "sklearn.decomposition.", "sklearn.metrics.",
)  # fmt: skip
_TRANSFORMERS = "sklearn.preprocessing.", "sklearn.impute."


def is_in(caller: FrameType, packages: str | tuple[str, ...]) -> bool:
    """Whether the caller is in one of `packages`, whose names end in a dot."""
    return f"{caller.f_globals.get('__name__')}.".startswith(packages)


def is_library(caller: FrameType) -> bool:
    """Whether the caller is installed code that knows nothing of `vkfuse.numpy`, and so expects NumPy's own arrays."""
    code = caller.f_code
    if not _is_installed(code.co_filename) or is_in(caller, _OURS) or "vkfuse.numpy" in code.co_names:
        return False
    return not any(map(_is_our_numpy, list(caller.f_globals.values())))


@functools.lru_cache(maxsize=1024)
def _is_installed(path: str) -> bool:
    return path.startswith((_STANDARD_LIBRARY, "<frozen ")) or "/site-packages/" in path or "/dist-packages/" in path


def _is_our_numpy(value: object) -> bool:
    """Whether it is that module, or one of its modules, functions or ufuncs."""
    kind = type(value)
    home = vars(value).get("__name__") if kind is ModuleType else (value if kind is FunctionType else kind).__module__
    return f"{home}.".startswith("vkfuse.numpy.")


def wants_numpys_scalar(caller: FrameType, *, follows_numpy: bool, is_integer: bool) -> bool:
    """Whether a lazy scalar passes for NumPy's in `isinstance`, which an abstract base class may have handed on.

    Dask and xarray compute with other scalars as arrays, but take no other index than an integer.
    """
    if caller.f_globals.get("__name__") == "abc" and caller.f_back is not None:
        caller = caller.f_back
    if not follows_numpy:
        return is_integer and is_in(caller, "xarray.")
    return not is_in(caller, _OURS if is_integer else (*_OURS, "dask.", "distributed.", "xarray."))


def is_grid_of_parameters(caller: FrameType) -> bool:
    """scikit-learn only iterates over the values to try, but takes them in no other array than NumPy's."""
    return caller.f_code.co_qualname.startswith(("ParameterGrid.", "ParameterSampler.")) and is_in(caller, "sklearn.")


def applies_strides(caller: FrameType) -> bool:
    """Whether `__array__` was called by NumPy's `as_strided`, which does not hand over its calls."""
    return caller.f_code.co_name == "as_strided" and is_in(caller, "numpy.")


def is_assignment(caller: FrameType) -> bool:
    """Whether `__setitem__` was called by Python's own `x[key] = value`."""
    return caller.f_code.co_code[caller.f_lasti] == _STORE_SUBSCR


def is_formatting(caller: FrameType) -> bool:
    """Whether `__float__` was called for text, as by `"%.3f" % x`."""
    return caller.f_lasti in _percent_signs(caller.f_code)


@functools.lru_cache(maxsize=64)
def _percent_signs(code: CodeType) -> frozenset[int]:
    operations = (each for each in dis.get_instructions(code) if each.opname == "BINARY_OP")
    return frozenset(each.offset for each in operations if each.argrepr in ("%", "%="))


def needs_writable(caller: FrameType) -> bool:
    """Whether `__array__` was called for code that refuses a read-only array, but promises no write to it."""
    while caller.f_back is not None and is_in(caller, _CONVERTERS):
        caller = caller.f_back
    return is_in(caller, _NEED_WRITABLE) and not caller.f_locals.get("overwrite_data")


def transforms_in_place(x: object, caller: FrameType | None) -> bool:
    """Whether `__array__` was called for scikit-learn's `copy=False`, which would quietly copy a read-only array."""
    is_checked = False
    while caller is not None and is_in(caller, "sklearn."):
        name = caller.f_code.co_name
        is_checked |= name == "check_array"
        if is_checked and is_in(caller, _TRANSFORMERS) and not name.startswith("_") and not name.endswith("fit"):
            given = caller.f_locals
            copy = getattr(given.get("self"), "copy", True) if given.get("copy") is None else given["copy"]
            return given.get("X") is x and not copy
        caller = caller.f_back
    return False


def is_ndimages_output(x: object, caller: FrameType) -> bool:
    """Some of `scipy.ndimage` takes an output that is not NumPy's array for a dtype or for nothing, and goes on."""
    if not is_in(caller, "scipy.ndimage."):
        return False
    return any(caller.f_locals.get(name) is x for name in ("output", "distances", "indices"))


def note_refused_index(x: object, caller: FrameType) -> None:
    _refused_index.by = id(x), caller.f_code, caller.f_lasti


def wants_bytes(x: object, caller: FrameType) -> bool:
    """Whether `__iter__` is called by `bytearray(x)`, which tries a count, then a buffer, and then takes the items."""
    by, _refused_index.by = getattr(_refused_index, "by", None), None
    return by == (id(x), caller.f_code, caller.f_lasti)
