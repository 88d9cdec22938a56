"""Makes one product of those that project the same input, as a layer's queries, keys and values do.

One large product fills a GPU better than three small ones, and takes a third of the dispatches.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import vkfuse as vf
from vkfuse.onnx._graph import Graph, Slot, Step
from vkfuse.onnx._loading.tensors import Weight
from vkfuse.onnx._operators.layers.products import matmul
from vkfuse.onnx._operators.signatures import Place


class _Projection(NamedTuple):
    """A MatMul by a weight, perhaps the Add of a bias, and those weights."""

    steps: tuple[Step, ...]
    weights: tuple[Slot, ...]
    width: int


def _side_by_side(*weights: vf.Array) -> vf.Array:
    return vf.concat(weights, axis=-1)


def _project(x: vf.Array, weight: vf.Array, *bias: vf.Array, ends: Sequence[int]) -> tuple[vf.Array, ...]:
    whole = matmul(x, weight) + bias[0] if bias else matmul(x, weight)
    return tuple(whole[..., start:end] for start, end in itertools.pairwise((0, *ends)))


def _projection(
    step: Step, weights: Mapping[Slot, Weight], readers: Mapping[Slot, Sequence[Step]]
) -> _Projection | None:
    """Only one whose result is reshaped: other work on it would fuse with its own product, and not with a part."""
    if step.operator != "MatMul" or (matrix := weights.get(step.inputs[1])) is None or len(matrix.shape) != 2:
        return None
    if len(readers[step.inputs[1]]) > 1:  # it would be held twice
        return None
    steps, slots, (width,) = [step], [step.inputs[1]], matrix.shape[1:]
    if len(after := readers.get(step.outputs[0], ())) == 1 and after[0].operator == "Add":
        (slot,) = set(after[0].inputs) - {step.outputs[0]}
        if slot not in weights or (weights[slot].dtype, weights[slot].shape) != (matrix.dtype, (width,)):
            return None
        steps, slots, after = [step, after[0]], [*slots, slot], readers.get(after[0].outputs[0], ())
    is_reshaped = all(each.operator in ("Reshape", "Shape") for each in after)
    return _Projection(tuple(steps), tuple(slots), width) if is_reshaped else None


def _together(projections: Sequence[_Projection], new_slots: Iterator[Slot]) -> Iterator[Step]:
    label, joined = " and ".join(each.steps[0].label for each in projections), list[Slot]()
    for slots in zip(*(each.weights for each in projections), strict=True):
        joined.append(next(new_slots))
        yield Step(label, "Concat", _side_by_side, slots, (Place.DEVICE,) * len(slots), (joined[-1],), {}, {}, None)
    inputs = (projections[0].steps[0].inputs[0], *joined)
    outputs = tuple(each.steps[-1].outputs[0] for each in projections)
    ends = tuple(itertools.accumulate(each.width for each in projections))
    yield Step(label, "MatMul", _project, inputs, (Place.DEVICE,) * len(inputs), outputs, {"ends": ends}, {}, None)


def merged(graph: Graph, weights: Mapping[Slot, Weight], new_slots: Iterator[Slot]) -> Graph:
    """The steps that join the weights read nothing else, so they are done once."""
    readers = defaultdict[Slot, list[Step]](list)
    for step in graph.steps:
        for slot in step.reads():
            readers[slot].append(step)
    alike = defaultdict[object, list[_Projection]](list)
    for step in graph.steps:
        if (found := _projection(step, weights, readers)) is not None and step.outputs[0] not in graph.outputs:
            matrix = weights[found.weights[0]]
            alike[step.inputs[0], matrix.dtype, matrix.shape[0], len(found.steps)].append(found)
    instead: dict[Step, Sequence[Step]] = {}
    for projections in (each for each in alike.values() if len(each) > 1):
        instead |= {step: () for each in projections for step in each.steps}
        instead[projections[0].steps[0]] = list(_together(projections, new_slots))
    return graph._replace(steps=tuple(each for step in graph.steps for each in instead.get(step, (step,))))
