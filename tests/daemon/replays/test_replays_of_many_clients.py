"""Replays of many clients share submissions, dispatches and recordings, and keep to their own bytes."""

import random

import numpy as np
from support.daemons import wait_until
from support.oracle import whole
from support.replays import RawPlan, counted, release, replayed, switched, upload

import vkfuse as vf

W = whole(8, 8) % 3


def model(x, w):
    return (x @ w @ w @ w).max(axis=0)


class Worker:
    def __init__(self, client, rows):
        self.client, self._plan, self._rows, self._seed = client, RawPlan(0, model, (rows, 8), W), rows, 0
        client.do(self._plan.define, upload(0, W))

    def post(self):
        self._seed += 1
        self._x, own = whole(self._rows, 8, seed=self._seed), 2 * self._seed
        self.client.post(release(own - 2 or 1, own - 1), upload(own, self._x), self._plan.run([own, 0], [own + 1]))

    def check(self):
        assert self.client.receive()[2] is None
        self.client.check(2 * self._seed + 1, model(self._x, W))


def together(daemon, workers):
    with replayed(len(workers)) as change, switched(daemon, "held"):
        for goal, worker in enumerate(workers, daemon.status()["plans_run"] + 1):
            worker.post()
            wait_until(lambda goal=goal: daemon.status()["plans_run"] == goal, "its run has been handed over")
    assert change["submissions"] == 1
    for worker in workers:
        worker.check()
    return change["recordings_made"]


def crowd(new_client, sizes):
    workers = [Worker(new_client(), rows) for rows in sizes]
    for worker in workers:
        worker.post()
        worker.check()
    return workers


def test_clients_with_different_sizes_in_one_submission(daemon, new_client):
    workers = crowd(new_client, [*range(20, 60, 4), *[24] * 18, 400, 500])
    for count in (30, 7, 19):
        together(daemon, random.Random(count).sample(workers, count))


def test_any_part_of_a_crowd_needs_no_new_recording(daemon, new_client):
    workers = crowd(new_client, range(36, 64, 4))
    made = [together(daemon, workers[:count]) for count in (7, 7, 3, 5, 2, 6)]
    # A plain kp's grids are part of its recordings.
    assert made[1] == 0 and (sum(made[1:]) == 0 or "async_submit" not in vf.stats()["features"])


def test_more_temporaries_than_the_workspace_has_room_for(daemon, client):
    plan = RawPlan(0, lambda x: vf.cumsum(x[:, None] * x, axis=0).max(axis=1), (300,))
    inputs = [whole(300, seed=seed) for seed in range(8)]
    client.do(plan.define, *[upload(*each) for each in enumerate(inputs)], plan.run([0], [9]), ["sync"])
    with replayed():
        client.do(*[plan.run([each], [10 + each]) for each in range(8)])
    for array_id, x in enumerate(inputs, 10):
        client.check(array_id, np.cumsum(x[:, None] * x, axis=0).max(axis=1))


def test_a_client_leaves_in_the_middle_of_a_long_replay(daemon, new_client):
    def long(x, w):
        for _ in range(12):
            x = x @ w
        return x

    def in_use():
        stats = daemon.status()
        return stats["arrays"], stats["device_bytes"] - stats["pooled_bytes"]

    wait_until(lambda: vf.stats()["clients"] == 1 and in_use() == (0, 0), "the daemon is empty")
    plan, client = RawPlan(0, long, W, W), new_client()
    client.do(plan.define, upload(0, W), upload(1, W), plan.run([1, 0], [2]), ["sync"])
    before = in_use()
    with counted() as change, switched(daemon, "short"), switched(daemon, "held"):
        client.post(plan.run([1, 0], [3]))
        wait_until(lambda: in_use() > before, "the run has begun")
        client.close()
        wait_until(lambda: daemon.status()["clients"] == 1, "the daemon has noticed")
    wait_until(lambda: in_use() == (0, 0), "all of its memory is free")
    assert change["plans_run"] == 0
