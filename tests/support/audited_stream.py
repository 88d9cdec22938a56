"""A plugin that takes the machine's speed out of how a GPU provider fills its submissions, and audits their waves.

Work takes no time, so a plan of any size fits in one submission. Files in the folder `AUDITED_STREAM` change that:
with `short`, one holds three dispatches, and with `held`, none starts.

lavapipe runs dispatches one after another, so a missing dependency would not show in values. The audit finds what each
run touches from the addresses that its shaders get, and ends the daemon unless the run is in a later wave than all
earlier ones with which it shares a byte that either writes. Dispatches that have no barrier between them run in
the opposite order, so that a dependency among those does show. The file `steps` counts the last run's steps.
"""

import os
import struct
from collections import defaultdict
from pathlib import Path

import numpy as np

from vkfuse_providers.gpu.codegen.program import Program
from vkfuse_providers.gpu.commands import recorder
from vkfuse_providers.gpu.runtime.memory import DeviceMemory
from vkfuse_providers.gpu.runtime.pace import Pace
from vkfuse_providers.gpu.runtime.slabs import ALIGNMENT, aligned
from vkfuse_providers.gpu.runtime.stream import GROUP_RANGE, Stream
from vkfuse_providers.spec import ProviderInfo, Unavailable, hookimpl

VKFUSE_API_VERSION = 1

_FOLDER = Path(os.environ["AUDITED_STREAM"])
# Runs may have the workspace in any order, but not in the same wave.
_FOLLOWS = {"read": ("write", "workspace"), "write": ("read", "write", "workspace"), "workspace": ("read", "write")}


class _Slab:
    """For each aligned piece: the extent that it was last handed out in, and the last wave to use it in each way."""

    def __init__(self, nbytes):
        self.first, self.end, self.is_workspace = np.zeros((3, nbytes // ALIGNMENT), np.int64)
        self.last_wave = {way: np.zeros_like(self.first) for way in _FOLLOWS}


_slabs, _read_counts = {}, defaultdict(int)
# In the order in which they were added: each run's parameters, and what it touches.
_waiting = []


def _hand_out(block, offset, nbytes, *, is_workspace):
    if (slab := _slabs.get(block.slab.memory)) is None:
        slab = _slabs[block.slab.memory] = _Slab(block.slab.nbytes)
    first, end = (block.start + offset) // ALIGNMENT, aligned(block.start + offset + nbytes) // ALIGNMENT
    slab.first[first:end], slab.end[first:end], slab.is_workspace[first:end] = first, end, is_workspace


def _touched(chain, parameters):
    at, found = GROUP_RANGE.size, set()
    for kernel, memories, word_count, _ in chain.launches:
        starts = struct.unpack_from(f"<{len(memories)}I", parameters, at)
        for binding, (memory, start) in enumerate(zip(memories, starts, strict=True)):
            slab, piece = _slabs[memory], start // ALIGNMENT
            way = "workspace" if slab.is_workspace[piece] else "read" if binding < _read_counts[kernel] else "write"
            found.add((slab, slab.first[piece], slab.end[piece], way))
        at += 4 * word_count
    return found


def _audit(waves, first_wave):
    wave_of = {
        id(run): number for number, wave in enumerate(waves, first_wave) for x in wave.values() for run in x.parameters
    }
    assert len(wave_of) == len(_waiting)
    workspaces = defaultdict(list)
    for run, touched in _waiting:
        wave = wave_of[id(run)]
        for slab, first, end, way in touched:
            last = max(slab.last_wave[earlier][first:end].max() for earlier in _FOLLOWS[way])
            assert last < wave, f"a {way} in wave {wave} has to follow wave {last}"
            if way == "workspace":
                assert all(end <= a or b <= first for a, b in workspaces[wave, slab]), "two runs share a workspace"
                workspaces[wave, slab].append((first, end))
        for slab, first, end, way in touched:
            slab.last_wave[way][first:end] = slab.last_wave[way][first:end].clip(wave)
    _waiting.clear()


def _around(owner, name):
    def replace(wrapper):
        inner = getattr(owner, name)
        setattr(owner, name, lambda *arguments: wrapper(inner, *arguments))

    return replace


@_around(Program, "add")
def _add_dispatch(inner, program, dispatch):
    _read_counts[dispatch.kernel] = len(dispatch.reads)
    inner(program, dispatch)


@_around(DeviceMemory, "allocate")
def _allocate(inner, memory, nbytes):
    for block in (pages := inner(memory, nbytes)):
        _hand_out(block, 0, block.nbytes, is_workspace=False)
    return pages


@_around(DeviceMemory, "workspace")
def _workspace(inner, memory, nbytes, wave):
    block, offset, _ = found = inner(memory, nbytes, wave)
    assert offset + nbytes <= block.nbytes
    _hand_out(block, offset, nbytes, is_workspace=True)
    return found


@_around(Stream, "add")
def _add(inner, stream, chain, grids, parameters, *rest):
    _waiting.append((parameters, _touched(chain, parameters)))
    (_FOLDER / "steps").write_text(f"{chain.step_count} {len(chain.launches)}")
    inner(stream, chain, grids, parameters, *rest)


@_around(recorder, "_steps")
def _steps(inner, chain, place):
    return [step[::-1] for step in inner(chain, place)]


@_around(Stream, "_hand_over")
def _hand_over(inner, stream, submission):
    _audit(submission.waves, stream.first_wave)
    inner(stream, submission)


def _fixed(read):
    return property(read, lambda *_: None)


_can_submit = Stream.can_submit.fget
Stream.can_submit = property(lambda stream: _can_submit(stream) and not (_FOLDER / "held").exists())
Stream.slice_s = _fixed(lambda stream: stream.time_s(0, 5) / 2 if (_FOLDER / "short").exists() else 1.0)
Pace.work_per_s = _fixed(lambda _: 1e30)


def _refuse(_settings, _named):
    raise Unavailable("a plugin has to bring something")


@hookimpl
def vkfuse_provider():
    return ProviderInfo("audited", -1, _refuse)
