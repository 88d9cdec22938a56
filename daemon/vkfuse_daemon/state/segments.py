"""A client's shared memory, as the daemon maps it."""

import fcntl
import mmap
import resource
from collections.abc import Callable

from vkfuse_plan.errors import Error, LimitExceeded, ProtocolError
from vkfuse_plan.limits import MAX_SEGMENTS
from vkfuse_plan.wire.messages import Failure, Span
from vkfuse_providers.spec import HostBytes, SharedMemory

# Some builds of Python, such as conda-forge's, do not have these in fcntl.
_F_GET_SEALS, _F_SEAL_SHRINK = 1034, 2


def map_segment(fds: list[int]) -> SharedMemory:
    # A mapping keeps a descriptor, and libzmq aborts the process when they run out.
    if fds and fds[0] > resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4:
        raise LimitExceeded("the daemon is short of file descriptors: raise its limit (ulimit -n)")
    try:
        # Touching a mapping whose file has shrunk would kill the daemon with SIGBUS.
        if fds and fcntl.fcntl(fds[0], _F_GET_SEALS) & _F_SEAL_SHRINK:
            return SharedMemory(memoryview(mmap.mmap(fds[0], 0)))
    except (OSError, ValueError):
        pass
    raise ProtocolError("a segment must be a writable memfd that is not empty and is sealed against shrinking")


class Segments:
    """The segment that came with the Hello, and those that the client shares later on its link."""

    def __init__(self, first: SharedMemory) -> None:
        # Takes in one message from the link, and says whether there was one.
        self.receive: Callable[[], bool] = bool
        self._by_id: dict[int | None, SharedMemory | Failure] = {None: first}

    def add(self, segment_id: int, fds: list[int]) -> None:
        if segment_id in self._by_id or len(self._by_id) > MAX_SEGMENTS:
            raise ProtocolError(f"a client shares at most {MAX_SEGMENTS} segments, each under an id of its own")
        try:
            self._by_id[segment_id] = map_segment(fds)
        except Error as error:
            self._by_id[segment_id] = Failure.of(error)  # for the transfer that names it

    def bytes_at(self, span: Span) -> HostBytes:
        # A Share is sent before the request that needs it, but perhaps on another socket.
        while span.segment not in self._by_id and self.receive():
            pass
        segment = self._by_id.get(span.segment)
        if not isinstance(segment, SharedMemory):
            raise ProtocolError(f"no segment has id {span.segment}") if segment is None else segment.exception()
        if span.offset + span.nbytes > len(segment.bytes):
            raise ProtocolError(f"{span} lies outside the client's segment of {len(segment.bytes)} bytes")
        return HostBytes(segment.bytes[span.offset : span.offset + span.nbytes], segment, span.offset)

    def release(self, segment_id: int) -> SharedMemory | None:
        segment = self._by_id.pop(segment_id, None)
        return segment if isinstance(segment, SharedMemory) else None

    @property
    def all(self) -> list[SharedMemory]:
        return [segment for segment in self._by_id.values() if isinstance(segment, SharedMemory)]
