"""Tells apart callers that reach the same special method and mean different things by it.

Native code has no frame of its own, so the frame that is given is that of the Python line which called it.
"""

import dis
import functools
import threading
from types import CodeType, FrameType

_STORE_SUBSCR = dis.opmap["STORE_SUBSCR"]
_refused_index = threading.local()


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


def is_scikit_image(caller: FrameType) -> bool:
    """It makes its outputs with `np.empty_like`, and its compiled loops refuse read-only input that they only read."""
    return str(caller.f_globals.get("__name__")).startswith("skimage.")


def is_dask(caller: FrameType | None) -> bool:
    """It predicts an operator's dtype by NumPy's rules, and then leaves out any cast to that dtype."""
    while caller is not None and caller.f_globals.get("__name__") == "vkfuse._array":  # one operator wraps another
        caller = caller.f_back
    return caller is not None and str(caller.f_globals.get("__name__")).startswith("dask.")


def is_ndimages_output(x: object, caller: FrameType) -> bool:
    """Some of `scipy.ndimage` takes an output that is not NumPy's array for a dtype or for nothing, and goes on."""
    if not str(caller.f_globals.get("__name__")).startswith("scipy.ndimage."):
        return False
    return any(caller.f_locals.get(name) is x for name in ("output", "distances", "indices"))


def note_refused_index(x: object, caller: FrameType) -> None:
    _refused_index.by = id(x), caller.f_code, caller.f_lasti


def wants_bytes(x: object, caller: FrameType) -> bool:
    """Whether `__iter__` is called by `bytearray(x)`, which tries a count, then a buffer, and then takes the items."""
    by, _refused_index.by = getattr(_refused_index, "by", None), None
    return by == (id(x), caller.f_code, caller.f_lasti)
