"""Arrays that come with their run give the values and errors of uploaded ones, and leave nothing behind."""

import contextlib
import os

import numpy as np
import pytest
from support.daemons import wait_until
from support.oracle import whole
from support.replays import RawClient, RawPlan, counted, release, replayed, start_audited, switched, upload

W = whole(6, 6)
X, Y = whole(6, 6, seed=1), whole(6, seed=2, dtype="int8")


def model(x, y, w):
    return x @ w @ w + y


PLAN = RawPlan(0, model, X, Y, W)


def call(client, seed, result):
    x, y = whole(6, 6, seed=seed), whole(6, seed=seed + 100, dtype="int8")
    client.do(PLAN.run([x, y, 0], [result]))
    client.check(result, model(x, y, W))


def warm(client):
    client.do(PLAN.define, upload(0, W))
    for seed in range(3):
        call(client, seed, 1)
        client.do(release(1))
    return client


@pytest.mark.usefixtures("_either_way")
def test_each_run_has_its_own_values_and_only_its_result_stays(client):
    warm(client)
    with replayed(5) as change:
        for seed in range(5):
            call(client, seed, 10 + seed)
    assert (change["arrays"], change["uploaded_bytes"]) == (5, 5 * (X.nbytes + Y.nbytes))


def test_runs_in_one_submission_keep_their_values_apart(daemon, client):
    warm(client)
    inputs = [(whole(6, 6, seed=seed), whole(6, seed=seed, dtype="int8")) for seed in range(20)]
    with replayed(20) as change, switched(daemon, "held"):
        client.do(*[PLAN.run([x, y, 0], [result]) for result, (x, y) in enumerate(inputs, 10)])
    assert change["submissions"] == 1
    for result, (x, y) in enumerate(inputs, 10):
        client.check(result, model(x, y, W))


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("places", [[0], [1], [0, 1]])
def test_they_may_lie_in_the_clients_segment(client, places):
    warm(client)
    with replayed(5) as change:
        for seed in range(5):
            x, y = whole(6, 6, seed=seed), whole(6, seed=seed + 100, dtype="int8")
            *command, given = PLAN.run([x, y, 0], [10 + seed])
            for place in places:
                os.pwrite(client.segment_fd, data := given[place][1], 272 * place)
                given[place][1] = [272 * place, len(data)]
            client.do([*command, given])
            os.pwrite(client.segment_fd, bytes(512), 0)  # the reply says that it has been read
            client.check(10 + seed, model(x, y, W))
    assert (change["arrays"], change["uploaded_bytes"]) == (5, 5 * (X.nbytes + Y.nbytes))


def test_more_runs_than_a_submission_takes(client):
    warm(client).do(*[PLAN.run([X + result, Y, 0], [result]) for result in range(10, 610)])
    for result in (10, *range(250, 280), 609):
        client.check(result, model(X + result, Y, W))


def test_any_input_may_be_given_in_one_run_and_resident_in_the_next(client):
    warm(client).do(upload(2, X), upload(3, Y))
    for result, inputs in enumerate([(2, Y, 0), (X, 3, 0), (2, 3, W), (2, 3, 0), (X, Y, W), (X, Y, 0)] * 2, 10):
        client.do(PLAN.run(inputs, [result]))
        client.check(result, model(X, Y, W))


@pytest.mark.parametrize("donated", [0, 1])
def test_beside_a_write_in_place(client, donated):
    x = whole(4096)
    plan = RawPlan(1, lambda total, step: total + step, x, x)
    client.do(plan.define, upload(0, x))
    for last in range(5):
        *command, _, given = plan.run([last, x], [last + 1])
        client.do([*command, [donated], given], release(last))
    client.check(5, 6 * x)


def changed(inputs=None, given=None):
    command = PLAN.run([X, Y, 0], [20])
    command[2], command[7] = (inputs or list)(command[2]), (given or list)(command[7])
    return command


BAD = {
    "too few": changed(given=lambda given: given[:1]),
    "none": changed(given=lambda _: []),
    "too many": changed(given=lambda given: given * 2),
    "swapped": changed(given=lambda given: given[::-1]),
    "too few bytes": changed(given=lambda given: [[slot, data[:-1]] for slot, data in given]),
    "too many bytes": changed(given=lambda given: [[slot, data * 2] for slot, data in given]),
    "a short span": changed(given=lambda given: [[slot, [0, len(data) - 1]] for slot, data in given]),
    "a span outside": changed(given=lambda given: [[slot, [1 << 30, len(data)]] for slot, data in given]),
    "no such segment": changed(given=lambda given: [[slot, [0, len(data), 77]] for slot, data in given]),
    "another dtype": PLAN.run([X.astype("i4"), Y, 0], [20]),
    "no such weight": PLAN.run([X, Y, 9], [20]),
    "an id in use": PLAN.run([X, Y, 0], [0]),
    "one of the daemon's ids": changed(inputs=lambda ids: [2 * each for each in ids]),
}


@pytest.mark.parametrize("_audited", ["vulkan"], indirect=True)
@pytest.mark.parametrize("name", BAD)
def test_the_error_is_that_of_a_first_run(new_client, name):
    (first := new_client()).do(PLAN.define, upload(0, W))
    expected, client = first.ask(BAD[name])[1], warm(new_client())
    assert expected[0] == "ProtocolError"
    with replayed(0) as change:
        assert [client.ask(BAD[name])[1] for _ in range(3)] == [expected] * 3
    assert change["arrays"] <= 0
    call(client, 7, 20)


def test_a_failed_check_is_that_of_its_own_run(client):
    rows = np.array([0, 5])
    plan = RawPlan(1, lambda rows, w: w[rows] + 1, rows, W)
    client.do(plan.define, upload(0, W))
    with replayed(5):
        client.do(*[plan.run([rows + (result == 14), 0], [result]) for result in range(10, 16)])
    assert client.failure(14)[0] == "IndexError"
    for result in (13, 15):
        client.check(result, W[rows] + 1)


def test_another_lane_may_define_the_plan_again_meanwhile(daemon, client):
    other = RawPlan(0, lambda x, y, w: x @ w - y, X, Y, W)
    warm(client)
    with switched(daemon, "held"):  # the uploads of the last runs have to wait for the next submission
        before = daemon.status()["requests"]
        client.post(*[PLAN.run([X, Y, 0], [result]) for result in range(10, 310)], lane=1)
        client.post(other.define, other.run([X, Y, 0], [1]), lane=2)
        wait_until(lambda: daemon.status()["requests"] == before + 2, "both have arrived")
    assert [client.receive()[2] for _ in range(2)] == [None, None]
    client.check(309, model(X, Y, W))
    client.check(1, X @ W - Y)


@pytest.mark.parametrize("_audited", ["vulkan"], indirect=True)
def test_a_run_keeps_its_plan_if_the_id_is_given_away_during_its_uploads(daemon, client):
    parts = [whole(2, seed=seed) for seed in range(600)]  # more than two submissions take
    total = RawPlan(0, lambda *parts: sum(parts), *parts)
    client.do(total.define)
    with switched(daemon, "held"):
        before = daemon.status()
        client.post(total.run(parts, [1]), lane=1)
        wait_until(lambda: daemon.status()["uploaded_bytes"] > before["uploaded_bytes"], "it has begun")
        client.post(PLAN.define, lane=2)
        wait_until(lambda: daemon.status()["requests"] == before["requests"] + 2, "both have arrived")
    assert [client.receive()[2] for _ in range(2)] == [None, None]
    client.check(1, sum(parts))


def test_a_client_that_goes_in_the_middle(daemon):
    with switched(daemon, "held"), contextlib.closing(RawClient(daemon)) as client:
        before = daemon.status()["plans_run"]
        client.post(PLAN.define, upload(0, W), *[PLAN.run([X, Y, 0], [result]) for result in range(10, 310)])
        wait_until(lambda: daemon.status()["plans_run"] > before + 1, "it has begun")
    wait_until(lambda: daemon.status()["arrays"] == 0, "its arrays have gone")
    wait_until(lambda: (now := daemon.status())["device_bytes"] == now["pooled_bytes"], "its memory is free")


def test_they_count_against_the_clients_limit(start_daemon, tmp_path):
    limit, grace, x = 1 << 20, 256 << 10, whole(4096)
    daemon = start_audited(start_daemon, tmp_path, "vulkan", client_memory_limit=limit)
    plan = RawPlan(0, lambda x: x.max(), x)
    with contextlib.closing(RawClient(daemon)) as client:
        client.do(plan.define, *[plan.run([x], [result]) for result in range(3)], release(0, 1, 2))
        client.do(*[upload(100 + number, x) for number in range((limit + grace) // x.nbytes - 1)], upload(99, x[:4]))
        with counted() as change:
            client.do(plan.run([x], [3]))
        assert client.failure(3)[0] == "OutOfMemory" and change["arrays"] == 0
        client.do(release(100), plan.run([x], [4]))
        client.check(4, x.max())
