"""What is prepared from an array that stays unchanged is kept, shared and never stale, and it gives way to arrays."""

import random

import numpy as np
import pytest
from support.daemons import wait_until
from support.oracle import assert_same, whole
from support.replays import RawPlan, counted, release, replayed, start_audited, switched, upload

import vkfuse as vf

MEBIBYTE = 1 << 20
LIMIT = 16 * MEBIBYTE
# More submissions than what has found no room waits for.
PAUSE = 70
X, W = whole(8, 16), whole(16, 16)


@pytest.fixture(scope="module")
def _audited(start_module_daemon, tmp_path_factory):
    folder, plugins = tmp_path_factory.mktemp("audited"), {"preparing": "support.preparing"}
    daemon = start_audited(start_module_daemon, folder, "vulkan", plugins=plugins, memory_limit=LIMIT)
    yield daemon
    daemon.stop()


@pytest.fixture(autouse=True)
def _empty(daemon):
    """Each test finds nothing kept, and its clients leave nothing."""
    wait_until(lambda: (now := daemon.status())["arrays"] == now["kept_bytes"] == 0, "the last test's arrays have gone")


def resident(values):
    vf.eval(array := vf.asarray(values))
    return array


def call(weights, hosts, rows=2, seed=0):
    """A new activation through each weight, all in one plan."""
    x = whole(rows, len(hosts[0]), seed=seed)
    given = vf.asarray(x)
    assert_same(sum(given @ each for each in weights), sum(x @ each for each in hosts))


def calls(count, *arguments, **options):
    """How many preparations were kept in all, and how many the last call skipped."""
    with counted() as change:
        for seed in range(count - 1):
            call(*arguments, seed=seed, **options)
        with counted() as last:
            call(*arguments, **options)
    return change["preparations_kept"], last["preparations_skipped"]


def pass_time():
    for _ in range(PAUSE):
        assert float(vf.asarray(X).sum()) == X.sum()


@pytest.mark.usefixtures("_either_way")
def test_replays_keep_their_weights_and_no_activation():
    hosts = [whole(16, 16, seed=seed) for seed in range(3)]
    weights = list(map(resident, hosts))
    call(weights, hosts)
    with replayed():
        assert calls(4, weights, hosts) == (3, 3)
    stats = vf.stats()
    assert stats["kept_bytes"] == 3 * W.nbytes
    assert stats["device_bytes"] - stats["pooled_bytes"] == 3 * W.nbytes
    weights.pop()
    assert vf.stats()["kept_bytes"] == 2 * W.nbytes
    assert calls(3, weights, hosts[:2])[1] == 2


def test_an_array_that_is_prepared_twice_in_one_call_is_not_kept():
    with counted() as change:
        for seed in range(3):
            x, a, b = (whole(16, 16, seed=3 * seed + each) for each in range(3))
            given = vf.asarray(x)
            assert_same(given @ vf.asarray(a) + given @ vf.asarray(b), x @ a + x @ b)
    assert change["preparations_kept"] == 0


def test_other_plans_and_sizes_share_one_copy():
    weight = resident(W)
    assert calls(2, [weight], [W]) == (1, 1)
    for rows in (9, 10, 11, 40):
        assert calls(2, [weight], [W], rows=rows) == (0, 1)
    with replayed(0) as change:
        assert_same(abs(vf.asarray(X) @ weight), abs(X @ W))
    assert (change["preparations_kept"], change["preparations_skipped"]) == (0, 1)


PRODUCT = RawPlan(0, lambda x, w: x @ w, X, W)


def sharers(new_client, count):
    """Clients that have the same array as 0, and have not used it yet."""
    first, *others = clients = [new_client() for _ in range(count)]
    first.do(upload(0, W))
    for other in others:
        other.do(["redeem", first.do(["lend", 0]), 0, ["float32", W.size]])
    for each in clients:
        each.do(PRODUCT.define)
    return clients


@pytest.mark.usefixtures("_either_way")
def test_clients_that_come_before_the_first_use_has_run_share_its_copy(daemon, new_client):
    clients = sharers(new_client, 5)
    clients[0].do(upload(1, X), PRODUCT.run([1, 0], [2]), ["sync"])
    with counted() as change:
        with switched(daemon, "held"):
            goal = daemon.status()["requests"] + len(clients)
            for number, each in enumerate(clients):
                each.post(upload(3, X + number), PRODUCT.run([3, 0], [4]))
            wait_until(lambda: daemon.status()["requests"] >= goal, "all have arrived")
        for number, each in enumerate(clients):
            assert each.receive()[2] is None
            each.check(4, (X + number) @ W)
    assert (change["preparations_kept"], change["preparations_skipped"], change["kept_bytes"]) == (1, 5, W.nbytes)


def test_a_preparation_that_is_abandoned_half_way_is_not_kept(daemon, new_client):
    """The submission is full after two of the three."""

    def model(x, w):
        return x @ w @ w.T @ w[::-1]

    (leaver, other), plan = sharers(new_client, 2), RawPlan(1, model, X, W)
    leaver.do(plan.define, upload(1, X), upload(2, X), plan.run([1, 0], [3]), ["sync"])
    with counted() as change, switched(daemon, "short"), switched(daemon, "held"):
        leaver.post(plan.run([2, 0], [4]))
        wait_until(lambda: daemon.status()["kept_bytes"], "it has begun")
        leaver.close()
        wait_until(lambda: daemon.status()["clients"] == 2, "the daemon has noticed")
    stats = vf.stats()
    assert (change["preparations_kept"], stats["device_bytes"] - stats["pooled_bytes"]) == (2, W.nbytes)
    other.do(plan.define, upload(1, X), plan.run([1, 0], [2]))
    other.check(2, model(X, W))


def test_one_function_for_all_layers_keeps_the_weights_of_each():
    hosts = [whole(16, 16, seed=seed) for seed in range(3)]
    weights = list(map(resident, hosts))
    for expected in (0, 3, 3):
        with counted() as change:
            for weight, host in zip(weights, hosts, strict=True):
                call([weight], [host])
        assert change["preparations_skipped"] == expected
    assert (change["plans_replayed"], change["preparations_kept"]) == (3, 0)


def test_a_preparation_of_several_arrays_follows_each_of_them_and_its_scalars():
    a, b = resident(W), resident(W.T.copy())
    for scale, is_skipped in [(2, 0), (2, 1), (2, 1), (3, 0), (4, 0), (2, 1), (3, 1)]:
        with counted() as change:
            assert_same(vf.maximum(a * scale, b), np.maximum(W * scale, W.T))
        assert change["preparations_skipped"] == is_skipped, scale
    b[0] = 99
    assert_same(vf.maximum(a * 3, b), np.maximum(W * 3, np.vstack([np.full((1, 16), 99, np.float32), W.T[1:]])))
    del b
    assert vf.stats()["kept_bytes"] == 0


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.usefixtures("_either_way")
def test_weights_that_are_written_over_or_replaced_are_prepared_again(client, seed):
    """Ids and memory are used again, and a request has several commands, which then share a submission."""
    both = RawPlan(1, lambda x, v, w: x @ v @ w, X, W, W)

    def written(w, x):
        w = w.copy()
        w[3] = x[0]
        return w

    def trained(x, w):
        return written(w, x @ w % 7)

    write, train = RawPlan(2, written, W, X), RawPlan(3, trained, X, W)
    draw, values, results = random.Random(seed), {0: W, 1: W.T.copy(), 9: X}, {}
    client.do(*[each.define for each in (PRODUCT, both, write, train)], *[upload(*each) for each in values.items()])
    ids, commands = [0, 1], []
    with counted() as change:
        for step in range(100, 220):
            place = draw.randrange(2)
            old, action = ids[place], draw.choice(["product"] * 3 + ["both"] * 6 + ["upload", "write", "train"])
            if action == "product":
                commands.append(PRODUCT.run([9, old], [step]))
                results[step] = X @ values[old]
            elif action == "both":
                commands.append(both.run([9, *ids], [step]))
                results[step] = X @ values[ids[0]] @ values[ids[1]]
            elif action == "upload":
                values[old] = whole(16, 16, seed=step)
                commands += release(old), upload(old, values[old])
            else:
                plan, order = (write, [old, 9]) if action == "write" else (train, [9, old])
                commands += plan.run(order, [step], donated=[old]), release(old)
                ids[place], values[step] = step, (written if plan is write else trained)(*[values[x] for x in order])
            if draw.random() < 0.6:
                client.do(*commands, ["sync"])
                commands = []
        client.do(*commands, ["sync"])
    for array_id, expected in results.items():
        client.check(array_id, expected)
    assert change["writes_in_place"] > 5 and change["preparations_kept"] > 5 and change["preparations_skipped"] > 50


def test_a_run_that_was_promised_its_memory_skips_them_too(client):
    """It is its plan's first, and writes over an input before it multiplies."""

    def step(cache, x, w):
        cache = cache.copy()
        cache[0] = x[0]
        return cache, cache[:8] @ w

    tall = whole(200, 16)
    plan = RawPlan(1, step, tall, X, W)
    client.do(PRODUCT.define, plan.define, upload(0, W), upload(1, X), upload(2, tall), PRODUCT.run([1, 0], [3]))
    client.do(["sync"])
    with replayed(0) as change:
        client.do(plan.run([2, 1, 0], [4, 5], donated=[2]))
    client.check(5, step(tall, X, W)[1])
    assert (change["writes_in_place"], change["preparations_skipped"]) == (1, 1)


def large(count, side=512):
    """Weights of 1 MiB, of which each call reads all."""
    hosts = [whole(side, side, seed=seed) for seed in range(count)]
    return list(map(resident, hosts)), hosts


def test_they_go_before_any_array_spills_and_come_back_later():
    weights, hosts = large(3)
    assert calls(3, weights, hosts) == (3, 3)
    with counted() as change:
        ballast = [resident(np.zeros(MEBIBYTE // 4, np.float32)) for _ in range(12)]
    assert (change["spilled_bytes"], change["kept_bytes"]) == (0, -3 * MEBIBYTE)
    with counted() as change:
        ballast += [resident(vf.zeros(MEBIBYTE // 4)) for _ in range(6)]
        call(weights, hosts)
    assert change["spilled_bytes"] > 0 and vf.stats()["device_bytes"] <= LIMIT
    ballast.clear()
    assert calls(3, weights, hosts) == (0, 0)
    pass_time()
    assert calls(3, weights, hosts) == (3, 3)


def test_a_model_that_passes_the_bound_keeps_a_steady_part_until_another_takes_its_place():
    weights, hosts = large(6)
    assert calls(3, weights[:5], hosts[:5]) == (4, 4)
    pass_time()
    assert calls(2, weights[:5], hosts[:5]) == (0, 4)
    assert calls(2, weights[5:], hosts[5:]) == (0, 0)
    pass_time()
    assert calls(2, weights[5:], hosts[5:]) == (1, 1)
    assert vf.stats()["kept_bytes"] == MEBIBYTE


def test_an_array_has_few_copies_but_each_of_its_parts_may_have_one():
    host = whole(24, 16, 16)
    stack = resident(host)
    assert sum(calls(2, [stack[layer]], [host[layer]])[0] for layer in range(8)) == 8
    del stack
    weight = resident(host := whole(16, 100))
    assert sum(calls(2, [weight[:, skip:]], [host[:, skip:]])[0] for skip in range(8)) == 4
