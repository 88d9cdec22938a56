"""Running a traced graph again, on other arrays and scalars."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from vkfuse._client.lease import Handle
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
from vkfuse_plan.wire import messages


class Replay:
    """A traced graph that is run many times, with its latest plan and the slot of each root there."""

    def __init__(self, split: skeletons.Split, types: Sequence[tuple[Shape, DType]], habit: Habit) -> None:
        self._split, self.types, self.habit = split, types, habit
        self.planned: Planned | None = None
        self.slots: Sequence[int] = ()
        self.nbytes = [math.prod(shape) * dtype.itemsize for shape, dtype in types]

    @functools.cached_property
    def _key(self) -> Key:
        return skeletons.with_numbers(*self._split)

    def plan(self, scalars: list[np.generic]) -> Planned:
        planned = runs.planner.in_class(self._split, scalars) or runs.planner.plan(Trace(self._key, [], [], scalars))
        slot_of = dict(planned.stored)
        self.slots, self.planned = [slot_of[root] for root in self._split.skeleton.roots], planned
        return planned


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
        ids = [x.attr.id for x in inputs if type(x.attr) is Handle and x.attr.lease is lease]
        if len(ids) < len(inputs):
            runs.queue_run(connection, inputs)
            inputs[:] = map(stored, inputs)
            ids = list(map(id_of, inputs))
        if (planned := replay.planned) is None or not planned.suits(scalars):
            planned = replay.plan(scalars)
        handles = {slot: Handle(lease) for slot in replay.slots}
        outputs = [(slot, handle.id) for slot, handle in handles.items()]
        run = messages.Run(connection.plan_id(planned), ids, as_bytes(scalars), outputs, planned.sizes)
        made = [
            Node(ops.INPUT, (), *each, handles[slot]) for each, slot in zip(replay.types, replay.slots, strict=True)
        ]
        connection.outbox.append(run)
        if take is not None:
            take(made)
            donation.donate(run, planned, inputs)
        if not runs.hold_back(run, planned, inputs):
            call = Call(connection, lease, replay.habit, [handles[slot].id for slot in replay.slots])
            call.send(replay.nbytes)
    connection.keep_pace()
    return made
