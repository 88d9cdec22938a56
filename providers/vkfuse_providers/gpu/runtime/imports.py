"""Clients' shared memory, imported so that the device copies to and from it directly."""

from concurrent.futures import ThreadPoolExecutor

from vkfuse_providers.gpu.runtime.driver import Driver, Memory
from vkfuse_providers.gpu.runtime.stream import Stream
from vkfuse_providers.spec import SharedMemory, Steps

# Importing pins every page, so only the start of a segment is imported until more of it is used.
_MIN_NBYTES = 1 << 20
_NOTHING = None, 0


class Imports:
    def __init__(self, driver: Driver, stream: Stream) -> None:
        self._driver = driver
        self._stream = stream
        self.is_possible = "host_import" in driver.features
        # The import, and how much of the segment it covers. None where the driver refused.
        self._imported: dict[SharedMemory, tuple[Memory | None, int]] = {}
        self._growing: set[SharedMemory] = set()
        self._pool = ThreadPoolExecutor(1, "vkfuse-import")

    def __getitem__(self, segment: SharedMemory) -> Memory | None:
        return self._imported.get(segment, _NOTHING)[0]

    def covering(self, segment: SharedMemory, end: int) -> Memory | None:
        """None if the bytes up to `end` have to be staged."""
        memory, nbytes = self._imported.get(segment, _NOTHING)
        return memory if end <= nbytes else None

    def may_be_read(self, segment: SharedMemory) -> bool:
        """Whether work that has been handed over may have the device use the segment itself."""
        return segment in self._growing or self[segment] is not None

    def extend(self, segment: SharedMemory, end: int) -> Steps | None:
        """The steps that import the segment at least up to byte `end`. None if there is nothing to do.

        While they run, the client's other transfers are staged.
        """
        if end <= self._imported.get(segment, _NOTHING)[1] or segment in self._growing:
            return None
        return self._import(segment, min(len(segment.bytes), max(_MIN_NBYTES, 2 << (end - 1).bit_length())))

    def _import(self, segment: SharedMemory, nbytes: int) -> Steps:
        def run() -> None:
            self._imported[segment] = self._driver.import_host(segment.bytes[:nbytes]), nbytes

        self._growing.add(segment)
        try:
            if self[segment] is not None:  # a driver may refuse pages that are imported already
                self.forget(segment)
                yield self._stream.when_done()
            yield self._pool.submit(run)
        finally:
            self._growing.remove(segment)

    def forget(self, segment: SharedMemory) -> None:
        memory, _ = self._imported.pop(segment, _NOTHING)
        if memory is None:
            return
        if (done := self._stream.when_done()) is None:
            self._driver.release([memory])
        else:
            done.add_done_callback(lambda _: self._driver.release([memory]))

    def close(self) -> None:
        self._pool.shutdown()
