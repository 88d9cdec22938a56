"""Segments that are lent to the user as large results, and used again once those are dropped.

The device writes straight into such a result, which saves a copy and the page faults of a new array.
"""

import contextlib
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse._client.segment import Segment
from vkfuse_plan.dtypes import DType
from vkfuse_plan.errors import LimitExceeded
from vkfuse_plan.layout import Shape

LEAST_NBYTES = 1 << 20
# A new segment costs more than a copy. So a user who keeps the results gets ordinary arrays after the first few.
_MAX_COUNT, _MAX_NBYTES = 4, 128 << 20


class Loan:
    def __init__(self, segment: Segment) -> None:
        self.segment, segment.is_lent = segment, True
        # The base of the user's array and of all its views.
        self.base: weakref.ref[NDArray[Any]] | None = None
        # Until the daemon has said that it is done. If its reader has given up, that is for ever.
        self.is_being_filled = False

    @property
    def is_held(self) -> bool:
        return (base := self.base) is not None and base() is not None


class Loans:
    """The caller has the session's lock. Each change is one run of plain stores: see `reentry.py`."""

    def __init__(self) -> None:
        # The smallest first.
        self._all: tuple[Loan, ...] = ()
        self._is_closed = False

    def lend(self, shape: Shape, dtype: DType) -> tuple[NDArray[Any], Loan] | None:
        """An array for the daemon to fill, if there is a segment to spare."""
        nbytes = math.prod(shape) * dtype.itemsize
        free = [x for x in self._all if len(x.segment) >= nbytes and not (x.is_held or x.is_being_filled)]
        if (loan := free[0] if free else self._add(1 << (nbytes - 1).bit_length())) is None:
            return None
        base: NDArray[Any] = np.ndarray(nbytes, np.uint8, loan.segment)
        last, reference = loan.base, weakref.ref(base)
        if loan.is_held or loan.is_being_filled or loan.base is not last:
            return None
        loan.base, loan.is_being_filled = reference, True
        loan.segment.copy_at_forks(base)
        return base.view(dtype).reshape(shape), loan

    def _add(self, nbytes: int) -> Loan | None:
        """Those that are free are all too small, and make way if they have to."""
        held = [x for x in self._all if x.is_held]
        free = [x for x in self._all if not (x in held or x.is_being_filled)]
        for kept in ([*held, *free], held) if not self._is_closed else ():
            if len(kept) < _MAX_COUNT and nbytes + sum(len(x.segment) for x in kept) <= _MAX_NBYTES:
                with contextlib.suppress(LimitExceeded, OSError):
                    loan = Loan(Segment.create(nbytes))
                    self._all = tuple(sorted([*kept, loan], key=lambda each: len(each.segment)))
                    return loan
        return None

    def close(self) -> None:
        """No more are lent."""
        self._all, self._is_closed = (), True
