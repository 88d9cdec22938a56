"""What is done to a graph once: ordering its steps, working out constants, and finding what is needed on the host."""

import contextlib
import dataclasses
import heapq
from collections.abc import Collection, Iterator, Sequence

from vkfuse.onnx._errors import InvalidModel
from vkfuse.onnx._graph import ABSENT, Graph, Slot, Step
from vkfuse.onnx._operators import shape_arithmetic
from vkfuse.onnx._operators.host import Host
from vkfuse.onnx._operators.signatures import Place

# They draw numbers, give results that stay on the host or are no tensors, or would make a weight much larger.
_NOT_DONE_ONCE = frozenset({
    "Bernoulli", "Dropout", "Multinomial",
    "Optional", "OptionalHasElement", "SequenceConstruct", "Shape", "Size", "SplitToSequence",
    "DequantizeLinear", "com.microsoft.DequantizeLinear", "Expand", "Tile",
})  # fmt: skip
_READ = Place.HOST, Place.SYMBOLIC


def _with_captures(graph: Graph) -> Graph:
    own = {ABSENT, *graph.inputs, *(slot for step in graph.steps for slot in step.outputs)}
    read = [*(slot for step in graph.steps for slot in step.reads()), *graph.outputs]
    return graph._replace(captured=tuple(slot for slot in dict.fromkeys(read) if slot not in own))


def in_order(graph: Graph) -> Graph:
    """ONNX asks for sorted nodes, but graph optimisers write files without."""
    steps = [
        dataclasses.replace(step, graphs={name: in_order(x) for name, x in step.graphs.items()})
        if step.graphs
        else step
        for step in graph.steps
    ]
    maker = {slot: number for number, step in enumerate(steps) for slot in step.outputs if slot != ABSENT}
    waits_for = [{maker[slot] for slot in step.reads() if slot in maker} for step in steps]
    users: list[list[int]] = [[] for _ in steps]
    for number, makers in enumerate(waits_for):
        for each in makers:
            users[each].append(number)
    ready, ordered = [number for number, makers in enumerate(waits_for) if not makers], list[Step]()
    while ready:
        ordered.append(steps[number := heapq.heappop(ready)])
        for user in users[number]:
            waits_for[user].remove(number)
            if not waits_for[user]:
                heapq.heappush(ready, user)
    if len(ordered) < len(steps):
        stuck = next(step for step, makers in zip(steps, waits_for, strict=True) if makers)
        raise InvalidModel(f"the model's graph has a cycle, which {stuck.label} depends on")
    return _with_captures(graph._replace(steps=tuple(ordered)))


def _is_folded(step: Step, small: dict[Slot, Host]) -> bool:
    if step.on_host is None or not all(slot in small or slot == ABSENT for slot in step.inputs):
        return False
    # A step that fails may be in a branch that is never taken.
    with contextlib.suppress(ValueError, IndexError, TypeError, AttributeError):
        if results := shape_arithmetic.apply(step.on_host, list(map(small.get, step.inputs)), step.attributes):
            small.update((slot, x) for slot, x in zip(step.outputs, results, strict=True) if slot != ABSENT)
            return True
    return False


def folded(graph: Graph, small: dict[Slot, Host]) -> Graph:
    """Without the steps that need only `small` constants, which gains their results, and those that nothing needs."""
    steps = []
    for step in graph.steps:
        if step.graphs:
            step = dataclasses.replace(step, graphs={name: folded(x, small) for name, x in step.graphs.items()})
        if not _is_folded(step, small):
            steps.append(step)
    needed, kept = set(graph.outputs), list[Step]()
    for step in reversed(steps):
        if any(slot in needed for slot in step.outputs if slot != ABSENT):
            needed.update(step.reads())
            kept.append(step)
    return _with_captures(graph._replace(steps=tuple(reversed(kept))))


def _is_done_once(step: Step) -> bool:
    return not (step.graphs or step.operator in _NOT_DONE_ONCE or step.operator.startswith("Random"))


def split_off_constants(
    graph: Graph, small: Collection[Slot], large: Collection[Slot], defaults: Collection[Slot]
) -> tuple[Graph, Graph]:
    """A graph from the weights to those that requests need, and the graph that is left for each request."""
    fixed, once, each_time = dict.fromkeys(large), list[Step](), list[Step]()
    for step in graph.steps:
        others = [slot for slot in step.inputs if slot not in small and slot != ABSENT]
        if others and all(slot in fixed for slot in others) and _is_done_once(step):
            fixed |= dict.fromkeys(slot for slot in step.outputs if slot != ABSENT)
            once.append(step)
        else:
            each_time.append(step)
    rest = graph._replace(steps=tuple(each_time))
    used = {*_mentioned(rest), *defaults}
    return Graph(tuple(large), tuple(once), tuple(slot for slot in fixed if slot in used), ()), rest


def _mentioned(graph: Graph) -> Iterator[Slot]:
    yield from graph.outputs
    for step in graph.steps:
        yield from step.inputs
        for inner in step.graphs.values():
            yield from _mentioned(inner)


def needed_on_host(steps: Sequence[Step]) -> set[Slot]:
    """What an operator takes as `Known`, and what the host could work that out from."""
    needed = set[Slot]()
    for step in reversed(steps):
        for graph in step.graphs.values():
            needed |= needed_on_host(graph.steps)
        is_wanted = step.on_host is not None and not needed.isdisjoint(step.outputs)
        needed.update(x for x, place in zip(step.inputs, step.places, strict=True) if is_wanted or place in _READ)
    return needed
