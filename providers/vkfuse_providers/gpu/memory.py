"""When slabs are made and given back, and when a freed block may be used again."""

from collections.abc import Callable

from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.gpu.device import Device
from vkfuse_providers.gpu.driver import Driver
from vkfuse_providers.gpu.slabs import ALIGNMENT, Block, Slabs, aligned

_MIN_SLAB_NBYTES = 64 << 20
_MAX_SLAB_NBYTES = 1 << 30
_MAX_RESTING_NBYTES = 32 << 20


class DeviceMemory:
    """`drain` runs all pending work. `first_wave` is the number of the first wave that has not been submitted."""

    def __init__(
        self,
        device: Device,
        driver: Driver,
        limit_nbytes: int | None,
        drain: Callable[[], None],
        first_wave: Callable[[], int],
    ) -> None:
        self._device = device
        self._driver = driver
        self._limit_nbytes = limit_nbytes
        self._drain = drain
        self._first_wave = first_wave
        self._slabs = Slabs()
        # Blocks that the next submission uses. Handing one out again now would put a barrier between unrelated work.
        self._resting: list[Block] = []
        self._resting_nbytes = 0

    @property
    def spare_nbytes(self) -> int:
        return self._slabs.free_nbytes + self._resting_nbytes

    def allocate(self, nbytes: int) -> Block:
        block = self._slabs.take(nbytes)
        if block is None:
            self.wake()
            block = self._slabs.take(nbytes)
        if block is None:
            self._grow(aligned(nbytes))
            block = self._slabs.take(nbytes)
            assert block is not None
        return block

    def _room_nbytes(self) -> int:
        room = self._device.free_nbytes(self._slabs.nbytes)
        return room if self._limit_nbytes is None else min(room, self._limit_nbytes - self._slabs.nbytes)

    def _grow(self, nbytes: int) -> None:
        # Empty slabs are all too small for this array. Keeping many would raise the peak.
        if self._room_nbytes() < nbytes or sum(slab.nbytes for slab in self._slabs.empty()) > _MAX_SLAB_NBYTES:
            self.trim()
        room = self._room_nbytes()
        if room < nbytes:
            used = self._slabs.nbytes - self.spare_nbytes
            raise OutOfMemory(
                f"{nbytes} bytes do not fit on {self._device.name}: {used} in use, room for {max(room, 0)}"
            )
        usual = min(max(self._slabs.nbytes, _MIN_SLAB_NBYTES), _MAX_SLAB_NBYTES, room // 2)
        size = max(nbytes, min(usual, self._device.limits.binding_nbytes) // ALIGNMENT * ALIGNMENT)
        self._slabs.add(self._driver.allocate(size), size)

    def free(self, block: Block) -> None:
        if block.used_at >= self._first_wave() and self._resting_nbytes + block.nbytes <= _MAX_RESTING_NBYTES:
            self._resting.append(block)
            self._resting_nbytes += block.nbytes
        else:
            self._slabs.give_back(block)

    def wake(self) -> None:
        for block in self._resting:
            self._slabs.give_back(block)
        self._resting.clear()
        self._resting_nbytes = 0

    def trim(self, kept_nbytes: int = 0) -> None:
        """Give empty slabs back to the driver, all but one of at most `kept_nbytes`."""
        self._drain()
        self.wake()
        empty = sorted(self._slabs.empty(), key=lambda slab: slab.nbytes)
        unwanted = empty[1:] if empty and empty[0].nbytes <= kept_nbytes else empty
        for slab in unwanted:
            self._slabs.remove(slab)
        if unwanted:
            self._driver.release([slab.memory for slab in unwanted])

    def shrink(self) -> None:
        self.trim(_MIN_SLAB_NBYTES)
