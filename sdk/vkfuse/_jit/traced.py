"""One trace of a jitted function: what a call must have in common with it, and how that call is replayed."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vkfuse._array import Array, wrap
from vkfuse._core import history, runs, tape
from vkfuse._core.sizes import Abandoned, NumPySize
from vkfuse._core.tracing import Tracer
from vkfuse._core.trees import Dataclasses, Outline, flatten, reachable, unflatten
from vkfuse._jit.captures import Captures, have_signatures, signature_of, stand_in_for
from vkfuse._jit.programs import Compiler, Description, Match
from vkfuse._jit.reads.places import Found, Guard, Place
from vkfuse._jit.reads.record import Record
from vkfuse._jit.reads.watch import Trail, Watch
from vkfuse._jit.signatures import IN_SIGNATURE, INTEGERS, is_also_captured, refuse_overlap
from vkfuse._jit.variables import Variables
from vkfuse._traced_numbers import LiveFloat
from vkfuse.random import Generator
from vkfuse_plan import graph
from vkfuse_plan.errors import TracingError
from vkfuse_plan.graph import Node
from vkfuse_plan.size_classes import Case

# A trace holds two copies of the NumPy arrays that it captured. With more than this, it gives way to the next.
_MAX_STALE_NBYTES = 1 << 20
_CHANGED = "jit: the function changed a list or dict, or a dataclass, that it was given: return a new one instead"
_REPLACED = (
    "jit: the function replaces an array that it captured with a new one, which only the first call would do: pass "
    "that array as an argument, and return the new one"
)


class Call(NamedTuple):
    """`given` are the leaves of the arguments, and `leaves` the same with NumPy's arrays made ours."""

    function: Callable[..., Any]
    given: list[Any]
    outline: Outline
    leaves: list[Any]
    dataclasses: Dataclasses


class Witness(NamedTuple):
    """What an ordinary trace has shown of a function that can safely be stopped halfway, and run again."""

    guard: Guard
    description: Description
    trail: Trail
    converted: set[int]


def _stand_in(tracer: Tracer, number: int, leaf: Any) -> Any:
    if type(leaf) is float:
        return LiveFloat(tracer, number)
    if type(leaf) is Generator:
        tracer.generators[generator := Generator(0)] = number
        return generator
    return stand_in_for(tracer, number, leaf) if type(leaf) is Array else leaf


def _with_symbols(stand_in: Any, numbers: list[Any]) -> Any:
    if type(stand_in) is not Array:
        return numbers[0] if type(stand_in) is int else NumPySize(numbers[0], stand_in.dtype)
    stand_in.node.shape, strides = tuple(numbers[: stand_in.ndim]), tuple(numbers[stand_in.ndim :])
    stand_in.element_strides = strides or None
    return stand_in


def _keys_in(outline: Outline) -> tuple[Any, ...]:
    """Those that may be equal to a key of another type, or have attributes."""
    _, keys, outlines = outline or (None, None, ())
    return (*[key for key in keys or () if type(key) is not str], *[key for x in outlines if x for key in _keys_in(x)])


def _introduce(watch: Watch, call: Call, stand_ins: list[Any], direct: Sequence[Any]) -> None:
    """Tells `watch` where a guard finds the arguments: the call is its roots. `direct` are those in no container."""
    record = watch.record
    for number, (leaf, stand_in) in enumerate(zip(call.given, stand_ins, strict=True)):
        if stand_in is not leaf:
            watch.stand_ins.add(stand_in, record.original(leaf, f"roots[1][{number}]"))
        elif type(leaf) not in IN_SIGNATURE | INTEGERS:
            record.argument(leaf, f"roots[1][{number}]")
            if not any(leaf is each for each in direct):
                record.use(record.opened(leaf))
    if keys := _keys_in(call.outline):
        record.argument(keys, "{0}(roots[2])", _keys_in)
        record.use(record.opened(keys))


class Traced:
    def __init__(self, call: Call) -> None:
        self._tracer = Tracer(call.leaves)
        # None if the trace does only for the call that made it.
        self.guard: Guard | None = None
        # Whether the function acts otherwise on stand-ins, so that it has to run as it is.
        self._is_misled = False
        self._signatures: list[Any] = []
        self._pinned: list[tuple[int, Callable[[], Node | None]]] = []
        self._written: list[int] = []
        self._fallible_count = 0
        self.is_light = True
        # The classes of those in which it has returned arrays.
        self.dataclasses: set[type] = set()
        self.witness: Witness | None = None
        self._symbols: dict[int, list[Any]] = {}
        self.has_variable_int = False

    def record_on_symbols(self, call: Call, variables: Variables, allowed: Trail) -> tuple[Match | None, set[int]]:
        """The match for this call. Without one, the variables that are to blame."""
        sizes = self._tracer.use_symbols(variables.of_leaves(call.leaves), variables.of_leaves)
        self._symbols = variables.by_leaf(sizes.variables)
        self.has_variable_int = any(type(call.leaves[number]) is not Array for number in self._symbols)
        try:
            match = self.record(call, allowed)
        except Abandoned:
            return None, sizes.pinned
        except Exception:  # noqa: BLE001 - an ordinary trace follows, and raises it if it is the function's own
            match = None
        if match is not None and self.guard is not None and not self._is_misled:
            return match, set()
        return None, sizes.pinned or set(range(len(sizes.variables)))

    def serves(self, variables: Case) -> bool:
        return self._tracer.bound(variables) is not None

    def agrees_with(self, witness: Witness, variables: Case) -> bool:
        found = self._describe(*variables)
        return found is not None and found[0].comparable() == witness.description.comparable()

    def record(self, call: Call, allowed: Trail | None = None) -> Match:
        """Traces the function, which is all that happens to the arguments. Returns the match for this very call."""
        watch, captures = Watch(self._tracer.sizes, allowed or Trail(set(), set())), Captures(self._tracer)
        try:
            return self._record(call, watch, captures)
        finally:
            captures.close()
            watch.record.close()
            self._tracer.close()

    def _record(self, call: Call, watch: Watch, captures: Captures) -> Match:
        record = watch.record
        stand_ins = [_stand_in(self._tracer, number, leaf) for number, leaf in enumerate(call.leaves)]
        for number, numbers in self._symbols.items():
            stand_ins[number] = _with_symbols(stand_ins[number], numbers)
        before = {number: each.node for number, each in enumerate(stand_ins) if type(each) is Array}
        args, kwargs = arguments = unflatten(call.outline, iter(stand_ins))
        _introduce(watch, call, stand_ins, [*args, *kwargs.values()])
        results: list[Any] = []
        try:
            with captures.redirecting():
                made_inside = Dataclasses(opens=functools.partial(self._is_new, record))
                self._outline = flatten(watch.run(call.function, args, kwargs), results, made_inside)
                results = [captures.stand_in_if_older(each) for each in results]
        except Exception:
            if not watch.stand_ins.misled.is_used or record.refusal():
                raise
        if watch.stand_ins.misled.is_used:
            self._is_misled, guard = True, record.guard([], [])
            self.guard = guard if record.is_repeatable() and guard(call) else None
            return Match([], Found([], [], []))
        if (sizes := self._tracer.sizes) is not None:
            sizes.is_running = False
            if sizes.pinned:
                raise Abandoned
        after: list[Any] = []
        if flatten(arguments, after, call.dataclasses) != call.outline or any(map(operator.is_not, after, stand_ins)):
            raise TracingError(_CHANGED)
        # Arguments that the function wrote to get their new values as further results.
        self._written = [number for number, node in before.items() if stand_ins[number].node is not node]
        for name, cure in (("shape", "reshape"), ("dtype", "view")):
            if any(getattr(stand_ins[number], name) != getattr(before[number], name) for number in self._written):
                raise TracingError(f"jit: the function sets the {name} of an argument: use {cure}")
        live = {number: stand_ins[number] for number in before} | captures.stand_ins
        compiler = Compiler(self._tracer, record, live, results)
        self._fallible_count = len(fallible := list(map(wrap, self._tracer.fallible)))
        written = [*(live[number] for number in self._written), *fallible]
        description = compiler.description(written, (self._outline, tuple(self._written)))
        self._program = compiler.program(written)
        if sizes is not None:
            if sizes.pinned:
                raise Abandoned
            self._tracer.conclude()
            self._describe = sizes.compile([description])
        match = self._first_match(call, record, captures, compiler.returned)
        if sizes is None and self.guard is not None and self.is_light and record.may_be_cut_short():
            self.witness = Witness(self.guard, description, watch.trail, record.converted)
        return match

    def _is_new(self, record: Record, instance: Any) -> bool:
        if record.place_of(instance) is not None:
            return False
        if any(type(each) is Array for each in reachable(instance)):
            self.dataclasses.add(type(instance))
        return True

    def _first_match(self, call: Call, record: Record, captures: Captures, returned: list[Place]) -> Match:
        self._signatures = list(map(signature_of, captures.arrays))
        self._pinned = list(captures.pinned.items())
        guard = record.guard(places := list(map(record.weak_root, captures.arrays)), returned)
        # If it fails even now, the function has changed something that it read.
        now, found = guard(call), Found(captures.arrays, record.on_host(), [each.value for each in returned])
        pairs = zip(places, now.arrays, strict=True) if now is not None else ()
        replaced = [new.node for place, new in pairs if new is not place.value and not place.is_asked_anew]
        if history.unknown(graph.toposort(replaced)):
            raise TracingError(_REPLACED)
        if now is not None and not replaced and record.is_repeatable():
            self.guard, self.is_light = guard, sum(each.nbytes for each in now.on_host) <= _MAX_STALE_NBYTES
        values = self._tracer.begin(call.leaves, found.arrays)
        assert values is not None
        return Match(values, found)

    def match(self, call: Call) -> Match | None:
        """None if something that the function read has changed."""
        assert self.guard is not None
        if (found := self.guard(call)) is None:
            return None
        if found.arrays and not have_signatures(found.arrays, self._signatures):
            return None
        if (values := self._tracer.begin(call.leaves, found.arrays)) is None:
            return None
        for number, node in self._pinned:
            if values[number].node is not node():
                return None
        return Match(values, found)

    def can_replay(self, call: Call, found: Found) -> bool:
        """If not, the function has to run as it is."""
        obstacle = None
        if self._is_misled:
            obstacle = "asks for the type or identity of an argument: do that outside"
        elif tape.tapes and any(tape.is_followed(x.node) for x in found.arrays):
            obstacle = "captures an array that another thread differentiates: pass that as an argument"
        elif self._written:
            refuse_overlap(call.given, self._written)
            if any(is_also_captured(call.given[each], (*found.arrays, *found.on_host)) for each in self._written):
                obstacle = "writes to an argument that it has also captured: pass a copy"
        if obstacle is not None and self.guard is None:  # it has just run, and would now act otherwise
            raise TracingError(f"jit: the function has effects that it depends on, and {obstacle}")
        return obstacle is None

    def replay(self, call: Call, match: Match) -> Any:
        self._tracer.complete(match.values)
        # Arguments keep their old values if the function may have to run again, and NumPy's have to wait for theirs.
        is_early = bool(self._written) and not self._fallible_count and self._writes_only_to_ours(call)
        made = self._program.run(match.values, functools.partial(self._write, call) if is_early else None)
        if self._fallible_count:
            try:
                runs.wait([each.node for each in made[len(self._written) :][: self._fallible_count]])
            except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
                return self._after_failure(call, error)
        if self._written and not is_early:
            self._write(call, made)
        return unflatten(self._outline, iter([make(match, made) for make in self._program.results]))

    def _writes_only_to_ours(self, call: Call) -> bool:
        return all(call.given[number] is call.leaves[number] for number in self._written)

    def _write(self, call: Call, made: list[Array]) -> None:
        for number, array in zip(self._written, made, strict=False):
            call.leaves[number][...] = array
            if call.given[number] is not call.leaves[number]:
                call.given[number][...] = array

    def _after_failure(self, call: Call, error: Exception) -> Any:
        """One of NumPy's functions would have raised. The function may catch that, so it has to run as it is."""
        if self.guard is None or self._tracer.generators:
            error.add_note(
                "jit: a function with draws or other effects cannot catch this itself: put the try around it"
            )
            raise error
        args, kwargs = unflatten(call.outline, iter(call.given))
        return call.function(*args, **kwargs)

    def hand_over_generators(self, match: Match) -> None:
        """After the first replay: a generator that the function made and kept goes on with the real one's stream."""
        for generator, number in self._tracer.generators.items():
            vars(generator).update(vars(match.values[number]))
