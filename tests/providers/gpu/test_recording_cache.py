"""The cache of recordings, without a device: whichever it gives runs exactly the dispatches of the submission."""

import itertools
import random
import struct

import pytest

from vkfuse_providers.gpu.commands import recordings
from vkfuse_providers.gpu.commands.recorder import _steps
from vkfuse_providers.gpu.commands.recordings import PART_NBYTES, SUBMISSION_NBYTES, Recordings
from vkfuse_providers.gpu.runtime.driver import Chain, Launch, Layers

GRID = struct.Struct("<3I")


def chain(name, length=2, words=3, slab="slab"):
    return Chain([Launch((name, number), (slab,), words) for number in range(length)])


class Device:
    """The recorder, and a queue that reads its parameters and grids as a device would."""

    def __init__(self):
        self.buffer, self.live, self._random = memoryview(bytearray(3 * PART_NBYTES)), {}, random.Random(0)
        self.cache = Recordings(self, self.buffer)

    def dispatches(self, waves):
        self.live[recording := object()] = waves
        return recording

    def discard(self, recording):
        del self.live[recording]

    def _layers(self, chain, count):
        lengths = {self._random.randint(1, 9) for _ in range(min(count, 3))}
        runs = [self._random.randbytes(chain.parameter_nbytes) for _ in range(count)]
        return Layers(runs, [GRID.pack(length, 1, 1) * len(chain.launches) for length in lengths])

    def _executed(self, wave, part):
        found = {}
        for each, place in wave.items():
            for kernel, _, word, stride, grid_at in itertools.chain(*_steps(each, place)):
                x, y, layers = GRID.unpack_from(self.buffer, grid_at)
                starts, nbytes = [4 * (word + z * stride) for z in range(layers)], 4 * each.launches[0].parameter_words
                assert {at // PART_NBYTES for at in (grid_at, *starts, *(x + nbytes - 1 for x in starts))} == {part}
                if x * y * layers:
                    found[kernel] = x, [bytes(self.buffer[start : start + nbytes]) for start in starts]
        return found

    def submit(self, *counts, part=0):
        """Each wave as how many runs it has of each chain. Returns how many recordings that took."""
        waves = [{each: self._layers(each, count) for each, count in wave.items()} for wave in counts]
        before, recording = self.cache.made, self.cache.filled(waves, part)
        executed = [self._executed(wave, part) for wave in self.live[recording]]
        assert list(filter(None, executed)) == list(map(_meant, waves))
        return self.cache.made - before


def _meant(wave):
    found = {}
    for each, layers in wave.items():
        widest = max(GRID.unpack_from(grid)[0] for grid in layers.grids)
        for number, (kernel, _, words, _) in enumerate(each.launches):
            found[kernel] = widest, [run[4 * words * number :][: 4 * words] for run in layers.parameters]
    return found


@pytest.fixture
def device():
    return Device()


A, B, C = map(chain, "abc")


def test_a_recording_has_room_for_more_runs_once_two_have_met(device):
    assert [device.submit({A: count}) for count in (1, 1, 2, 4, 1, 3, 5, 8, 2)] == [1, 0, 1, 0, 0, 0, 1, 0, 0]


def test_each_part_of_the_buffer_has_its_own(device):
    assert [device.submit({A: 1, B: 1}, part=part) for part in (0, 1, 0, 2, 1)] == [1, 1, 0, 1, 0]


def test_a_union_serves_any_of_its_mixes(device):
    mixes = [{A: 1, B: 1}, {B: 2, C: 1}, {A: 3, C: 1}, {C: 1, B: 1, A: 1}, {A: 1, B: 1}]
    assert list(map(device.submit, mixes)) == [1, 1, 0, 0, 0]


def test_a_small_submission_does_not_sit_through_a_long_chain(device):
    device.submit({A: 1, chain("long", 200): 1})
    assert device.submit({A: 1, B: 1}) == 1
    assert [set(wave) for wave in [*device.live.values()][-1]] == [{A, B}]


def test_the_largest_submissions_fit_in_their_part(device):
    for number in range(8):
        large = chain(number, 1, SUBMISSION_NBYTES // 4 - 64)
        assert device.submit({large: 1, A: 1}, part=1) == 1


def test_those_of_a_released_slab_go(device):
    other = chain("other", slab="released")
    assert device.submit({A: 1}) + device.submit({A: 1, B: 1, other: 1}) + device.submit({A: 1, B: 1}) == 2
    device.cache.drop_those_with({"released"})
    assert len(device.live) == 1
    assert [device.submit({A: 1}), device.submit({A: 1, B: 1})] == [0, 1]


def test_the_least_recently_used_go_first(monkeypatch):
    monkeypatch.setattr(recordings, "_MAX_RECORDINGS", 2)
    device = Device()
    assert [device.submit({each: 1}) for each in (A, B, A, C, A, B)] == [1, 1, 0, 1, 0, 1]
    device.cache.trim(0)
    assert device.live == {}
    assert device.submit({B: 1}) == 1


@pytest.mark.parametrize(("max_recordings", "max_mixes"), [(512, 4096), (5, 7)])
def test_random_mixes(monkeypatch, max_recordings, max_mixes):
    monkeypatch.setattr(recordings, "_MAX_RECORDINGS", max_recordings)
    monkeypatch.setattr(recordings, "_MAX_MIXES", max_mixes)
    device, draw = Device(), random.Random(1)
    chains = [chain(name, draw.randint(1, 3), draw.randint(2, 9), name % 3) for name in range(6)]

    def submit():
        waves = [draw.sample(chains, draw.randint(2, 6)) for _ in range(draw.randint(1, 2))]
        return device.submit(*[{x: draw.randint(1, 5) for x in wave} for wave in waves], part=draw.randrange(2))

    for _ in range(10):
        assert sum(submit() for _ in range(30)) > 0
        assert len(device.live) <= max_recordings
        device.cache.drop_those_with({draw.randrange(3)})
    made = [sum(submit() for _ in range(200)) for _ in range(3)]
    assert made[-1] < (10 if max_recordings == 512 else 200), made
