"""What happens to a replay's arrays before it, during it and right behind it."""

import random

import numpy as np
import pytest
from support.daemons import wait_until
from support.oracle import assert_same, whole
from support.replays import RawPlan, counted, release, replayed, switched, upload

import vkfuse as vf

pytestmark = pytest.mark.usefixtures("_either_way")
SQUARE = (6, 6)
X, W, V = (whole(*SQUARE, seed=seed) % 3 for seed in range(3))


def model(x, w):
    return x @ w @ w @ w @ w % 5


def write(x, w):
    y = x.copy()
    y[0] = (w @ w @ w @ w)[1] % 3 + x[0]
    return y


def gather(x, index, w):
    return x[index] @ w, x @ w @ w


MODEL, WRITE = RawPlan(0, model, SQUARE, SQUARE), RawPlan(1, write, SQUARE, SQUARE)
GATHER = RawPlan(2, gather, SQUARE, np.zeros(6, np.int32), SQUARE)
NEGATE = RawPlan(3, lambda x: -x, SQUARE)
GOOD, BAD = np.arange(6, dtype=np.int32)[::-1], np.int32([0, 1, 2, 7, 4, 5])


@pytest.fixture
def client(client):
    """It has W as 0, X as 1 and GOOD as 2. It has run each plan, and last of all MODEL twice with that weight."""
    client.do(*[each.define for each in (MODEL, WRITE, GATHER, NEGATE)], upload(0, W), upload(1, X), upload(2, GOOD))
    client.do(WRITE.run([1, 0], [90]), WRITE.run([90, 0], [91], donated=[90]), NEGATE.run([91], [92]))
    client.do(NEGATE.run([92], [93]), GATHER.run([1, 2, 0], [94, 95]))
    client.do(MODEL.run([92, 0], [96]), MODEL.run([93, 0], [97]), release(*range(90, 98)), ["sync"])
    return client


@pytest.mark.parametrize("has_rival", [False, True], ids=["alone", "another lane brings other weights"])
def test_a_weight_is_released_behind_a_queued_replay(daemon, client, has_rival):
    """No other array here has its size, so the next ones that do would get its memory."""
    wide, rival = whole(6, 200) % 3, whole(6, 200, seed=1) % 3
    plan = RawPlan(4, lambda x, w: model(x, w[:, :6]), X, wide)
    client.do(plan.define, upload(3, wide), upload(4, rival), *[plan.run([1, 3], [each]) for each in (8, 9)], ["sync"])
    with replayed(1 + has_rival):
        with switched(daemon, "held"):
            goal = daemon.status()["requests"] + 2
            client.post(plan.run([1, 3], [10]), release(3), *[upload(each, rival) for each in range(20, 40)], lane=1)
            client.post(*[plan.run([1, 4], [11])] * has_rival, lane=2)
            wait_until(lambda: daemon.status()["requests"] >= goal, "both have arrived")
        assert [client.receive()[2] for _ in range(2)] == [None, None]
    client.check(10, model(X, wide[:, :6]))
    if has_rival:
        client.check(11, model(X, rival[:, :6]))


def test_a_weight_that_is_still_to_be_computed(client):
    with replayed(2):
        client.do(MODEL.define, NEGATE.run([0], [3]), MODEL.run([1, 3], [10]), MODEL.run([1, 3], [11]))
    client.check(11, model(X, -W))


@pytest.mark.parametrize("is_replay", [True, False])
def test_a_weight_is_written_over_behind_queued_replays(client, is_replay):
    runs = [] if is_replay else [WRITE.define]
    with replayed(3 + is_replay) as change:
        runs += MODEL.run([1, 0], [10]), MODEL.run([10, 0], [11]), WRITE.run([0, 1], [12], donated=[0])
        client.do(*runs, MODEL.run([1, 12], [13]))
    assert change["writes_in_place"] == 1
    for array_id, expected in enumerate([model(X, W), model(model(X, W), W), write(W, X), model(X, write(W, X))], 10):
        client.check(array_id, expected)
    client.do(MODEL.run([1, 0], [14]))
    assert client.failure(14)[0] == "ArrayLost"


def test_weights_that_take_turns(client):
    client.do(upload(3, V))
    weights = [0, 0, 3, 3, 3, 0, 3, 4, 4, 4]
    with replayed():
        runs = [MODEL.run([1, each], [10 + number]) for number, each in enumerate(weights)]
        client.do(MODEL.run([3, 0], [5]), NEGATE.run([3], [4]), *runs)
    for array_id, each in enumerate(weights, 10):
        client.check(array_id, model(X, {0: W, 3: V, 4: -V}[each]))


def test_ids_that_are_used_again(client):
    with replayed():
        for seed in range(5):
            client.do(release(1, 10), upload(1, x := whole(*SQUARE, seed=seed)), MODEL.run([1, 0], [10]))
            client.check(10, model(x, W))


def test_writes_in_place_one_behind_the_other(client):
    client.do(upload(10, expected := X))
    with replayed() as change:
        client.do(*[WRITE.run([each, 0], [each + 1], donated=[each]) for each in range(10, 14)])
    for _ in range(4):
        expected = write(expected, W)
    client.check(14, expected)
    assert (change["writes_in_place"], client.failure(13)[0]) == (4, "ArrayLost")


def test_large_elementwise_work_writes_over_what_is_given_up(client):
    shape = (1 << 15, 4)
    spread = RawPlan(4, lambda x: vf.broadcast_to(x, shape) + 1, (4,))
    step = RawPlan(5, lambda x, y: (x * 2 + y, x.max(axis=0)), shape, (4,))
    runs = [step.run([each, 3], [each + 2, each + 3], donated=[each]) for each in range(10, 18, 2)]
    client.do(spread.define, step.define, upload(3, y := whole(4)), spread.run([3], [10]), runs[0])
    with replayed() as change:
        client.do(*runs[1:])
    client.check(19, 15 * y + 8)
    client.check(18, np.tile(31 * y + 16, (64, 1)))
    assert change["writes_in_place"] == 3


def test_a_donated_id_that_is_used_again(client):
    with replayed() as change:
        for seed in range(4):
            client.do(release(9, 10), upload(9, x := whole(*SQUARE, seed=seed)), WRITE.run([9, 0], [10], donated=[9]))
            client.check(10, write(x, W))
    assert change["writes_in_place"] == 4


@pytest.mark.parametrize("holder", ["itself", "another client"])
def test_a_donated_array_that_has_another_holder_is_copied(client, new_client, holder):
    other = client if holder == "itself" else new_client()

    def round_(array_id):
        ticket = client.do(upload(array_id, X), ["lend", array_id])
        other.do(["redeem", ticket, array_id + 1, ["float32", X.size]])
        client.do(WRITE.run([array_id, 0], [array_id + 2], donated=[array_id]))
        client.check(array_id + 2, write(X, W))
        other.check(array_id + 1, X)

    round_(10)
    with replayed() as change:
        round_(20)
    assert change["writes_in_place"] == 0


def test_a_donated_array_that_the_run_has_twice_is_copied(client):
    client.do(upload(10, X), upload(11, V), upload(12, W), WRITE.run([12, 0], [20], donated=[12]))
    with replayed() as change:
        client.do(WRITE.run([10, 10], [21], donated=[10]), WRITE.run([11, 11], [22], donated=[11]))
    client.check(21, write(X, X))
    client.check(22, write(V, V))
    assert change["writes_in_place"] == 0


def test_a_check_that_fails_at_a_later_call_fails_only_what_depends_on_it(client):
    with replayed():
        client.do(upload(3, BAD), *[GATHER.run([1, x, 0], [10 * x, 10 * x + 1]) for x in (3, 2)])
    kind, message = client.failure(30)
    assert (kind, "index 7 is out of bounds" in message) == ("IndexError", True)
    client.check(31, X @ W @ W)
    client.check(20, X[GOOD] @ W)


@pytest.mark.parametrize("is_known", [False, True], ids=["open", "failed"])
def test_an_input_with_a_check_that_fails(client, is_known):
    runs = [upload(3, BAD), GATHER.run([1, 3, 0], [10, 11]), *[["sync"]] * is_known]
    client.do(*runs, *[MODEL.run([1, 10], [each]) for each in (12, 13, 14)], MODEL.run([10, 0], [15]))
    assert [client.failure(each)[0] for each in range(12, 16)] == ["IndexError"] * 4
    with replayed():
        client.do(MODEL.run([11, 0], [16]))
    client.check(16, model(X @ W @ W, W))


def test_an_open_check_reaches_only_the_results_that_read_its_array(client):
    plan = RawPlan(4, lambda x, y: (x @ x, y @ y), SQUARE, SQUARE)
    client.do(plan.define, plan.run([0, 0], [10, 11]), upload(3, BAD), ["sync"])
    with replayed(2):
        client.do(GATHER.run([1, 3, 0], [12, 13]), plan.run([12, 1], [14, 15]))
    assert client.failure(14)[0] == "IndexError"
    client.check(15, X @ X)


def test_many_open_checks(client):
    client.do(upload(10, X), upload(3, np.eye(6, dtype=np.float32)))
    with replayed():
        client.do(*[GATHER.run([each, 2, 3], [each + 1, None]) for each in range(10, 51)])
    client.check(51, X[GOOD])


def test_outputs_that_are_dropped(client):
    with replayed():
        client.do(*[GATHER.run([1, 2, 0], kept) for kept in ([10, None], [None, 11], [None, None], [12, 13])])
    for array_id, expected in zip((10, 11, 12, 13), gather(X, GOOD, W) * 2, strict=True):
        client.check(array_id, expected)


def test_random_requests(client):
    draw, held, weight = random.Random(0), {0: W, 1: X}, 0
    with counted() as change:
        for _ in range(25):
            commands = []
            for _ in range(12):
                # Larger numbers would round.
                usable = [each for each, values in held.items() if abs(values).max() <= 6]
                new, x = draw.choice([each for each in range(3, 40) if each not in held]), draw.choice(usable)
                weight = weight if weight in usable and draw.random() < 0.85 else draw.choice(usable)
                if len(usable) < 4 or (kind := draw.random()) < 0.1:
                    held[new] = whole(*SQUARE, seed=draw.randrange(99)) % 3
                    commands.append(upload(new, held[new]))
                elif kind < 0.6:
                    held[new] = model(held[x], held[weight])
                    commands.append(MODEL.run([x, weight], [new]))
                else:
                    held[new] = write(held[x], held[weight])
                    commands += WRITE.run([x, weight], [new], donated=[x]), release(x)
                    del held[x]
                while len(held) > 8:
                    del held[gone := draw.choice([each for each in held if each != new])]
                    commands.append(release(gone))
            client.do(*commands)
            for array_id, values in held.items():
                client.check(array_id, values)
    assert change["plans_replayed"] > 0.8 * change["plans_run"] and change["writes_in_place"] > 50


def test_a_jitted_model_whose_weight_is_published_replaced_and_written_to(daemon):
    vf.publish("weight", vf.asarray(W))
    jitted, weight, x = vf.jit(model), vf.lookup("weight"), vf.asarray(X)
    assert_same(jitted(x, weight), model(X, W))
    with replayed():
        results = [jitted(x, weight), jitted(x, weight)]
        vf.unpublish("weight")
        results.append(jitted(x, weight))
        weight = vf.asarray(V)
        results += jitted(x, weight), jitted(x, weight)
    weight[0] = 1
    vf.eval(weight)
    with replayed():
        results.append(jitted(x, weight))
    for found, expected in zip(results, [W, W, W, V, V, np.vstack([np.ones_like(V[0]), V[1:]])], strict=True):
        assert_same(found, model(X, expected))
