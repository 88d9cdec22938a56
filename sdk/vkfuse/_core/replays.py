"""Running a traced graph again, on other arrays and scalars."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vkfuse._client import transfers
from vkfuse._client.connection import Connection
from vkfuse._client.lease import ARGUMENTS, Handle
from vkfuse._client.read_ahead import Call, Habit
from vkfuse._client.session import session
from vkfuse._core import donation, runs
from vkfuse._core.runs import id_of, stored
from vkfuse_plan import ops
from vkfuse_plan.dtypes import DType, as_bytes
from vkfuse_plan.fusion import skeletons
from vkfuse_plan.fusion.planner import Planned
from vkfuse_plan.fusion.traces import Key, Trace
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape
from vkfuse_plan.wire.messages import GIVEN, Given, Run

# Any further arguments are uploaded, so that a request stays short.
_MAX_GIVEN_NBYTES = 1 << 20


class _Prepared(NamedTuple):
    planned: Planned
    # That of each root.
    slots: Sequence[int]
    scalars: list[np.generic]
    encoded_scalars: list[bytes]


class Replay:
    """A traced graph that is run many times, and what its latest run was sent with."""

    def __init__(self, split: skeletons.Split, types: Sequence[tuple[Shape, DType]], habit: Habit) -> None:
        self._split, self.types, self.habit = split, types, habit
        self.latest: _Prepared | None = None
        self.nbytes = [math.prod(shape) * dtype.itemsize for shape, dtype in types]

    @functools.cached_property
    def _key(self) -> Key:
        return skeletons.with_numbers(*self._split)

    def prepare(self, scalars: list[np.generic]) -> _Prepared:
        if (latest := self.latest) is None:
            encoded = as_bytes(scalars)
        else:  # most are constants of the trace
            encoded = latest.encoded_scalars.copy()
            places = list(itertools.compress(itertools.count(), map(operator.is_not, scalars, latest.scalars)))
            for place, each in zip(places, as_bytes(map(scalars.__getitem__, places))):  # noqa: B905
                encoded[place] = each
        if latest is not None and (encoded == latest.encoded_scalars or latest.planned.suits(scalars)):
            planned, slots = latest.planned, latest.slots
        else:
            planned = runs.planner.in_class(self._split, scalars) or runs.planner.plan(
                Trace(self._key, [], [], scalars)
            )
            slots = list(map(dict(planned.stored).__getitem__, self._split.skeleton.roots))
        self.latest = latest = _Prepared(planned, slots, scalars, encoded)
        return latest


def _bring(connection: Connection, inputs: list[Node], ids: list[int]) -> list[Given]:
    """For the inputs that have no id yet. Returns those that travel with the run, and fills in the ids of the rest."""
    given, others, place, nbytes = [], [], -1, 0
    for _ in range(ids.count(GIVEN)):
        handle = inputs[place := ids.index(GIVEN, place + 1)].attr
        if type(handle) is Handle and handle.lease is ARGUMENTS and nbytes < _MAX_GIVEN_NBYTES:
            given.append(transfers.given(handle.values))
            nbytes += handle.values.nbytes
        else:
            others.append(place)
    if others:
        runs.queue_run(connection, [inputs[place] for place in others])
        for place in others:
            inputs[place] = stored(inputs[place])
            ids[place] = id_of(inputs[place])
    return given


def replay(
    replay: Replay,
    inputs: list[Node],
    scalars: list[np.generic],
    take: Callable[[list[Node]], None] | None = None,
) -> list[Node]:
    """The resident roots of a traced graph, for these arrays and scalars.

    `take` gets them before the run is sent. The inputs that it lets go of are donated, unless another list has them.
    """
    with session.lock:
        connection, lease = session.ready(), session.lease
        ids = [x.attr.id if type(x.attr) is Handle and x.attr.lease is lease else GIVEN for x in inputs]
        given = _bring(connection, inputs, ids) if GIVEN in ids else []
        if (latest := replay.latest) is None or not all(map(operator.is_, scalars, latest.scalars)):
            latest = replay.prepare(scalars)
        planned, slots, _, encoded = latest
        handles: dict[int, Handle] = {}
        outputs, made, result_ids = [], [], []
        for slot, (shape, dtype) in zip(slots, replay.types):  # noqa: B905
            if (handle := handles.get(slot)) is None:
                handles[slot] = handle = Handle(lease)
                outputs.append((slot, handle.id))
            made.append(Node(ops.INPUT, (), shape, dtype, handle))
            result_ids.append(handle.id)
        run = Run(connection.plan_id(planned), ids, encoded, outputs, planned.sizes, [], given)
        connection.outbox.append(run)
        if take is not None:
            take(made)
            donation.donate(run, planned, inputs)
        if not (planned.overwritable and runs.hold_back(run, planned, inputs)):
            Call(connection, lease, replay.habit, result_ids).send(replay.nbytes)
    connection.keep_pace()
    return made
