"""Taking turns, on a pretend device that holds ten units of work a submission and finishes one when it is told to."""

import itertools
import time
from types import SimpleNamespace

import pytest

from vkfuse_daemon.loop.scheduler import IDLE, Scheduler
from vkfuse_daemon.state.client import Client
from vkfuse_daemon.state.lane import Lane
from vkfuse_providers.spec import Latch


class Device:
    gather_s, gathers_while_busy, is_contended = 60, False, False

    def __init__(self, in_flight):
        self.in_flight, self.running, self.finished = in_flight, [], []
        self.batch = SimpleNamespace(work=[], done=Latch())

    is_backed_up = property(lambda self: len(self.running) >= self.in_flight)
    has_work = property(lambda self: bool(self.batch.work) and not self.is_backed_up)
    is_full = property(lambda self: len(self.batch.work) >= 10)

    def note_contention(self, is_contended):
        self.is_contended = is_contended

    def submit(self):
        self.running.append(self.batch)
        self.batch = SimpleNamespace(work=[], done=Latch())

    def collect(self):
        return 0.001 if self.running else None

    def finish(self):
        return None

    def finish_one(self):
        self.finished.append((oldest := self.running.pop(0)).work)
        oldest.done.open()


class Bench:
    def __init__(self, in_flight):
        self.device, self.dropped = Device(in_flight), []
        self.scheduler = Scheduler(self.device, self.dropped.append)

    def start(self, steps, client=None):
        lane = Lane(client or Client(b"", None, None, 0))
        self.scheduler.add(lane, steps(lane))
        self.scheduler.notice(lane)
        return lane

    def heavy(self, name, client=None):
        def steps(_):
            while True:
                self.device.batch.work += [name] * 5
                yield None

        return self.start(steps, client)

    def light(self, name, units=1, calls=1, client=None):
        def steps(_):
            for _ in range(calls):
                self.device.batch.work += [name] * units
                yield self.device.batch.done
            yield IDLE

        return self.start(steps, client)

    def run(self, submissions):
        """Who had work in each of the next submissions to finish."""
        for _ in range(submissions):
            while self.scheduler.advance(lambda: False) == 0:
                pass
            self.device.finish_one()
        return [set(work) for work in self.device.finished[-submissions:]]


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("heavy_count", [1, 7])
def test_a_small_call_waits_only_for_what_is_running_and_then_goes_alone(in_flight, heavy_count):
    bench = Bench(in_flight)
    for name in range(heavy_count):
        bench.heavy(name)
    assert set(itertools.chain(*bench.run(2 * heavy_count))) == set(range(heavy_count))
    while bench.scheduler.advance(lambda: False) == 0:
        pass
    bench.light("small")
    assert bench.run(in_flight + 1)[-1] == {"small"}


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("units", [1, 10])
def test_small_calls_that_never_cease_do_not_starve_a_heavy_client(in_flight, units):
    bench = Bench(in_flight)
    bench.heavy("heavy")
    bench.run(2)
    for name in range(5):
        bench.light(name, units, calls=100)
    finished = bench.run(60)
    assert all(any("heavy" in each for each in finished[at : at + 4]) for at in range(56))
    assert set(range(5)) <= set(itertools.chain(*finished))


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("units", [3, 10])
def test_a_small_call_does_not_wait_for_every_lane_of_a_busy_client(in_flight, units):
    bench, busy = Bench(in_flight), Client(b"", None, None, 0)
    for name in range(300):
        bench.light(name, units, calls=100, client=busy)
    bench.run(3)
    bench.light("small")
    assert "small" in set(itertools.chain(*bench.run(in_flight + 3)))


@pytest.mark.parametrize("has_more_requests", [False, True])
def test_only_a_reply_goes_ahead_of_a_crowd(has_more_requests):
    bench, order = Bench(1), []

    def steps(lane):
        bench.device.batch.work.append("reader")
        lane.is_answering = True
        yield bench.device.batch.done
        order.append("reader")
        yield IDLE

    def crowding(_):
        order.append("other")
        bench.device.batch.work += ["other"] * 10
        yield IDLE

    bench.start(steps).client.requests.extend([None] * has_more_requests)
    for _ in range(5):
        bench.start(crowding)
    bench.run(2)
    assert ("reader" in order) != has_more_requests


def test_heavy_clients_get_equal_shares_however_many_lanes_they_have():
    bench, busy = Bench(1), Client(b"", None, None, 0)
    for name in range(20):
        bench.heavy(name, busy)
    bench.heavy("lone")
    bench.run(100)
    finished = bench.run(100)
    assert sum("lone" in each for each in finished) >= 45
    assert set(range(20)) <= set(itertools.chain(*finished))


def test_new_requests_are_heard_between_the_turns_of_one_clients_lanes():
    bench, busy, done = Bench(1), Client(b"", None, None, 0), []

    def steps(lane):
        time.sleep(0.002)
        done.append(lane)
        yield IDLE

    for _ in range(20):
        bench.start(steps, busy)
    assert bench.scheduler.advance(lambda: False) == 0
    assert len(done) <= 2


def test_a_departed_client_is_ended_only_once_it_may_be_interrupted():
    bench, done = Bench(1), []

    def steps(client):
        with client.uninterruptible:
            for step in range(3):
                bench.device.batch.work.append(step)
                yield bench.device.batch.done
                done.append(step)
        yield None
        done.append("too far")

    client = bench.start(steps)
    bench.run(1)
    bench.scheduler.cancel(client)
    bench.run(2)
    while bench.scheduler.advance(lambda: False) == 0:
        pass
    assert (done, bench.dropped, bench.scheduler.is_idle) == ([0, 1, 2], [client], True)
