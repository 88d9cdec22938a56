"""A jitted function is traced again when something that it read has changed, and only then."""

import array
import asyncio
import collections
import contextlib
import contextvars
import copy
import dataclasses
import decimal
import enum
import fractions
import functools
import io
import itertools
import logging
import operator
import os
import pickle
import re
import sys
import threading
import time
import types
import typing
import unittest.mock
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from rich.progress import track
from support.oracle import assert_same

import vkfuse as vf

pytestmark = [pytest.mark.providers("cpu"), pytest.mark.usefixtures("provider")]

X = np.array([1.0, 2.0, 3.0])
RATE = 2
COUNT = 0
CURRENT = contextvars.ContextVar("current")


class Counted:
    """`function` under jit."""

    def __init__(self, function):
        self.plain, self.traces = function, 0
        self.jitted = vf.jit(self._counted)

    def _counted(self, x):
        self.traces += 1
        return self.plain(x)

    def check(self):
        result = self.jitted(vf.asarray(X)).numpy()
        assert_same(result, self.plain(vf.asarray(X)))
        return result


def assert_follows(function, change, unrelated=lambda: None):
    counted = Counted(function)
    before = counted.check()
    unrelated()
    counted.check()
    assert counted.traces == 1
    change()
    assert counted.check().tolist() != before.tolist()
    counted.check()
    assert counted.traces == 2


class Base:
    shared = 2

    def forward(self, x):
        return x * self.rate

    @classmethod
    def of_class(cls):
        return cls.shared

    @staticmethod
    def of_module():
        return RATE


def make_model():
    class Slotted:
        __slots__ = ("rate", "unread")

    class Model(Base):
        shared = 2

        def __init__(self):
            self.rate, self.rate0, self.unread, self.name = 2, 2, 0, "rate"
            self.inner, self.slotted = types.SimpleNamespace(rate=2, unread=0), Slotted()
            self.slotted.rate = 2
            self.layers = [Base(), Base()]
            self.layers[0].rate = self.layers[1].rate = 2
            self.named = {"first": self.layers[0]}
            self.table = {"rate": 2, "unread": 0, "nested": [[2]]}
            self.numbers, self.host, self.members = [2, 2], np.full(3, 2.0), {2}

        @property
        def doubled(self):
            return 2 * self.rate

        def forward(self, x):
            return super().forward(x) + 1

        def __call__(self, x):
            return self.forward(x)

        def __getitem__(self, key):
            return self.table[key]

        def __mul__(self, x):
            return x * self.rate

        def __iter__(self):
            yield from self.layers

    return Model()


def attribute(path, value=3):
    owner, _, name = path.rpartition(".")
    return lambda m: setattr(eval(owner, {"m": m}), name, value)


def through_layers(m, x):
    for index, layer in enumerate(m.layers):
        x = layer.forward(x) + index
    return x


def matching(m, x):
    match m.inner:
        case types.SimpleNamespace(rate=2):
            return x
    return -x


def in_a_branch(m, x):
    return x * (m.unread if m.rate > 5 else m.rate)


def after_an_error(m, x):
    try:
        return x * m.table["absent"]
    except KeyError:
        return x * m.rate


def with_a_default(m, x):
    def inner(y, rate=m.rate):
        return y * rate

    return inner(x)


def by_way_of_a_new_object(m, x):
    held = types.SimpleNamespace()
    held.items = [m.inner]
    return x * held.items[0].rate


def by_way_of_scratch(m, x):
    m.scratch = x * m.rate
    return m.scratch + 1


rate, get_rate = attribute("m.rate"), operator.attrgetter("rate")


def unless_it_raises(probe):
    def read(m, x):
        try:
            probe(m)
        except (AttributeError, NameError, ValueError):
            return -x
        return x

    return read


def probe_attribute(m):
    _ = m.rate


def probe_number(m):
    int(m.name)


def by_way_of_a_buffer(m, x):
    buffer = io.StringIO()
    print(m.rate, file=buffer)
    return x * int(buffer.getvalue())


def by_way_of_a_stack(m, x):
    m.numbers.append(m.rate)
    try:
        return x * m.numbers[-1] * m.numbers[0]
    finally:
        m.numbers.pop()


def by_way_of_a_context(m, x):
    token = CURRENT.set(m.rate)
    try:
        return x * CURRENT.get()
    finally:
        CURRENT.reset(token)


def sorted_copies(m):
    m.layers[0].name, m.layers[1].name = 1, 2
    return [each.sort(key=get_rate) or each for each in [m.layers[:]]]


def rates(m):
    yield m.rate


@typing.runtime_checkable
class HasAbsent(typing.Protocol):
    absent: int


READS = {
    "probe": (unless_it_raises(probe_attribute), lambda m: delattr(m, "rate")),
    "probe of a value": (unless_it_raises(probe_number), attribute("m.name", "1")),
    "buffer": (by_way_of_a_buffer, rate),
    "top of a stack": (by_way_of_a_stack, rate),
    "bottom of a stack": (by_way_of_a_stack, lambda m: m.numbers.__setitem__(0, 3)),
    "context": (by_way_of_a_context, rate),
    "cast": (lambda m, x: x * typing.cast(Base, m.inner).rate, attribute("m.inner.rate")),
    "progress bar": (lambda m, x: x * sum(track(m.numbers, disable=True)), lambda m: m.numbers.append(1)),
    "progress of a generator": (lambda m, x: x * sum(track(rates(m), total=1, disable=True)), rate),
    "callback": (lambda m, x: x * int(re.sub("a", lambda _: str(m.rate), "a")), rate),
    "protocol": (lambda m, x: x * isinstance(m, HasAbsent), attribute("m.absent")),
    "computed name": (lambda m, x: x * getattr(m, "RATE".lower()) * getattr(m, "rate%d" % 0), rate),  # noqa: UP031
    "computed index": (lambda m, x: x * m.layers[len(m.layers) // 2].rate, attribute("m.layers[1].rate")),
    "absent from any": (lambda m, x: x * getattr(next(iter(m.layers)), "absent", 1), attribute("m.layers[0].absent")),
    "error from any": (unless_it_raises(lambda m: next(iter(m.layers)).absent), attribute("m.layers[0].absent")),
    "attribute": (lambda m, x: x * m.rate, rate),
    "method and super": (lambda m, x: m.forward(x), rate),
    "call": (lambda m, x: m(x), rate),
    "operator": (lambda m, x: m * x, rate),
    "property": (lambda m, x: x * m.doubled, rate),
    "getattr": (lambda m, x: x * getattr(m, m.name), rate),
    "made name": (lambda m, x: sum(x * getattr(m, f"rate{i}") for i in range(1)), attribute("m.rate0")),
    "vars": (lambda m, x: x * vars(m)["rate"] * m.__dict__["rate"], rate),
    "absent": (lambda m, x: x * getattr(m, "absent", 1), attribute("m.absent")),
    "hasattr": (lambda m, x: x * hasattr(m, "absent"), attribute("m.absent")),
    "branch": (in_a_branch, rate),
    "handler": (after_an_error, rate),
    "missing key": (after_an_error, lambda m: m.table.update(absent=5)),
    "inner default": (with_a_default, rate),
    "new object": (by_way_of_a_new_object, attribute("m.inner.rate")),
    "scratch": (by_way_of_scratch, rate),
    "nested": (lambda m, x: x * m.inner.rate, attribute("m.inner.rate")),
    "replaced": (lambda m, x: x * m.inner.rate, attribute("m.inner", types.SimpleNamespace(rate=3))),
    "slot": (lambda m, x: x * m.slotted.rate, attribute("m.slotted.rate")),
    "match": (matching, attribute("m.inner.rate")),
    "class": (lambda m, x: x * m.shared, attribute("type(m).shared")),
    "shadowed class": (lambda m, x: x * m.shared, attribute("m.shared")),
    "by type": (lambda m, x: x * type(m).shared, attribute("type(m).shared")),
    "class of a new object": (lambda m, x: x * type(m)().shared, attribute("type(m).shared")),
    "classmethod": (lambda m, x: x * m.of_class(), attribute("type(m).shared")),
    "new method": (lambda m, x: m.forward(x), attribute("type(m).forward", lambda self, x: -x)),
    "own method": (lambda m, x: m.forward(x), attribute("m.forward", lambda x: -x)),
    "new call": (lambda m, x: m(x), attribute("type(m).__call__", lambda self, x: -x)),
    "new operator": (lambda m, x: m * x, attribute("type(m).__mul__", lambda self, x: -x)),
    "loop": (through_layers, attribute("m.layers[1].rate")),
    "longer loop": (through_layers, lambda m: m.layers.append(m.layers[0])),
    "generator": (lambda m, x: sum(each.forward(x) for each in m), attribute("m.layers[1].rate")),
    "index": (lambda m, x: x * m.layers[-1].rate, attribute("m.layers[1].rate")),
    "unknown index": (lambda m, x: x * m.layers[round(1.0)].rate, attribute("m.layers[1].rate")),
    "view": (lambda m, x: next(iter(m.named.values())).forward(x), attribute("m.layers[0].rate")),
    "reduce": (lambda m, x: functools.reduce(lambda y, f: f.forward(y), m.layers, x), attribute("m.layers[1].rate")),
    "item": (lambda m, x: x * m.table["rate"], lambda m: m.table.update(rate=3)),
    "own item": (lambda m, x: x * m["rate"], lambda m: m.table.update(rate=3)),
    "get": (lambda m, x: x * m.table.get("absent", 1), lambda m: m.table.update(absent=3)),
    "in": (lambda m, x: x * ("absent" in m.table), lambda m: m.table.update(absent=3)),
    "nested list": (lambda m, x: x * vf.asarray(m.table["nested"]), lambda m: m.table["nested"][0].__setitem__(0, 3)),
    "sum": (lambda m, x: x * sum(m.numbers), lambda m: m.numbers.append(1)),
    "len": (lambda m, x: x * len(m.numbers), lambda m: m.numbers.pop()),
    "truth": (lambda m, x: x if m.numbers else -x, lambda m: m.numbers.clear()),
    "unpacked": (lambda m, x: x * max(*m.numbers), lambda m: m.numbers.append(9)),
    "set": (lambda m, x: x * (3 in m.members), lambda m: m.members.add(3)),
    "numpy": (lambda m, x: x * m.host, lambda m: m.host.put(1, 5)),
    "numpy item": (lambda m, x: x * m.host[1], lambda m: m.host.put(1, 5)),
    "numpy view": (lambda m, x: x * m.host[::-1].T, lambda m: m.host.put(1, 5)),
    "numpy method": (lambda m, x: x * m.host.sum() * np.max(m.host), lambda m: m.host.put(1, 5)),
    "numpy shape": (lambda m, x: x * m.host.shape[0], attribute("m.host", np.ones(5))),
    "other type": (lambda m, x: x * isinstance(m.rate, float), attribute("m.rate", 2.0)),
    "none": (lambda m, x: x if m.inner is None else -x, attribute("m.inner", None)),
    "identity": (lambda m, x: x * (m.numbers is m.table), lambda m: setattr(m, "table", m.numbers)),
    "grad": (lambda m, x: vf.grad(lambda y: m(y).sum())(x), rate),
    "jit": (lambda m, x: vf.jit(m.forward)(x), rate),
    "eval": (lambda m, x: eval("x * m.rate"), rate),
}  # fmt: skip
# These hand a whole object to code that is not written in Python, which may read any of it.
WHOLE_READS = {
    "attrgetter": (lambda m, x: x * operator.attrgetter("inner.rate")(m), attribute("m.inner.rate")),
    "attrgetter of the class": (lambda m, x: x * operator.attrgetter("shared")(m), attribute("type(m).shared")),
    "key": (lambda m, x: x * (max(m.layers, key=get_rate) is m.layers[0]), attribute("m.layers[1].rate")),
    "format": (lambda m, x: x * int("{0.rate}".format(m)), rate),  # noqa: UP030, UP032
    "copy": (lambda m, x: x * copy.copy(m.inner).rate, attribute("m.inner.rate")),
    "deepcopy": (lambda m, x: x * copy.deepcopy(m.table)["rate"], lambda m: m.table.update(rate=3)),
    "keywords": (lambda m, x: (lambda rate, **_: x * rate)(**m.table), lambda m: m.table.update(rate=3)),
    "unknown name": (lambda m, x: x * getattr(m, min(["rate"])), rate),
    "unknown name in a base": (lambda m, x: x * getattr(type(m), min(["shared"])), attribute("type(m).shared")),
    "getter of a generator": (lambda m, x: x * sum(map(get_rate, iter(m))), attribute("m.layers[1].rate")),
    "getter of a view": (lambda m, x: x * sum(map(get_rate, m.named.values())), attribute("m.layers[0].rate")),
    "getter of any": (lambda m, x: x * get_rate(next(iter(m.layers))), attribute("m.layers[0].rate")),
    "equal namespace": (lambda m, x: x * (m.inner == type(m.inner)(rate=2, unread=0)), attribute("m.inner.rate")),
    "pickle of any": (lambda m, x: x * len(pickle.dumps([m.inner][round(0.0)])), attribute("m.inner.rate", 999)),
    "sorted copies": (lambda m, x: x * sorted_copies(m)[0][0].name, attribute("m.layers[0].rate")),
    "shown namespace": (lambda m, x: x * len(f"{m.inner}"), attribute("m.inner.rate", 30)),
    "dir": (lambda m, x: x * len(dir(m)), attribute("type(m).absent")),
}  # fmt: skip


def change_what_is_unread(m):
    m.unread = m.slotted.unread = m.table["unread"] = m.layers[0].unread = type(m).unread = 7


@pytest.mark.parametrize("name", READS)
def test_what_was_read_of_an_object_is_followed_and_nothing_else(name):
    m, (read, change) = make_model(), READS[name]
    assert_follows(functools.partial(read, m), lambda: change(m), lambda: change_what_is_unread(m))


@pytest.mark.parametrize("name", WHOLE_READS)
def test_what_a_builtin_may_read_is_followed(name):
    m, (read, change) = make_model(), WHOLE_READS[name]
    assert_follows(lambda x: read(m, x), lambda: change(m))


@pytest.mark.parametrize(
    "bind",
    [
        lambda m: vf.jit(m.forward), vf.jit, lambda m: vf.jit(functools.partial(type(m).forward, m)),
        lambda m: functools.partial(vf.jit(type(m).forward), m), lambda m: vf.jit(vf.jit(m)),
        lambda m: vf.jit(functools.partial(lambda x, model: model(x), model=m)),
        lambda m: functools.partial(vf.jit(lambda models, x: next(iter(models)).rate * x + 1), [m]),
        lambda m: functools.partial(vf.jit(lambda keyed, x: next(iter(keyed)).rate * x + 1), {m: 0}),
        lambda m: vf.jit(lambda x, models=[m]: models[0](x)), lambda m: vf.jit(lambda x, *, model=m: model(x)),
    ],
)  # fmt: skip
def test_an_object_is_followed_however_the_function_gets_it(bind):
    jitted = bind(m := make_model())
    for m.rate in (2, 3, 2):
        assert_same(jitted(vf.asarray(X)), X * m.rate + 1)


def read_rate():
    return RATE


def import_rate():
    from settings_of_a_test import RATE

    return RATE


@pytest.mark.parametrize(
    "read", [read_rate, Base.of_module, lambda: globals()["RATE"], lambda: sys.modules[__name__].RATE, import_rate]
)
def test_a_global_is_followed_into_helpers(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings_of_a_test", sys.modules[__name__])
    change = functools.partial(monkeypatch.setitem, globals())
    assert_follows(lambda x: x * read(), lambda: change("RATE", 3), lambda: change("COUNT", 3))


def test_a_closure_variable_is_followed_into_helpers_and_inner_functions():
    factor = unread = 2

    def helper():
        return factor if factor else unread

    class Scaled:
        def __rmul__(self, other):
            return other * factor

        __neg__ = lambda self: -factor  # noqa: E731

    def change():
        nonlocal factor
        factor += 1

    def unrelated():
        nonlocal unread
        unread += 1

    @contextlib.contextmanager
    def scope():
        yield factor

    def within(x):
        with scope() as value:
            return x * value

    inner = vf.jit(lambda x: x * factor)
    for function in [
        lambda x: x * factor, lambda x: x * helper(), lambda x: sum([x * factor for _ in range(2)]), within, inner,
        lambda x: x * (1 * Scaled()), lambda x: x * -Scaled(), vf.grad(lambda x: (x * factor).sum()),
    ]:  # fmt: skip
        assert_follows(function, change, unrelated)


def test_defaults_and_code_are_followed():
    def helper(x, a=2, *, b=2):
        return x * a + b

    assert_follows(helper, lambda: setattr(helper, "__defaults__", (3,)))
    assert_follows(helper, lambda: helper.__kwdefaults__.update(b=3))
    assert_follows(helper, lambda: setattr(helper, "__code__", (lambda x, a, *, b: -x).__code__))


def test_what_the_standard_library_holds_is_followed(monkeypatch):
    @dataclasses.dataclass
    class Settings:
        rate: float = 2.0

    class Proxy:
        def __getattr__(self, name):
            return getattr(settings, name)

    class Dotted(dict):
        __getattr__ = dict.__getitem__

    dotted = Dotted(rate=2)
    variable, local, packed = contextvars.ContextVar("rate", default=2), threading.local(), array.array("d", X)
    settings, local.rate, ring, table = Settings(), 2, collections.deque([1, 2], 2), {"rate": 2}
    reference, proxy, chain = weakref.ref(settings), Proxy(), collections.ChainMap({}, table)
    read_only, cached = types.MappingProxyType(table), functools.cache(lambda name: table[name])
    monkeypatch.setenv("RATE_OF_A_TEST", "2")

    def raise_rate():
        settings.rate += 1
        table["rate"] += 1
        cached.cache_clear()

    for read, change in [
        (variable.get, lambda: variable.set(3)),
        (lambda: dotted.rate, lambda: dotted.update(rate=3)),
        (lambda: local.rate, lambda: setattr(local, "rate", 3)),
        (lambda: np.asarray(packed), packed.reverse),
        (lambda: ring[0], lambda: ring.append(3)),
        (lambda: int(os.environ["RATE_OF_A_TEST"]), lambda: monkeypatch.setenv("RATE_OF_A_TEST", "3")),
        (lambda: dataclasses.asdict(settings)["rate"], raise_rate),
        (lambda: dataclasses.replace(settings).rate, raise_rate),
        (lambda: reference().rate, raise_rate),
        (lambda: proxy.rate, raise_rate),
        (lambda: chain["rate"], raise_rate),
        (lambda: read_only["rate"], raise_rate),
        (lambda: cached("rate"), raise_rate),
    ]:
        assert_follows(lambda x, read=read: x * read(), change)


def assert_settles(function, change):
    """For a function whose first run fills caches, so that only its second trace lasts."""
    counted = Counted(function)
    for _ in range(2):
        counted.check()
        before, traces = counted.check(), counted.traces
        counted.check()
        assert counted.traces == traces
        change()
        assert counted.check().tolist() != before.tolist()


@pytest.mark.parametrize(
    "read", [lambda d: d["a"].to_numpy(), lambda d: vf.asarray(d)[:, 0], lambda d: d.a.mean(), lambda d: d.loc[1, "a"]]
)
def test_a_frame_of_pandas_is_followed(read):
    frame = pd.DataFrame({"a": X.copy()})

    def change():
        frame.loc[1, "a"] += 1

    assert_settles(lambda x: x * read(frame), change)


def test_a_record_array_is_followed():
    records = np.rec.array([(2.0,)], names="rate")
    assert_follows(lambda x: x * records.rate[0], lambda: records.put(0, (3.0,)))


def test_what_a_function_tells_of_the_process_is_asked_again():
    logger, base, kept = logging.getLogger("jit level"), type("Base", (), {}), []
    logger.setLevel(logging.INFO)
    assert_follows(lambda x: x * logger.isEnabledFor(logging.DEBUG), lambda: logger.setLevel(logging.DEBUG))
    assert_follows(lambda x: x * len(base.__subclasses__()), lambda: kept.append(type("New", (base,), {})))
    with decimal.localcontext() as context, np.errstate(over="warn"):
        assert_follows(lambda x: x * decimal.getcontext().prec, lambda: setattr(context, "prec", 5))
        assert_follows(lambda x: x * len(np.geterr()["over"]), lambda: np.seterr(over="ignore"))


def test_each_thread_gets_its_own_answer():
    jitted, seen = vf.jit(lambda x: x + int(threading.current_thread().name)), []
    barrier = threading.Barrier(3)

    def work():
        barrier.wait()
        seen.append({jitted(np.zeros(1)).item() for _ in range(3)})
        barrier.wait()

    threads = [threading.Thread(target=work, name=str(number)) for number in range(3)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert sorted(map(sorted, seen)) == [[0], [1], [2]]


def test_the_default_of_a_context_variable_is_followed():
    settings = types.SimpleNamespace(rate=2)
    variable = contextvars.ContextVar("settings", default=settings)
    assert_follows(lambda x: x * variable.get().rate, lambda: setattr(settings, "rate", 3))


def test_a_cell_that_is_run_again_is_traced_once_more():
    cell = "def function(x):\n    rate = RATE\n    return (lambda: x * rate)()"
    namespaces = [{"RATE": 2}, {"RATE": 2}]
    for each in namespaces:
        exec(cell, each)
        assert_follows(each["function"], functools.partial(each.update, RATE=3))


def test_a_global_that_is_defined_later_is_followed(monkeypatch):
    read = functools.partial(unless_it_raises(lambda _: LATER), None)  # noqa: F821
    assert_follows(read, lambda: monkeypatch.setitem(globals(), "LATER", 1))


def test_a_module_that_is_imported_anew_is_followed(monkeypatch):
    def load(rate):
        monkeypatch.setitem(sys.modules, "jit_settings", module := types.ModuleType("jit_settings"))
        module.rate = rate

    def function(x):
        import jit_settings

        return x * jit_settings.rate * getattr(jit_settings, min(["rate"]))

    load(2)
    assert_follows(function, lambda: load(3))
    assert_follows(function, lambda: setattr(sys.modules["jit_settings"], "rate", 4))


def test_an_event_loop_inside_does_not_lead_to_all_of_the_process():
    async def read():
        return m.rate

    m = make_model()
    counted = Counted(lambda x: x * asyncio.run(read()))
    for m.rate in (2, 3):
        counted.check()


def test_an_object_that_hides_its_state_is_asked_at_each_call():
    image = Image.new("L", (3, 1))
    counted = Counted(lambda x: x * vf.asarray(image)[0])
    for shade in (2, 3):
        image.putpixel((0, 0), shade)
        counted.check()


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class Level(enum.IntEnum):
    ONE = 1


@pytest.mark.parametrize(
    "pair",
    [
        "frozenset({100}), frozenset({100.0})", "frozenset({0.0}), frozenset({-0.0})", "True, 1", "1, Level.ONE",
        "frozenset({(1,)}), frozenset({(True,)})", "complex(0.0, 1), complex(-0.0, 1)", "{1: 0}, {1.0: 0}",
        "{(0.0,): 0}, {(-0.0,): 0}", "[{'a': {1: 0}}], [{'a': {True: 0}}]", "Frozen(1), Frozen(1.0)",
        "Frozen(0.0), Frozen(-0.0)", "Frozen(Frozen((1,))), Frozen(Frozen((True,)))", "range(0), range(2, 2)",
        "decimal.Decimal('1.0'), decimal.Decimal('1.00')", "Frozen(fractions.Fraction(1)), Frozen(1)", "-1, -2",
        "Frozen(-1), Frozen(-2)", "np.int8(1), np.uint8(1)", "frozenset({Frozen(1)}), frozenset({Frozen(1.0)})",
    ],
)  # fmt: skip
def test_equal_arguments_that_differ_have_a_trace_each(pair):
    traces = []
    jitted = vf.jit(lambda value: traces.append(1) or repr(value))
    for _ in range(2):
        for value in eval(pair, {**globals(), "decimal": decimal, "fractions": fractions}):
            assert jitted(value) == repr(value)
    assert len(traces) == 2


def test_the_caller_gets_back_its_own_objects_and_new_ones_for_itself():
    jitted = vf.jit(lambda value: (value, {1}))
    for value in (Frozen(1), Frozen(1)):
        same, made = jitted(value)
        assert same is value and made == {1}
        made.add(2)


def report(text):
    print(text, file=sys.stderr)


class Timer:
    def __enter__(self):
        self.start = time.perf_counter()
        return self

    def __exit__(self, *_):
        self.elapsed = time.perf_counter() - self.start


def test_counters_and_logs_are_neither_read_nor_refused(tmp_path, caplog):
    calls, table, counter, lock = [], {"n": 0, "rate": 2}, collections.Counter(), threading.Lock()
    lists, shapes, count, m, serial = collections.defaultdict(list), set(), 0, make_model(), itertools.count()
    logger, spy, path = logging.getLogger(__name__), unittest.mock.Mock(return_value=None), tmp_path / "log"
    caplog.set_level(logging.INFO)

    @vf.jit
    def function(x, seen=[]):  # noqa: B006
        global COUNT
        nonlocal count
        start = time.perf_counter()
        calls.append(1)
        seen += [x.shape]
        COUNT += 1
        with lock:
            count = count + 1
        table["n"] += 1
        table["m"] = table.get("m", 0) + len(calls)
        table.setdefault("all", []).append(x)
        counter[x.shape] += 1
        lists["x"].append(count)
        shapes.add(x.shape)
        m.unread += 1
        type(m).shared += 1
        m.numbers[0] += 1
        next(serial)
        table.setdefault("n", 0)
        with Timer() as timer:
            spy()
        report(timer.elapsed)
        print("trace", count, calls, f"{COUNT:03} after {time.perf_counter() - start:.3f} s")
        report("trace {} of {}".format(len(calls), m.unread))  # noqa: UP032
        sys.stdout.write("%d\n" % count)  # noqa: UP031
        logger.info("trace %d at %s", count, time.strftime("%X"))
        warnings.warn(f"trace {count}", stacklevel=1)
        with open(path, "a") as file:
            file.write(f"{count}\n")
        return x * table["rate"] * m.rate * m.numbers[1]

    with pytest.warns(UserWarning, match="trace 1"):
        for _ in range(3):
            assert_same(function(X), 8 * X)
    assert (count, path.read_text(), len(caplog.records)) == (1, "1\n", 1)


def test_two_counters_from_one_factory_are_told_apart():
    def counting(function):
        count = 0

        def counted(x):
            nonlocal count
            count += 1
            return function(x)

        return counted

    counted = Counted(counting(counting(lambda x: x + 1)))
    for _ in range(3):
        counted.check()
    assert counted.traces == 1


def stateful_functions():
    m, calls, count, host = make_model(), [], 0, np.zeros(1)

    def by_attribute(x):
        m.rate += 1
        return x * m.rate

    def by_class(x):
        type(m).shared += 1
        return x * m.shared

    def by_dict(x):
        vars(m)["rate0"] += 1
        return x * m.rate0

    def by_cell(x):
        nonlocal count
        count += 1
        return x * count

    def by_length(x):
        calls.append(1)
        return x * len(calls)

    def by_sum(x):
        m.numbers[0] += 1
        return x * sum(m.numbers)

    def by_numpy(x):
        host[0] += 1
        return x * host

    def by_builtin(x):
        setattr(m.slotted, "rate", m.slotted.rate + 1)  # noqa: B010
        return x * m.slotted.rate

    def by_swapping(x):
        pair.a, pair.b = pair.b, pair.a
        return x * pair.a

    stack, pair = [1, 2, 3], types.SimpleNamespace(a=vf.ones(3), b=vf.zeros(3))
    counting = by_attribute, by_class, by_dict, by_cell, by_length, by_sum, by_numpy, by_builtin
    return *counting, by_swapping, lambda x: x * stack.pop()


def test_a_function_that_uses_what_it_changes_runs_each_time():
    for ours, plain in zip(map(vf.jit, stateful_functions()), stateful_functions(), strict=True):
        for _ in range(3):
            assert_same(ours(X), plain(X))


def test_a_cache_that_the_function_fills_settles():
    class Model:
        @functools.cached_property
        def table(self):
            return vf.arange(3)

    m, memo = Model(), {}

    def function(x):
        if x.shape not in memo:
            memo[x.shape] = vf.ones(x.shape)
        return x * m.table + memo[x.shape]

    counted = Counted(function)
    for _ in range(4):
        counted.check()
        m.table += 1
    assert counted.traces == 2


def test_an_array_that_the_function_puts_in_a_cache_is_live():
    table, lazy, cached = {}, collections.defaultdict(lambda: vf.ones(3)), functools.cache(vf.ones)
    for get in (lambda: table.setdefault("a", vf.ones(3)), lambda: lazy["a"], lambda: cached(3)):
        assert_settles(lambda x, get=get: x * get(), lambda get=get: operator.iadd(get(), 1))


def test_a_setting_that_comes_back_finds_its_trace():
    m = make_model()
    counted = Counted(m)
    for m.rate in (2, 3, 2, 3):
        counted.check()
    assert counted.traces == 2


def test_files_and_worker_threads_are_asked_at_each_call(tmp_path):
    path, m = tmp_path / "rate.npy", make_model()
    with ThreadPoolExecutor(1) as pool:
        for function in [
            lambda x: x * np.load(path), lambda x: x * path.read_bytes()[-8], lambda x: pool.submit(m, x).result(),
        ]:  # fmt: skip
            counted = Counted(function)
            for m.rate in (2, 3):
                np.save(path, m.rate)
                counted.check()


@pytest.mark.parametrize(
    "ask",
    [
        lambda v: isinstance(v, float), lambda v: isinstance(v, int | float), np.isscalar, lambda v: type(v) is float,
        lambda v: isinstance(v, np.ndarray), lambda v: isinstance(v, vf.Array), lambda v: hasattr(v, "shape"),
    ],
)  # fmt: skip
def test_a_question_about_an_arguments_type_gets_the_plain_answer(ask):
    def function(x, v):
        return x + 1 if ask(v) else x - 1

    jitted, x = vf.jit(function), vf.asarray(X)
    for v in (x, X, 1.5, x, X, 2.5):
        assert_same(jitted(x, v), function(x, v))


def test_arguments_that_are_one_array_are_known_for_that():
    jitted, x = vf.jit(lambda a, b: a + (a is b)), vf.asarray(X)
    assert [jitted(x, b).tolist()[0] for b in (x + 0, x, x + 0)] == [1, 2, 1]


def test_a_long_function_is_followed_to_its_end():
    names = {f"c{number}": 1 for number in range(300)}
    exec(f"def function(x): return x * sum([{', '.join(names)}])", names)
    assert_follows(names["function"], lambda: names.update(c299=2))


def test_a_debugger_sees_the_lines_of_a_function_that_is_traced():
    m, lines, earlier = make_model(), [], sys.gettrace()

    def debugger(frame, event, arg):
        if frame.f_code is Base.forward.__code__:
            lines.append(event)
            return debugger

    sys.settrace(debugger)
    try:
        assert_follows(m, lambda: rate(m))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(earlier)
    assert lines == ["call", "line", "return"] * 6  # two traces and four plain calls


def test_a_debugger_that_starts_inside_hides_no_read():
    m, earlier = make_model(), sys.gettrace()

    def function(x):
        sys.settrace(lambda *_: None)
        return m(x)

    try:
        counted = Counted(function)
        for m.rate in (2, 3):
            counted.check()
    finally:
        sys.settrace(earlier)


def test_threads_trace_and_replay_at_once():
    barrier = threading.Barrier(4)

    def work(number):
        m, weights = make_model(), vf.ones(3)
        counted = Counted(lambda x: through_layers(m, x) * weights)
        barrier.wait()
        for m.layers[0].rate in range(number, number + 5):
            weights += 1
            counted.check(), counted.check()
        return counted.traces

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [5] * 4


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sys.monitoring is new in Python 3.12")
def test_a_coverage_tool_that_watches_each_line_once_hides_no_read():
    def function(x):
        rate = m.rate
        return x * rate

    m, lines, monitoring = make_model(), [], sys.monitoring
    monitoring.use_tool_id(monitoring.PROFILER_ID, "coverage of a test")
    try:
        line = monitoring.events.LINE
        monitoring.register_callback(monitoring.PROFILER_ID, line, lambda _, n: lines.append(n) or monitoring.DISABLE)
        monitoring.set_local_events(monitoring.PROFILER_ID, function.__code__, line)
        assert_follows(function, lambda: rate(m))
    finally:
        monitoring.free_tool_id(monitoring.PROFILER_ID)
    assert len(lines) == 2
