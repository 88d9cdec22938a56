"""Estimates a device's speed from the times of its submissions. Work is counted in bytes of memory traffic."""

from collections import deque

SLICE_S = 0.010
# While small calls have to sit out another client's submissions. Cutting dispatches finer costs a few percent.
CONTENDED_SLICE_S = 0.004

# First guesses, in bytes a second. Low, so that no early submission runs long.
_HARDWARE_SPEED, _SOFTWARE_SPEED = 1e11, 1e9
# About that of a tiled product on two cores.
_SLOWEST_SOFTWARE_SPEED = 5e7
# Shorter or smaller submissions are mostly fixed costs and stalls, and say nothing of the device's speed.
_TELLING_S, _TELLING_WORK = 0.002, 1 << 14
# A full submission must still be large enough to tell, or the estimate could not recover.
_LEAST_SPEED = 4 * _TELLING_WORK / SLICE_S
# Kernels differ in how well their work is estimated, so the slowest of this many submissions sets the pace.
_REMEMBERED = 16
# One slow submission may be a stall, with the device lent to another program. This is all that it can cost.
_MAX_STEP = 4


class Pace:
    def __init__(self, *, is_hardware: bool) -> None:
        self.work_per_s = _HARDWARE_SPEED if is_hardware else _SOFTWARE_SPEED
        self._speeds: deque[float] = deque(maxlen=_REMEMBERED)

    def expect_new_kernel(self) -> None:
        """On a software device, one kernel may do twenty times less work in a second than another."""
        self.work_per_s = min(self.work_per_s, _SLOWEST_SOFTWARE_SPEED)

    def learn(self, work: float, fixed_s: float, elapsed_s: float) -> None:
        """`fixed_s` is the expected cost of launches and transfers, which does not scale with the device."""
        is_long = work / self.work_per_s > max(_TELLING_S, fixed_s) or elapsed_s > 2 * SLICE_S + 8 * fixed_s
        if work < _TELLING_WORK or not is_long:
            return
        speed = work / max(elapsed_s - fixed_s, elapsed_s / 2, 1e-6)
        self._speeds.append(max(speed, self.work_per_s / _MAX_STEP, _LEAST_SPEED))
        ratio = min(self._speeds) / self.work_per_s
        if not 0.8 < ratio < 1.25:  # a steady estimate cuts work alike each time, so recorded work replays
            self.work_per_s *= min(ratio, _MAX_STEP)
