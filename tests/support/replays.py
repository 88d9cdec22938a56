"""Daemons that replay every plan that can be, and a raw client that decides on ids and on what shares a request."""

import contextlib
from pathlib import Path

import numpy as np

import vkfuse as vf
from support.daemons import GPU_PROVIDERS, with_plugins
from support.peer import HELLO, Peer
from support.plans import lazy
from vkfuse_plan.fusion.planner import make_plan
from vkfuse_plan.fusion.traces import trace
from vkfuse_plan.wire import messages

DRIVERS = [*GPU_PROVIDERS, "plain_kp"]


def start_audited(start, folder, driver, further_variables=None, plugins=None, **settings):
    """See `audited_stream.py`. `start` is one of the fixtures that start a daemon."""
    variables = with_plugins(folder, Path(__file__).parent.parent, audited="support.audited_stream", **plugins or {})
    variables |= {"AUDITED_STREAM": str(folder), **(further_variables or {})}
    is_plain = driver == "plain_kp"
    settings["disabled_features"] = "warmup,async_submit" if is_plain else "warmup"
    return start("kompute" if is_plain else driver, further_variables=variables, has_plain_kp=is_plain, **settings)


@contextlib.contextmanager
def switched(daemon, name):
    """`short` or `held`."""
    (path := Path(daemon.environment["AUDITED_STREAM"], name)).touch()
    try:
        yield
    finally:
        path.unlink()
        daemon.status()  # wakes it


def steps_and_dispatches(daemon):
    """Of the last run, or of its last segment."""
    return tuple(map(int, Path(daemon.environment["AUDITED_STREAM"], "steps").read_text().split()))


@contextlib.contextmanager
def counted():
    """Afterwards holds the changes in the figures."""
    before, change = vf.stats(), {}
    yield change
    change.update({name: x - before[name] for name, x in vf.stats().items() if type(x) is int})


@contextlib.contextmanager
def replayed(count=None):
    """That many of the runs in the block are replays. By default all are, and there is at least one."""
    with counted() as change:
        yield change
    assert change["plans_replayed"] == (max(1, change["plans_run"]) if count is None else count), change["plans_run"]


class RawPlan:
    """`function` of float32 arrays with these shapes, or of arrays like these, as commands."""

    def __init__(self, plan_id, function, *likes):
        arguments = [lazy(*x) if isinstance(x, tuple) else lazy(*x.shape, dtype=x.dtype) for x in likes]
        results = function(*arguments)
        traced = trace([each.node for each in (results if isinstance(results, tuple) else [results])])
        planned, nodes = make_plan(traced), [id(each.node) for each in arguments]
        self._id, self._order = plan_id, [nodes.index(id(node)) for node in traced.inputs]
        self._scalars = [each.tobytes() for each in traced.scalars]
        self._slots = [dict(planned.stored)[root] for root in traced.key[1]]
        self.define = ["define", plan_id, messages.encode(planned.plan)]

    def run(self, inputs, outputs, donated=()):
        """An input is an id or its values. `donated` are among those ids. An output of None is dropped."""
        inputs = [inputs[each] for each in self._order]
        given = [[[x.dtype.name, x.size], x.tobytes()] for x in inputs if isinstance(x, np.ndarray)]
        ids = [messages.GIVEN if isinstance(x, np.ndarray) else x for x in inputs]
        kept = [[slot, each] for slot, each in zip(self._slots, outputs, strict=True) if each is not None]
        command = ["run", self._id, ids, self._scalars, kept, [], [ids.index(each) for each in donated]]
        return [*command, given] if given else command


def upload(array_id, values):
    return ["upload", array_id, [values.dtype.name, values.size], 0, values.tobytes()]


def release(*ids):
    return ["release", ids]


class RawClient(Peer):
    def __init__(self, daemon):
        super().__init__(daemon.runtime_dir)
        self.connect(self.greet(HELLO)[0])

    def do(self, *commands):
        """In one request, and so without a submission between them unless one has to wait."""
        answer, failure = self.ask(*commands)
        assert failure is None, failure
        return answer

    def check(self, array_id, expected):
        found = np.frombuffer(self.do(["read", array_id, 0, expected.nbytes]), expected.dtype)
        np.testing.assert_array_equal(found.reshape(expected.shape), expected)

    def failure(self, array_id):
        return self.ask(["read", array_id, 0, 1])[1]
