"""Finds the program for a call: in this process, in a record, or by tracing it and recording it for the others."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

import vkfuse as vf
from vkfuse._client.session import session
from vkfuse._core import runs, tape
from vkfuse._core.tracing import tracing
from vkfuse._sharing.records import Records
from vkfuse.onnx._programs.arguments import ARRAYS, Argument, Lengths, another_case, case_of, signature_of
from vkfuse.onnx._programs.calls import Call, Runnable
from vkfuse.onnx._programs.program import Program
from vkfuse_plan.recent import Recent
from vkfuse_plan.size_classes import Case, Variety, is_hopeless

_MAX_CALLS, _MAX_SIGNATURES, _MAX_CLASSES = 512, 128, 32
# Each holds constants in the daemon that serve only one case.
_MAX_SINGLE_PROGRAMS = 128
# After so many classes in a row that served no other case, symbols are seldom tried.
_PATIENCE = 8
_MAX_OTHER_CASES = 8
_MAX_WAIT_S = 30


class MustCut(Exception):
    """The step with this number needs Python in each call, so the function cannot be traced across it."""

    def __init__(self, step: int) -> None:
        self.step = step


class Shared(NamedTuple):
    """What the functions of one model have in common."""

    records: Records
    digest: str
    weights: Sequence[vf.Array]


class _Findings(Struct, frozen=True):
    """The record of the calls that have one signature. A program for a single case has a record of its own."""

    first: Case
    # Where in a case the numbers are that the function needs as plain integers.
    pinned: frozenset[int] = frozenset()
    classes: tuple[Program, ...] = ()
    cut: int | None = None


class _Family:
    """The calls that have one signature. Threads share it, and at worst trace twice."""

    def __init__(self, shared: Shared, name: str, first: Case) -> None:
        self._shared, self.name = shared, name
        # Without the classes, which are here by their examples, the latest first.
        self.findings = _Findings(first)
        self.classes: dict[Case, Runnable] = {}
        self.misses = 0
        self._recorded: object = None

    def find(self, case: Case) -> Call | None:
        if self.findings.cut is not None:
            raise MustCut(self.findings.cut)
        for example, runnable in self.classes.items():
            if (call := runnable.call_for(case)) is not None:
                self.misses *= example == case
                return call
        return None

    def add(self, classes: dict[Case, Runnable]) -> None:
        self.classes = dict([*(classes | self.classes | classes).items()][:_MAX_CLASSES])

    def catch_up(self) -> None:
        if (theirs := self._shared.records.read(self.name, _Findings)) is None:
            self._recorded = None
            return
        weights, ours = self._shared.weights, self.findings
        self.add({x.example: Runnable(x, weights) for x in theirs.classes if x.example not in self.classes})
        self._recorded = replace(theirs, classes=()), {each.example for each in theirs.classes}
        cut = theirs.cut if ours.cut is None else ours.cut
        self.findings = _Findings(theirs.first, ours.pinned | theirs.pinned, (), cut)

    def record(self) -> None:
        self.catch_up()
        classes = tuple(each.program for each in self.classes.values() if each.program.constants is not None)
        if self._recorded != (self.findings, {each.example for each in classes}):
            self._shared.records.write(self.name, replace(self.findings, classes=classes))


class Function:
    """`load` gives the function itself, which only a trace needs. `name` tells it from the model's others."""

    def __init__(
        self, shared: Shared, name: str, load: Callable[[], Callable[..., list[Any]]], declared: Sequence[Lengths] = ()
    ) -> None:
        self._shared, self._name, self._load, self._declared = shared, name, load, declared
        self._forget()

    def _forget(self) -> None:
        self._lease = session.lease
        self._calls = Recent[Hashable, Call](_MAX_CALLS)
        self._singles = Recent[Hashable, Call](_MAX_SINGLE_PROGRAMS)
        self._families = Recent[str, _Family](_MAX_SIGNATURES)

    def call_for(self, arguments: Sequence[Argument]) -> Call | None:
        """None if no program will do. Raises `MustCut`, and whatever the function raises for such arguments."""
        # Gradients and `jit` follow the graph. Each length of a sequence would need a trace, and in a loop it grows.
        if tape.tapes or tracing.get() is not None or list in map(type, arguments):
            return None
        if self._lease is not session.lease:
            self._forget()
        kinds: list[Any] = [(x.dtype, x.shape) if isinstance(x, ARRAYS) else x for x in arguments]
        key = runs.fusion_switch.get(), *kinds
        if (call := self._calls.get(key) or self._singles.get(key)) is None:
            call, is_of_class = self._find(arguments)
            (self._calls if is_of_class else self._singles).put(key, call)
        return call

    def _find(self, arguments: Sequence[Argument]) -> tuple[Call, bool]:
        with session.lock:
            session.ready()  # which reads the settings
        shared, case = self._shared, case_of(arguments)
        name = f"programs {shared.digest} {self._name} {runs.is_fused()} {signature_of(arguments)}"
        family = self._families.get(name) or self._families.put(name, _Family(shared, name, case))
        if (call := family.find(case)) is not None:
            return call, True
        if (found := self._recorded(family, case)) is not None:
            return found
        others = [family.findings.first, *list(family.classes)[:_MAX_OTHER_CASES]]
        others += [another_case(arguments, self._declared)] if self._declared else []
        if wants_class := bool(Variety.among([case, *others], family.findings.pinned).places):
            family.misses += 1
            wants_class = not is_hopeless(family.misses, _PATIENCE)
        # Another's class may serve this case too, but a program for another case is not worth waiting for.
        with shared.records.one_at_a_time("trace", name if wants_class else f"{name} {case}", _MAX_WAIT_S):
            return self._recorded(family, case) or self._traced(family, arguments, others if wants_class else [])

    def _recorded(self, family: _Family, case: Case) -> tuple[Call, bool] | None:
        family.catch_up()
        if (call := family.find(case)) is not None:
            return call, True
        program = self._shared.records.read(f"{family.name} {case}", Program)
        call = None if program is None else Runnable(program, self._shared.weights).call_for(case)
        return None if call is None else (call, False)

    def _traced(self, family: _Family, arguments: Sequence[Argument], others: Sequence[Case]) -> tuple[Call, bool]:
        # With `jit`'s tracer, it takes over 10 ms to import.
        from vkfuse.onnx._programs.compiling import compile_program

        shared, pinned = self._shared, set(family.findings.pinned)
        try:
            (program, constants), is_class = compile_program(self._load(), arguments, shared.weights, others, pinned)
        except MustCut as cut:
            family.findings = replace(family.findings, cut=cut.step)
            family.record()
            raise
        runnable = Runnable(program, shared.weights, constants)
        call = runnable.call_for(program.example)
        assert call is not None
        family.findings = replace(family.findings, pinned=frozenset(pinned))
        if is_class:
            family.add({program.example: runnable})
        elif program.constants is not None:
            shared.records.write(f"{family.name} {program.example}", program)
        family.record()
        return call, is_class
