"""When a stream times its submissions, watches them and wants the next, with a made-up device and clock."""

from types import SimpleNamespace

import pytest

from vkfuse_providers.gpu.runtime import stream as streams
from vkfuse_providers.gpu.runtime.driver import Chain, Finished, Launch


class Device:
    parameter_nbytes, upload_windows = 1 << 20, [bytes(1024)] * 3

    def __init__(self):
        self.now, self.seconds, self.timed = 0.0, 0.0, []
        self.stream = streams.Stream(self, SimpleNamespace(groups_per_axis=65535), is_hardware=True)

    def submit(self, submission):
        self.timed.append(submission.is_timed)
        self._end = self.now + self.seconds

    def finished(self, _frame, *, wait):
        return Finished(memoryview(b""), self.seconds if self.timed[-1] else None) if self.now >= self._end else None

    def start(self, chain, seconds):
        self.seconds = seconds
        self.stream.add(chain, b"", b"", [], [], 1e8)
        self.stream.submit()

    def run(self, chain, seconds):
        self.start(chain, seconds)
        self.now += 1
        assert self.stream.collect() is None


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(streams, "time", SimpleNamespace(monotonic=lambda: made.now))
    return (made := Device())


def new_chain():
    return Chain([Launch(object(), (), 0)])


def test_short_submissions_that_repeat_are_seldom_timed_and_still_counted(device):
    first, second = new_chain(), new_chain()
    for _ in range(14):
        device.run(first, 0.0002)
        device.run(second, 0.001)
    assert device.timed[:2] == [True, True] and sum(device.timed) == 5
    assert device.stream.seconds["compute"] == pytest.approx(14 * 0.0012)


def test_a_long_submission_is_always_timed_and_is_watched_as_it_begins_and_ends(device):
    chain = new_chain()
    device.run(chain, 0.008)
    device.start(chain, 0.008)
    began, pauses = device.now, []
    for age_s in (0.001, 0.004, 0.0079):
        device.now = began + age_s
        pauses.append(device.stream.collect())
    assert pauses[0] == pauses[2] == 0 < pauses[1]
    assert 0.006 < device.stream.next_due_at - began < 0.008
    assert all(device.timed)
