"""Clients' shared memory, imported so that the device copies to and from it directly."""

from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vkfuse_providers.gpu.driver import Driver, Memory
from vkfuse_providers.gpu.stream import Stream
from vkfuse_providers.spec import SharedMemory

# Importing pins every page, so only the start of a segment is imported until more of it is used.
_MIN_NBYTES = 1 << 20


class Imports:
    def __init__(self, driver: Driver, stream: Stream) -> None:
        self._driver = driver
        self._stream = stream
        # The import, and how much of the segment it covers. None where the driver refused.
        self._imported: dict[SharedMemory, tuple[Memory | None, int]] = {}
        self._pool = ThreadPoolExecutor(1, "vkfuse-import")

    def covering(self, segment: SharedMemory, end: int) -> Generator[Future[Any], None, Memory | None]:
        """An import of the segment at least up to byte `end`, or None if its bytes have to be staged."""
        memory, nbytes = self._imported.get(segment, (None, 0))
        if end <= nbytes or "host_import" not in self._driver.features:
            return memory
        nbytes = min(len(segment.bytes), max(_MIN_NBYTES, 2 << (end - 1).bit_length()))
        if memory is not None:
            # A driver may refuse pages that are imported already, so the old import goes first.
            if (done := self._stream.when_done()) is not None:
                yield done
            self._driver.release([memory])

        def run() -> None:
            self._imported[segment] = self._driver.import_host(segment.bytes[:nbytes]), nbytes

        yield self._pool.submit(run)
        return self._imported[segment][0]

    def holds(self, segment: SharedMemory) -> bool:
        return self._imported.get(segment, (None, 0))[0] is not None

    def forget(self, segment: SharedMemory) -> None:
        memory, _ = self._imported.pop(segment, (None, 0))
        if memory is None:
            return
        if (done := self._stream.when_done()) is None:
            self._driver.release([memory])
        else:
            done.add_done_callback(lambda _: self._driver.release([memory]))

    def close(self) -> None:
        self._pool.shutdown()
