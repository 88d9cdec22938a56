"""One plan serves many offsets and sizes, and each run is still held to its arrays' bounds."""

import contextlib
import random

import numpy as np
import pytest
from support.oracle import assert_product, equal, normal, wide
from support.peer import HELLO, Peer
from support.plans import lazy, plan_of

import vkfuse as vf
from vkfuse_daemon.plans.checking import SizeChecks, check
from vkfuse_plan import plan
from vkfuse_plan.errors import LimitExceeded, ProtocolError
from vkfuse_plan.fusion.plan_cache import PlanCache
from vkfuse_plan.fusion.traces import trace
from vkfuse_plan.symbols import Formulas
from vkfuse_plan.templates import Template
from vkfuse_plan.wire import messages


def written(x, key, values):
    x = x.copy()
    x[key] = values
    return x


def attention(n):
    q, k, v = (lazy(2, n, 12) @ lazy(12, 36)).reshape(2, n, 3, 3, 4).transpose(2, 0, 3, 1, 4)
    mixed = vf.nn.softmax(vf.where(vf.tri(n, dtype=bool), q @ k.mT, -1e9), -1) @ v
    return vf.nn.layer_norm(mixed.transpose(0, 2, 1, 3).reshape(2, n, 12) + lazy(99, 12)[:n], 12).mean(1)


GRAPHS = {
    "row and column": lambda n: lazy(99, 99)[n, :n] @ lazy(99, 99)[:n, n],
    "a slice that is written": lambda n: written(lazy(99, 7), np.s_[n : n + 2, ::-2], lazy(99, 4)[n - 1] * 2),
    "gather, scatter": lambda n: written(lazy(n, 3), lazy(5, dtype="int32"), lazy(n + 1, 3)[lazy(5, dtype="int32")]),
    "a mean that is spelt out": lambda n: (lazy(n, 3).sum(0) / n, lazy(n).sum() / 7),
    "a covariance": lambda n: vf.cov(lazy(n + 1, 5)),
    "a normalised image": lambda n: vf.image_normalize(lazy(n, n + 3, 3)),
    "a convolution": lambda n: vf.nn.conv2d(lazy(1, 2, n + 3, 9), lazy(4, 2, 3, 3), padding=1),
    "sorts and scans": lambda n: (vf.sort(lazy(3, n)), vf.cumsum(lazy(n, 3), axis=0), vf.topk(lazy(n + 2), 2)[1]),
    "a concatenation": lambda n: vf.concat([lazy(n, 4), lazy(1, 4)]).T.reshape(-1),
    "a decomposition": lambda n: vf.linalg.solve(lazy(n, n), lazy(n, 2)),
    "attention": attention,
}  # fmt: skip


def outputs_of(name, n):
    return made if isinstance(made := GRAPHS[name](n), tuple) else (made,)


def planned_at(cache, name, n, fused=True):
    return cache.plan(trace([each.node for each in outputs_of(name, n)], fused=fused))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_class_has_the_plan_that_each_size_would_have_had(name, fused):
    cache, lengths = PlanCache(), random.Random(0).sample(range(13, 90), 30)
    found = [planned_at(cache, name, n, fused) for n in lengths]
    assert [each.plan for each in found] == [plan_of(*outputs_of(name, n), fused=fused) for n in lengths]
    # With fusion off, a definition may have a size as one of its constants.
    assert not fused or len({each.template for each in found}) <= 5


def test_rows_whose_lengths_are_equal_by_chance_are_joined_as_equal_ones_are():
    cache = PlanCache()
    for first, second in ((3, 4), (6, 6), (5, 7), (8, 8), (8, 9)):
        x, y = lazy(10, first), lazy(10, second)
        result = (y * vf.exp(x - x.max(1, keepdims=True)).sum(1, keepdims=True)).sum(1)
        planned = cache.plan(trace([result.node]))
        assert planned.plan == plan_of(result) and len(planned.plan.calls) == 1 + (first != second)


def finished(work):
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value
    except (ProtocolError, LimitExceeded) as error:
        return repr(error)


@pytest.mark.parametrize("name", GRAPHS)
def test_the_checks_of_a_class_are_those_of_each_plan(name):
    cache, rng, checks = PlanCache(), random.Random(0), SizeChecks()
    _, *found = [planned_at(cache, name, n) for n in range(20, 40)]

    def afresh(template, sizes):
        return (yield from check(messages.decode_plan(template.filled(sizes))))

    refused = 0
    for planned in found * 8:
        sizes = list(planned.sizes)
        for at in rng.sample(range(len(sizes)), rng.choice([0, 1, 1, min(2, len(sizes))])):
            sizes[at] = rng.choice([sizes[at] + 1, sizes[at] - 1, -sizes[at], 0, 1, 9800, 1 << 41, rng.choice(sizes)])
        expected = finished(afresh(planned.template, sizes))
        assert finished(checks.check(planned.template, tuple(sizes))) == expected
        refused += isinstance(expected, str)
    assert refused > 20
    # Its definition has the number of rows as a constant.
    assert checks.classes.get(found[-1].template).find(found[-1].sizes) or name == "a covariance"


def test_gaps_anywhere_are_checked_as_the_plan_is():
    rng, classes = random.Random(0), 0
    for name in GRAPHS:
        raw = messages.encode(plan_of(*outputs_of(name, 5)))
        for at in rng.choices([at for at, byte in enumerate(raw) if byte < 16], k=25):
            template, checks = Template(raw[:at] + raw[at + 1 :], ((at, 0),)), SizeChecks()
            for size in [raw[at], *rng.choices(range(-1, 7), k=8)]:
                with contextlib.suppress(ProtocolError):
                    found = finished(checks.check(template, (size,)))
                    assert found == finished(check(messages.decode_plan(template.filled([size]))))
            classes += checks.classes.get(template).find((raw[at],)) is not None
    assert classes


def test_a_loop_over_offsets_and_lengths_makes_few_plans(provider):
    a, host = vf.asarray(host := normal(60, 60)), wide(host)
    before = vf.stats()["plans_received"]
    for i in range(60):
        assert_product(a[i, :i] @ a[:i, i], host[i, :i] @ host[:i, i], abs(host[i, :i]) @ abs(host[:i, i]))
    assert vf.stats()["plans_received"] - before <= 4


def test_writes_at_moving_offsets_make_few_plans(provider):
    x, host = vf.zeros((40, 6), "int8"), np.zeros((40, 6), "int8")
    vf.eval(x)
    before = vf.stats()["plans_received"]
    for i in range(1, 39):
        for each in (x, host):
            each[i, i % 5] = each[i - 1].max() + 1
        vf.eval(x)
    assert vf.stats()["plans_received"] - before <= 4 and equal(x, host)


def test_explain_and_report_tell_of_a_plan_for_a_new_size(start_daemon):
    start_daemon("cpu")
    notes = []
    for n in (5, 6, 7):
        result = vf.cos(vf.sinh(vf.asarray(normal(n, 2))).max(axis=0) - 3)
        notes.append(vf.explain(result).notes)
        vf.eval(result)
    assert [len(each) for each in notes] == [0, 1, 0] and "new plan" in notes[1][0]
    assert "1 made for new offsets or sizes" in repr(vf.report())


def test_a_bad_offset_gets_the_validators_error_and_writes_nothing(provider, empty_daemon):
    cache = PlanCache()
    *_, planned = (cache.plan(trace([written(lazy(8), np.s_[n : n + 2], lazy(2)).node])) for n in (1, 2))
    old, new = np.arange(8, dtype=np.float32), np.float32([-1, -2])
    with contextlib.closing(Peer(empty_daemon.runtime_dir)) as peer:
        peer.connect(peer.greet(HELLO)[0])
        peer.ask(
            ["define", 0, planned.template.encoded, planned.template.gaps],
            ["upload", 1, ["float32", 2], 0, new.tobytes()],
        )
        for offset in (3, 4, 5, 6, 7, 0, -1, 1 << 32, 1 << 62, 2):
            upload, run = (
                ["upload", 0, ["float32", 8], 0, old.tobytes()],
                ["run", 0, [0, 1], [], [[2, 2]], [offset], [0]],
            )
            answer, failure = peer.ask(["release", [0, 2]], upload, run, ["read", 2, 0, 32])
            if 0 <= offset <= 6:
                assert answer == written(old, np.s_[offset : offset + 2], new).tobytes()
                assert peer.ask(["read", 0, 0, 32])[1][0] == "ArrayLost"
            else:
                assert failure[0] == "ProtocolError" and (offset < 0 or "outside an array of 8" in failure[1])
                assert peer.ask(["read", 0, 0, 32])[0] == old.tobytes()


def many_shapes():
    def traced(n):
        sums = [lazy(n + i, n + 2 * i + 1, n + 3 * i + 2).transpose(2, 0, 1).sum(1) for i in range(150)]
        return trace([each.node for each in sums])

    cache = PlanCache()
    _, *found = [cache.plan(traced(n)) for n in range(3, 7)]
    return found[0].template, [each.sizes for each in found]


def many_loads():
    n, loads = Formulas().variable((2, 3)), (plan.Load("float32", 0, 0, (1, *[0] * 31)),) * 100
    group, slot = plan.ElementwiseGroup((n, *[1] * 31), plan.Expression(loads, (0,))), plan.Slot("float32", n)
    template, _ = Template.of(plan.Plan(plan.PLAN_VERSION, (slot, slot), 1, (), (plan.Call(group, (0,), (1,), ()),)))
    return template, [(2,), (3,), (4,)]


@pytest.mark.parametrize("make", [many_shapes, many_loads])
def test_a_plan_whose_class_would_hold_up_other_clients_is_checked_anew(make):
    (template, cases), checks = make(), SizeChecks()
    for sizes in cases:
        assert finished(checks.check(template, sizes)).plan == messages.decode_plan(template.filled(sizes))
    assert checks.classes.get(template).find(cases[-1]) is None
