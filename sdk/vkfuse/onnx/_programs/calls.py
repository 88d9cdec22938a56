"""Runs a program. All that depends only on the case is worked out once, so a call fills in a few ids."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import vkfuse as vf
from vkfuse._array import wrap
from vkfuse._client import transfers
from vkfuse._client.connection import Connection
from vkfuse._client.lease import Handle, handle_of
from vkfuse._client.session import session
from vkfuse._client.waiting import Waits, finish
from vkfuse._core import runs
from vkfuse._core.runs import id_of, settle, stored
from vkfuse.onnx import _resident
from vkfuse.onnx._programs.arguments import Integers
from vkfuse.onnx._programs.program import ArrayResult, IntegersResult, Program, Result, Source
from vkfuse.onnx._programs.reading import Wanted, handle_in_daemon, request_values
from vkfuse_plan import graph, ops
from vkfuse_plan.dtypes import DType, as_bytes
from vkfuse_plan.fusion.planner import Planned
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape
from vkfuse_plan.limits import INLINE_NBYTES
from vkfuse_plan.size_classes import Case
from vkfuse_plan.templates import Template
from vkfuse_plan.wire import messages
from vkfuse_settings import SettingsError

# Makes an array result from its source, its shape and its dtype.
_MakeArray = Callable[[Source | None, Shape, DType], Any]


def _array_results(results: Sequence[Result]) -> Iterator[ArrayResult]:
    for each in results:
        if isinstance(each, ArrayResult):
            yield each
        elif each is not None and not isinstance(each, IntegersResult):
            yield from each.items


class Runnable:
    """A program in this process. The one that has traced it has its `constants` already."""

    def __init__(self, program: Program, weights: Sequence[vf.Array], constants: list[vf.Array] | None = None) -> None:
        self.program, self._weights, self._constants = program, weights, constants
        self.inputs = program.plan.inputs if program.plan else []
        sources = dict.fromkeys([*self.inputs, *(x.source for x in _array_results(program.results) if x.source)])
        self.arguments = [number for kind, number in sources if kind == "argument"]
        self.slots = [number for kind, number in sources if kind == "output"]
        self.argument_places = [(place, x) for place, x in enumerate(self.inputs) if x[0] == "argument"]

    @functools.cached_property
    def template(self) -> Template:
        assert self.program.plan is not None
        return Template(self.program.plan.encoded, self.program.plan.gaps)

    def _shared_constants(self) -> list[vf.Array]:
        if not (tensors := self.program.constants):
            return self._constants or []
        digest = hashlib.sha256(repr([(x.dtype.name, x.shape) for x in tensors]).encode())
        for each in tensors:
            digest.update(each.data)
        name = digest.hexdigest()
        with contextlib.suppress(SettingsError):  # this client may use no names
            if (found := _resident.find(name)) is not None:
                return found
        arrays = self._constants or [wrap(runs.upload(each.values())) for each in tensors]
        with contextlib.suppress(SettingsError, vf.LimitExceeded):
            return _resident.share(name, arrays)
        return arrays

    @functools.cached_property
    def lasting(self) -> dict[Source, vf.Array]:
        """The arrays that are the same in each call."""
        found: dict[Source, vf.Array] = {("weight", number): each for number, each in enumerate(self._weights)}
        self._constants = constants = self._shared_constants()
        return found | {("constant", number): each for number, each in enumerate(constants)}

    def call_for(self, case: Case) -> "Call | None":
        """None if the case is not in its class."""
        if (registers := self.program.formulas.evaluate(case)) is None:
            return None
        if (plan := self.program.plan) is None:
            return Call(self, registers, None, [])
        with np.errstate(over="ignore"):
            scalars = [
                np.frombuffer(x, dtype)[0] if isinstance(x, bytes) else dtype.type(registers[x])
                for dtype, x in plan.scalars
            ]
        planned = Planned(
            template=self.template,
            stored=(),
            overwritable=plan.overwritable,
            conditions=tuple((at, registers[x] if type(x) is int else x, equal) for at, x, equal in plan.conditions),
            largest_nbytes=0,
            sizes=tuple(map(registers.__getitem__, plan.sizes)),
        )
        return Call(self, registers, planned, as_bytes(scalars)) if planned.suits(scalars) else None


class Call:
    """A program for one case."""

    def __init__(self, runnable: Runnable, registers: list[int], planned: Planned | None, scalars: list[bytes]) -> None:
        self._runnable, self._number, self._planned, self._scalars = runnable, registers.__getitem__, planned, scalars
        self._lasting = lasting = runnable.lasting
        with session.lock:
            self._lease = session.lease
            self._ids = [id_of(stored(lasting[each].node)) if each in lasting else 0 for each in runnable.inputs]

    def _nodes(self, arguments: Sequence[Any]) -> dict[int, Node]:
        """Of the arguments that do not travel inside the request."""
        nodes = {}
        for number in self._runnable.arguments:
            if type(x := arguments[number]) is not np.ndarray:
                nodes[number] = x.node
            elif x.nbytes > INLINE_NBYTES:
                nodes[number] = runs.upload(x)
        return nodes

    def _queue(self, connection: Connection, arguments: Sequence[Any], nodes: dict[int, Node]) -> dict[Source, Handle]:
        """Leaves the run at the end of the outbox."""
        runnable, lease, handles = self._runnable, session.lease, dict[Source, Handle]()
        if lease is not self._lease and self._lasting:
            raise vf.ArrayLost(f"a model's weights {self._lease.loss}")
        for number in runnable.arguments:
            if number in nodes:
                handles["argument", number] = handle_in_daemon(nodes[number])
            else:
                handles["argument", number] = handle = Handle(lease)
                transfers.upload_inline(connection, handle, arguments[number])
        if (planned := self._planned) is not None:
            ids, outputs = self._ids.copy(), []
            for place, source in runnable.argument_places:
                ids[place] = handles[source].id
            for slot in runnable.slots:
                handles["output", slot] = handle = Handle(lease)
                outputs.append((slot, handle.id))
            connection.outbox.append(
                messages.Run(connection.plan_id(planned), ids, self._scalars, outputs, planned.sizes)
            )
        return handles

    def _result(self, result: Result, make_array: _MakeArray) -> Any:
        if isinstance(result, ArrayResult):
            return make_array(result.source, tuple(map(self._number, result.shape)), result.dtype)
        if isinstance(result, IntegersResult):
            numbers = map(self._number, result.numbers)
            return Integers(result.code, result.shape, tuple(map(bool, numbers) if result.code == "?" else numbers))
        return None if result is None else [self._result(each, make_array) for each in result.items]

    def values(self, arguments: Sequence[Any], chosen: Sequence[int]) -> list[Any]:
        """These results on the host. The uploads, the run and the reads are one request."""
        nodes, results, held = self._nodes(arguments), list[Any](), dict[Source, Handle]()

        def send(connection: Connection) -> Waits[None]:
            held.update(self._queue(connection, arguments, nodes))
            wanted: list[Wanted] = []

            def make_array(source: Source | None, shape: Shape, dtype: DType) -> Any:
                out = np.empty(shape, dtype)
                if source is not None:
                    wanted.append((held.get(source) or handle_in_daemon(self._lasting[source].node), out))
                return out

            results.extend([self._result(self._runnable.program.results[each], make_array) for each in chosen])
            return request_values(connection, wanted)

        finish(runs.using(list(nodes.values()), send))
        session.keep_pace()
        return results

    def submit(self, arguments: Sequence[Any]) -> list[Any]:
        """All results, which the daemon has been asked to compute."""
        nodes, made = self._nodes(arguments), dict[Source | None, Node]()

        def make_array(source: Source | None, shape: Shape, dtype: DType) -> vf.Array:
            handle = source and (handles.get(source) or handle_of(self._lasting[source].node))
            node = made.setdefault(source, new := Node(ops.INPUT, (), shape, dtype, handle))
            settle(array := wrap(graph.reshape(node, shape) if source and node.shape != shape else new))
            return array

        with session.lock:
            connection = session.ready()
            if any(stored(each).op != ops.INPUT for each in nodes.values()):
                runs.queue_run(connection, list(nodes.values()))
            handles = self._queue(connection, arguments, nodes)
            if not self._holds_back(connection, nodes) and connection.outbox:
                connection.post()
        connection.keep_pace()
        return [self._result(each, make_array) for each in self._runnable.program.results]

    def _holds_back(self, connection: Connection, nodes: dict[int, Node]) -> bool:
        """So that a loop's body can write over the values that it replaces."""
        if (planned := self._planned) is None or not planned.overwritable:
            return False
        run, kept = connection.outbox[-1], Node(ops.INPUT, (), (), np.dtype(bool))
        assert isinstance(run, messages.Run)
        inputs = [stored(nodes.get(at, kept)) if kind == "argument" else kept for kind, at in self._runnable.inputs]
        return runs.hold_back(run, planned, inputs)
