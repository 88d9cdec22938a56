"""How an array is pickled: by reference if joblib is sending it to one of its processes, and otherwise by value.

joblib's picklers take no notice of `multiprocessing`'s reducers, and it also pickles for its cache on disk. So the
caller tells which it is. That also works whichever of the two libraries is imported first.
"""

import copyreg
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from vkfuse._array import Array
from vkfuse._core import callers
from vkfuse._sharing.by_value import by_value, parked_values
from vkfuse._sharing.publishing import by_reference

_PICKLERS = "cloudpickle.", "joblib.externals.cloudpickle.", "pickle."
_LOKY = "joblib.externals.loky.backend.reduction.", "loky.backend.reduction."


def _batch_in(message: Any) -> Any:
    """joblib's calls, which it keeps until they have returned or been given up."""
    batch = getattr(message, "fn", None) if type(message).__name__ == "_CallItem" else None
    return batch if type(batch).__name__ == "BatchedCalls" else None


def _reduce(otherwise: Callable[[Array], Any], x: Array, caller: FrameType) -> Any:
    if parked_values(x) is not None:
        return by_value(x)
    while callers.is_in(caller, _PICKLERS) and caller.f_code.co_name != "dumps" and caller.f_back is not None:
        caller = caller.f_back
    if not callers.is_in(caller, _LOKY):
        return by_reference(x) if callers.is_in(caller, "joblib.pool.") else otherwise(x)
    # When one task raises, joblib kills its workers and drops the tasks and results that are on their way. Ordinary
    # tickets would hold those arrays for minutes. A worker that is not killed stays until its results have been read.
    batch = _batch_in(caller.f_locals.get("obj"))
    return by_reference(x, True, None if batch is None else lambda withdraw: weakref.finalize(batch, withdraw))


def register(otherwise: Callable[[Array], Any]) -> None:
    copyreg.pickle(Array, lambda x: _reduce(otherwise, x, sys._getframe(1)))


# A scheduler passes parked arrays on without ever importing vkfuse.dask.
register(lambda x: x.__reduce__())
