"""The cache of recorded dispatches.

They read their grids from the parameter buffer too, so a recording serves any sizes and up to some number of runs of
each chain, and also a submission that lacks some of its chains. A crowd of clients, whose submissions mix the same few
plans in ever new ways, so comes to share one.
"""

import itertools
from collections.abc import Sequence, Set
from typing import TypeAlias

from vkfuse_plan.recent import Recent
from vkfuse_providers.gpu.commands.recorder import Place, Recorder, Recording
from vkfuse_providers.gpu.runtime.driver import GRID, IDLE_SHARE, Chain, Memory, Wave

# Each running submission has a part of the parameter buffer. Its own parameters take at most a share, so that a
# recording has room for further runs.
PART_NBYTES, SUBMISSION_NBYTES = 4 << 20, 768 << 10
_MAX_RECORDINGS, _MAX_MIXES, _MAX_CROWDS = 512, 4096, 8
# In microseconds on an H200: a barrier with work behind it and without, and a dispatch with a grid and without.
_STEP, _EMPTY_STEP, _DISPATCH, _EMPTY_DISPATCH = 5, 2.2, 1, 0.2
# What a submission may lose to the parts of a recording that it does not use, as a share and in microseconds.
_MAX_WASTE, _FREE_WASTE = 0.4, 5

# For each wave, how many runs of each chain.
_Counts: TypeAlias = list[dict[Chain, int]]


def _size(counts: _Counts) -> tuple[int, int]:
    """Its barriers and its dispatches."""
    steps = sum([max([chain.step_count for chain in wave]) for wave in counts])
    return steps, sum([len(chain.launches) for wave in counts for chain in wave])


def _nbytes(counts: _Counts) -> int:
    return sum(x.parameter_nbytes * n + GRID.size * len(x.launches) for wave in counts for x, n in wave.items())


def _merged(first: _Counts, second: _Counts) -> _Counts:
    waves = itertools.zip_longest(first, second, fillvalue=dict[Chain, int]())
    return [{chain: max(a.get(chain, 0), b.get(chain, 0)) for chain in a | b} for a, b in waves]


def _is_worth_it(recorded: _Counts, wanted: _Counts) -> bool:
    (steps, dispatches), (own_steps, own_dispatches) = _size(recorded), _size(wanted)
    waste = _EMPTY_STEP * (steps - own_steps) + _EMPTY_DISPATCH * (dispatches - own_dispatches)
    allowed = _FREE_WASTE + _MAX_WASTE * (_STEP * own_steps + _DISPATCH * own_dispatches)
    return waste <= allowed and _nbytes(recorded) <= PART_NBYTES


class _Laid:
    """A recording, and where it reads each chain's parameters and grids."""

    def __init__(self, counts: _Counts, part: int, recorder: Recorder) -> None:
        self.counts, self.part = counts, part
        self.chain_count = sum(map(len, counts))
        self._grids_at = grids_at = part * PART_NBYTES
        self._no_grids = bytes(GRID.size * _size(counts)[1])
        self._places: list[dict[Chain, Place]] = []
        at = grids_at + len(self._no_grids)
        for wave in counts:
            self._places.append(places := {})
            for chain, count in wave.items():
                places[chain] = Place(at, grids_at, count)
                at, grids_at = at + count * chain.parameter_nbytes, grids_at + GRID.size * len(chain.launches)
        self.recording = recorder.dispatches(self._places)

    def fill(self, buffer: memoryview, waves: Sequence[Wave]) -> bool:
        """False if a chain has more runs than there is room for."""
        if sum(map(len, waves)) < self.chain_count:
            buffer[self._grids_at : self._grids_at + len(self._no_grids)] = self._no_grids
        for wave, places in zip(waves, self._places):  # noqa: B905
            for chain, layers in wave.items():
                at, grids_at, count = places[chain]
                if len(layers.parameters) > count:
                    return False
                parameters, grid = b"".join(layers.parameters), layers.grid()
                buffer[at : at + len(parameters)] = parameters
                buffer[grids_at : grids_at + len(grid)] = grid
        return True

    def uses_any(self, memories: Set[Memory]) -> bool:
        return any(not memories.isdisjoint(chain.memories) for wave in self.counts for chain in wave)


class Recordings:
    def __init__(self, recorder: Recorder, parameters: memoryview) -> None:
        self._recorder, self._parameters = recorder, parameters
        self._kept = Recent[_Laid, _Laid](_MAX_RECORDINGS, discard=self._discard)
        # The recording for each mix of chains that has come up, by part. Those that were dropped are taken out.
        self._mixes: dict[tuple[object, ...], _Laid] = {}
        self._mixes_of: dict[_Laid, set[tuple[object, ...]]] = {}
        # The latest that were made for several chains in a wave.
        self._crowds: list[_Laid] = []
        self.made = 0

    def _discard(self, laid: _Laid) -> None:
        self._recorder.discard(laid.recording)
        self._crowds = [each for each in self._crowds if each is not laid]
        for mix in self._mixes_of.pop(laid, ()):
            if self._mixes.get(mix) is laid:
                del self._mixes[mix]

    def filled(self, waves: Sequence[Wave], part: int) -> Recording:
        """One that will run `waves`, whose parameters and grids are now in that part of the buffer."""
        laid = self._mixes.get(mix := (part, *map(frozenset, waves)))
        if laid is None or not laid.fill(self._parameters, waves):
            laid = self._find([{x: len(each.parameters) for x, each in wave.items()} for wave in waves], part, laid)
            laid.fill(self._parameters, waves)
            if len(self._mixes) >= _MAX_MIXES:
                self._mixes, self._mixes_of = {}, {}
            self._mixes[mix] = laid
            self._mixes_of.setdefault(laid, set()).add(mix)
        self._kept.get(laid)
        return laid.recording

    def _find(self, wanted: _Counts, part: int, outgrown: _Laid | None) -> _Laid:
        is_crowd = any(len(wave) > 1 for wave in wanted)
        like = [*(reversed(self._crowds) if is_crowd else ()), *filter(None, [outgrown])]
        like = [each for each in like if _is_worth_it(_merged(each.counts, wanted), wanted)]
        if found := next((x for x in like if x.part == part and _merged(x.counts, wanted) == x.counts), None):
            return found
        # Where runs have met once, more will.
        is_shared = is_crowd or any(count > 1 for wave in wanted for count in wave.values())
        roomy = [
            {x: 1 << (count + 1).bit_length() if is_shared else count for x, count in wave.items()} for wave in wanted
        ]
        choices = [*(_merged(x.counts, each) for x in like[:1] for each in (roomy, wanted)), roomy, wanted]
        laid = _Laid(next(each for each in choices if _nbytes(each) <= PART_NBYTES), part, self._recorder)
        self.made += 1
        if is_crowd:
            self._crowds = [*self._crowds[1 - _MAX_CROWDS :], laid]
        return self._kept.put(laid, laid)

    def drop_those_with(self, memories: Set[Memory]) -> None:
        self._kept.drop(lambda laid: laid.uses_any(memories))

    def trim(self, share: float = IDLE_SHARE) -> None:
        self._kept.trim(share)
