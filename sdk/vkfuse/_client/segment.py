"""Memory that this process shares with the daemon."""

import ctypes
import fcntl
import itertools
import mmap
import os
import resource
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vkfuse._client.lease import Handle
from vkfuse_plan.errors import LimitExceeded

# Some builds of Python, such as conda-forge's, have neither os.memfd_create nor its constants.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_MFD_CLOEXEC_AND_SEALING, _F_ADD_SEALS, _SEAL_SIZE_AND_SEALS = 0b11, 1033, 0b111
_MAP_FIXED = 0x10
# Devices import host memory in whole units of up to this size.
_GRANULE_NBYTES = 64 << 10


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class Segment(mmap.mmap):
    """A mapped memfd, sealed so that the daemon can map it too. Only the pages that get touched cost memory."""

    fd: int
    # Its name in the daemon, once a connection has shared it.
    handle: Handle | None = None
    # Whether it is one of `loans.py`, whose arrays are ordinary ones to any other transfer.
    is_lent = False

    @classmethod
    def create(cls, nbytes: int) -> Self:
        nbytes = -(-nbytes // _GRANULE_NBYTES) * _GRANULE_NBYTES
        if 0 <= (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) < nbytes:
            raise LimitExceeded(f"{nbytes} bytes of shared memory are more than this process's `ulimit -f` of {limit}")
        if (fd := int(_libc.memfd_create(b"vkfuse", _MFD_CLOEXEC_AND_SEALING))) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        try:
            os.ftruncate(fd, nbytes)
            fcntl.fcntl(fd, _F_ADD_SEALS, _SEAL_SIZE_AND_SEALS)
            segment = cls(fd, 0)
        except BaseException:
            os.close(fd)
            raise
        segment.fd = fd
        weakref.finalize(segment, os.close, fd).atexit = False
        return segment

    @classmethod
    def create_for_user(cls, nbytes: int) -> Self:
        """A segment of which a forked child gets its own copy, as it does of any NumPy array."""
        segment = cls.create(nbytes)
        if segment.fd > (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) * 3 // 4:
            del segment
            raise LimitExceeded(
                f"host_empty: each array holds two of this process's {limit} file descriptors, and few are left: "
                "cut small arrays from one large one, or raise the limit (ulimit -n)"
            )
        segment.copy_at_forks(segment)
        return segment

    def copy_at_forks(self, holder: object) -> None:
        """For as long as `holder` lives."""
        _user_segments[key := next(_keys)] = self
        weakref.finalize(holder, _user_segments.pop, key, None).atexit = False


_user_segments: weakref.WeakValueDictionary[int, Segment] = weakref.WeakValueDictionary()
_keys = itertools.count()


class _Copies(threading.local):
    """Made before a fork, since afterwards the parent may write at any time."""

    pairs: Sequence[tuple[Segment, Segment]] = ()

    def make(self) -> None:
        self.pairs = [(segment, Segment.create(len(segment))) for segment in list(_user_segments.values())]
        for segment, copy in self.pairs:
            copy[:] = segment

    def drop(self) -> None:
        self.pairs = ()

    def move_in(self) -> None:
        """Map each copy at its original's address, where the inherited arrays point."""
        for segment, copy in self.pairs:
            address, access = address_of(np.frombuffer(segment, np.uint8)), mmap.PROT_READ | mmap.PROT_WRITE
            if _libc.mmap(address, len(segment), access, mmap.MAP_SHARED | _MAP_FIXED, copy.fd, 0) != address:
                raise OSError(ctypes.get_errno(), "a host_empty array is still shared with the parent process")
            os.dup2(copy.fd, segment.fd, inheritable=False)
        self.drop()


_copies = _Copies()
os.register_at_fork(before=_copies.make, after_in_parent=_copies.drop, after_in_child=_copies.move_in)
