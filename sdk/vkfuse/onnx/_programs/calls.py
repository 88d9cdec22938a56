"""Runs a program. All that depends only on the case is worked out once, so a call fills in a few ids."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

import vkfuse as vf
from vkfuse._array import wrap
from vkfuse._client import transfers
from vkfuse._client.connection import Connection
from vkfuse._client.lease import Handle, Lease
from vkfuse._client.session import session
from vkfuse._client.waiting import finish
from vkfuse._core import runs
from vkfuse._core.runs import settle, stored
from vkfuse.onnx import _resident
from vkfuse.onnx._programs.arguments import Integers
from vkfuse.onnx._programs.inputs import Inputs
from vkfuse.onnx._programs.program import ArrayResult, IntegersResult, Program, Result, Source
from vkfuse.onnx._programs.reading import Reading, handle_in_daemon
from vkfuse_plan import graph, ops
from vkfuse_plan.dtypes import BOOL, DType, as_bytes
from vkfuse_plan.fusion.planner import Planned
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape
from vkfuse_plan.limits import INLINE_NBYTES, MAX_MESSAGE_NBYTES
from vkfuse_plan.size_classes import Case
from vkfuse_plan.templates import Gaps, Template
from vkfuse_plan.wire.messages import GIVEN, Run
from vkfuse_settings import SettingsError

# In one request.
_MAX_UPLOADS = MAX_MESSAGE_NBYTES // INLINE_NBYTES // 4
# In the place of an input that is not worth waiting for.
_STAYS = Node(ops.INPUT, (), (), BOOL)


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
        self._template: Template | None = None
        self._lasting: dict[Source, vf.Array] | None = None
        self._ids: tuple[Lease, list[int]] | None = None
        # The plan's scalars, with gaps for those that depend on the case.
        scalars = program.plan.scalars if program.plan else ()
        self._scalars = [np.frombuffer(x, dtype)[0] if isinstance(x, bytes) else None for dtype, x in scalars]
        self.inputs = program.plan.inputs if program.plan else []
        returned = [x.source for x in _array_results(program.results) if x.source]
        sources = dict.fromkeys([*self.inputs, *returned])
        self.argument_sources = [each for each in sources if each[0] == "argument"]
        self.output_sources = [each for each in sources if each[0] == "output"]
        self.argument_places = [(place, x) for place, x in enumerate(self.inputs) if x[0] == "argument"]
        # Those that may travel with the run, and so need no id.
        self.may_be_given = {x for _, x in self.argument_places[:_MAX_UPLOADS]}.difference(returned)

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

    def lasting(self) -> dict[Source, vf.Array]:
        """The arrays that are the same in each call."""
        if self._lasting is not None:
            return self._lasting
        self._constants = constants = self._shared_constants()
        found: dict[Source, vf.Array] = {("weight", number): each for number, each in enumerate(self._weights)}
        found |= {("constant", number): each for number, each in enumerate(constants)}
        self._lasting = found
        return found

    def ids(self) -> tuple[Lease, list[int]]:
        """Those of the plan's lasting inputs, with gaps for the others."""
        lasting = self.lasting()
        with session.lock:
            lease = session.lease
            if self._ids is None or self._ids[0] is not lease:
                self._ids = lease, [handle_in_daemon(lasting[x].node).id if x in lasting else 0 for x in self.inputs]
            return self._ids

    def call_for(self, case: Case) -> "Call | None":
        """None if the case is not in its class."""
        if (registers := self.program.formulas.evaluate(case)) is None:
            return None
        if (plan := self.program.plan) is None:
            return Call(self, registers, None, [])
        with np.errstate(over="ignore"):
            scalars: list[Any] = [
                known if isinstance(x, bytes) else dtype.type(registers[x])
                for known, (dtype, x) in zip(self._scalars, plan.scalars, strict=True)
            ]
        self._template = self._template or Template(plan.encoded, msgspec.msgpack.decode(plan.gaps, type=Gaps))
        planned = Planned(
            template=self._template,
            stored=(),
            overwritable=plan.overwritable,
            conditions=tuple((at, registers[x] if type(x) is int else x, equal) for at, x, equal in plan.conditions),
            largest_nbytes=0,
            sizes=tuple(map(registers.__getitem__, plan.sizes)),
        )
        return Call(self, registers, planned, as_bytes(scalars)) if planned.suits(scalars) else None


class _Shaped(NamedTuple):
    """An array result in one case."""

    source: Source | None
    shape: Shape
    dtype: DType


def _in_case(result: Result, registers: Sequence[int]) -> Any:
    if isinstance(result, ArrayResult):
        return _Shaped(result.source, tuple([registers[each] for each in result.shape]), result.dtype)
    if isinstance(result, IntegersResult):
        kind = bool if result.code == "?" else int
        return Integers(result.code, result.shape, tuple([kind(registers[each]) for each in result.numbers]))
    return None if result is None else [_in_case(each, registers) for each in result.items]


class Call:
    """A program for one case."""

    def __init__(self, runnable: Runnable, registers: list[int], planned: Planned | None, scalars: list[bytes]) -> None:
        self._runnable, self._planned, self._scalars = runnable, planned, scalars
        self._results = [_in_case(each, registers) for each in runnable.program.results]
        self._lasting, (self._lease, self._ids) = runnable.lasting(), runnable.ids()

    def _inputs(self, arguments: Sequence[Any]) -> Inputs:
        return Inputs(arguments, self._runnable.argument_sources, self._runnable.may_be_given)

    def _queue(self, connection: Connection, arguments: Sequence[Any], inputs: Inputs) -> dict[Source, Handle]:
        """Leaves the run at the end of the outbox. The caller has the lock."""
        runnable, lease, nodes, handles = self._runnable, session.lease, inputs.nodes, {}
        if lease is not self._lease and self._lasting:
            raise vf.ArrayLost(f"a model's weights {self._lease.loss}")
        if nodes:
            runs.queue_run(connection, list(nodes.values()))
        for source in runnable.argument_sources:
            if (number := source[1]) in nodes:
                handles[source] = handle_in_daemon(nodes[number])
            elif source not in runnable.may_be_given:
                if len(connection.outbox) >= _MAX_UPLOADS:
                    connection.post()
                handles[source] = handle = Handle(lease)
                transfers.upload_inline(connection, handle, arguments[number])
        if (planned := self._planned) is not None:
            ids, outputs, given = self._ids.copy(), [], []
            for place, source in runnable.argument_places:
                if source in handles:
                    ids[place] = handles[source].id
                else:
                    ids[place] = GIVEN
                    given.append(inputs.given(source[1]))
            for source in runnable.output_sources:
                handles[source] = handle = Handle(lease)
                outputs.append((source[1], handle.id))
            run = Run(connection.plan_id(planned), ids, self._scalars, outputs, planned.sizes, [], given)
            inputs.queue(connection, run)
        return handles

    def _on_host(self, result: Any, handles: dict[Source, Handle], reading: Reading) -> Any:
        """`reading` gains what is still to be filled in."""
        if type(result) is _Shaped:
            source, shape, dtype = result
            if source is None:
                return np.empty(shape, dtype)
            return reading.add(handles.get(source) or handle_in_daemon(self._lasting[source].node), shape, dtype)
        if type(result) is Integers:
            return np.array(result.numbers, result.code).reshape(result.shape)
        return None if result is None else [self._on_host(each, handles, reading) for each in result]

    def values(self, arguments: Sequence[Any], chosen: Sequence[int]) -> list[Any]:
        """These results on the host. The uploads, the run and the reads are one request."""
        inputs, results = self._inputs(arguments), self._results
        with session.lock:
            handles = self._queue(connection := session.ready(), arguments, inputs)
            reading = Reading(connection)
            found = [self._on_host(results[each], handles, reading) for each in chosen]
            rest = reading.send()
        finish(rest)
        del handles, inputs, reading, rest
        session.release_many()
        return found

    def _resident(self, result: Any, handles: dict[Source, Handle], made: dict[Source, Node]) -> Any:
        if type(result) is not _Shaped:
            return [self._resident(each, handles, made) for each in result] if type(result) is list else result
        source, shape, dtype = result
        if source is None:
            return wrap(Node(ops.INPUT, (), shape, dtype))
        # One node for each array, whose end tells that a later run may write over it.
        node = made.get(source) or (self._lasting[source].node if source in self._lasting else None)
        node = node or made.setdefault(source, Node(ops.INPUT, (), shape, dtype, handles[source]))
        settle(array := wrap(node if node.shape == shape else graph.reshape(node, shape)))
        return array

    def submit(self, arguments: Sequence[Any]) -> list[Any]:
        """All results, which the daemon has been asked to compute."""
        nodes = (inputs := self._inputs(arguments)).nodes
        with session.lock:
            handles = self._queue(connection := session.ready(), arguments, inputs)
            if not self._holds_back(connection, nodes) and connection.outbox:
                connection.post()
        connection.keep_pace()
        made: dict[Source, Node] = {("argument", number): node for number, node in nodes.items()}
        return [self._resident(each, handles, made) for each in self._results]

    def _holds_back(self, connection: Connection, nodes: dict[int, Node]) -> bool:
        """So that a loop's body can write over the values that it replaces."""
        if (planned := self._planned) is None or not planned.overwritable:
            return False
        run = connection.outbox[-1]
        assert isinstance(run, Run)
        inputs = [stored(nodes.get(at, _STAYS)) if kind == "argument" else _STAYS for kind, at in self._runnable.inputs]
        return runs.hold_back(run, planned, inputs)
