"""The checks of `upload` and `download`."""

import itertools
import mmap

import numpy as np

from vkfuse_providers.conformance.bench import Bench, Fault
from vkfuse_providers.oracle import Values
from vkfuse_providers.spec import HostBytes, SharedMemory


def _noise(nbytes: int) -> Values:
    return np.frombuffer(np.random.default_rng(nbytes).bytes(nbytes), np.uint8)


def _compare(found: Values, wanted: Values, what: str) -> None:
    if (wrong := found != wanted).any():
        raise Fault(f"{wrong.sum()} of {wanted.size} bytes {what} came back changed, from byte {wrong.argmax()} on")


def whole_arrays(bench: Bench) -> None:
    arrays = [_noise(nbytes) for nbytes in (1, 3, 16, 17, 255, 4097, (5 << 20) + 1)]
    with bench.holding(arrays) as buffers:
        for buffer, values in zip(buffers, arrays, strict=True):
            _compare(bench.read(buffer, values.size), values, "that were uploaded at once")


def parts(bench: Bench) -> None:
    values, cuts = _noise(70_003), list(itertools.pairwise((0, 16, 4112, 65_536, 70_003)))
    with bench.holding([~values]) as (buffer,):
        bench.settle()  # uploads that overlap need not keep their order
        for start, end in cuts:
            bench.write(buffer, values[start:end], start)
        for start, end in cuts:
            _compare(bench.read(buffer, end - start - 1, start), values[start : end - 1], f"at {start}")


def reused_memory(bench: Bench) -> None:
    """An upload that is still on its way must not land in the next owner of its memory."""
    values = _noise(1 << 18)
    for _ in range(8):
        with bench.holding([~values]):
            pass
        with bench.holding([values]) as (buffer,):
            _compare(bench.read(buffer, values.size), values, "that took the place of a freed array")


def shared_memory(bench: Bench, nbytes: int = 1 << 18) -> None:
    provider, values = bench.provider, _noise(nbytes)
    segment = SharedMemory(memoryview(mmap.mmap(-1, 4 * nbytes)))
    source, target = (HostBytes(segment.bytes[at : at + nbytes], segment, at) for at in (4096, 2 * nbytes))
    source.bytes[:] = values.data
    try:
        with bench.holding([~values]) as (buffer,):
            bench.settle()
            bench.drive(provider.upload(buffer, 0, source))
            bench.drive([provider.keeps_reading(segment)])
            source.bytes[:] = bytes(nbytes)
            bench.drive(provider.download(buffer, 0, target))
            _compare(np.frombuffer(target.bytes, np.uint8), values, "in shared memory")
    finally:
        provider.forget(segment)
        bench.settle()
