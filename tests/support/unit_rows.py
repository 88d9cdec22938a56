"""A composite with two outputs and a GPU kernel, made by the steps in docs/architecture.md but outside the source.

`unit_rows(x, eps=, gain=)`: the rows of a matrix scaled to the length `gain`, and the lengths that they had.
"""

import math

import numpy as np

from vkfuse_plan import dtypes, graph
from vkfuse_plan.composites import Composite, Recogniser
from vkfuse_plan.composites.table import COMPOSITES
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.expressions import idioms, refs
from vkfuse_plan.expressions.terms import Term, call, summed_to
from vkfuse_providers.gpu.codegen.handwritten import add_glsl
from vkfuse_providers.gpu.device.features import THREADS
from vkfuse_providers.gpu.kernels.composites import KERNELS
from vkfuse_providers.spec import ENTRY_POINTS


def _shape(x: ArrayType, *, eps: ArrayType, gain: float):
    if len(x.shape) != 2 or x.dtype.kind != "f" or eps.dtype != dtypes.working(x.dtype):
        raise TypeError(f"unit_rows: takes a matrix of floats and an eps of its working dtype, not {x} and {eps}")
    return [x, ArrayType((x.shape[0], 1), eps.dtype)]


def _define(x, *, eps, gain):
    wide = Term(graph.cast(x, eps.dtype))
    length = call("sqrt", call("square", wide).reduce("sum", 1) + Term(eps))
    return [graph.cast((wide / length * gain).node, x.dtype), length.node]


def _by_length(grad, results, x, *, eps, gain):
    scaled = grad / results[1]
    return {0: (scaled * x).like(x), "eps": Term(summed_to((0.5 * scaled).node, ()))}


def _by_rows(grad, results, x, *, eps, gain):
    rows, length = results
    found = _by_length(-(grad * rows).reduce("sum", 1) / length, results, x, eps=eps, gain=gain)
    return found | {0: found[0] + (grad * gain / length).like(x)}


def _find(node, context):
    for top, bottom, gain in idioms.over_root(refs.ref_to(node), context.equals):
        for total, eps in idioms.beside_number(bottom, "add"):
            found = idioms.statistic(total, "sum", node.shape)
            if gain or not (eps and found and len(node.shape) == 2 and idioms.is_whole(top)):
                continue
            if (found[0].op, found[0].args, found[1]) == ("square", (top.node,), (1,)):
                return UNIT_ROWS(top.node, eps=eps, gain=1.0)[0]
    return None


def _examples(normal):
    yield "rows", [normal(300, 33)], {"eps": np.float32(0.5), "gain": 1.0}
    yield (
        "float16, with a resident eps",
        [normal(5, 7, dtype="float16")],
        {"eps": np.array(0.25, np.float32), "gain": 3.0},
    )
    yield "long rows", [normal(2, 999)], {"eps": np.float32(0), "gain": 2.0}


UNIT_ROWS = Composite("unit_rows", _shape, _define, [_by_rows, _by_length], Recogniser(["divide"], _find), _examples)

_GLSL = """
// length[r] = sqrt(sum(x[r] ** 2) + eps), and y[r] = x[r] / length[r] * gain, with one thread for each row.
void run(uint workgroup) {
    uint row = workgroup * THREADS + gl_LocalInvocationID.x, first = row * columns;
    if (row >= rows) return;
    float total = 0.0;
    for (uint i = first; i < first + columns; i++) total += read_x(i) * read_x(i);
    float size = sqrt(total + eps);
    for (uint i = first; i < first + columns; i++) write_y(i, read_x(i) / size * gain);
    write_length(row, size);
}
"""


class Kernel:
    @staticmethod
    def takes(program, group):
        (x,) = group.operands
        return x.load.dtype == "float32" and x.shape[1] <= 64

    @staticmethod
    def emit(program, group, outputs, compute):
        _, (x,), numbers, options, _ = group.signature()
        add_glsl(
            program,
            _GLSL,
            reads={"x": (x.load, x.shape)},
            writes=dict(zip(["y", "length"], zip(outputs, group.results(), strict=True), strict=True)),
            numbers={"rows": x.shape[0], "columns": x.shape[1], "eps": numbers["eps"], "gain": float(options["gain"])},
            workgroups=math.ceil(x.shape[0] / THREADS),
        )


# The two rows that the source would get, and the one that follows from the first as it is imported.
ROWS = [(COMPOSITES, "unit_rows", UNIT_ROWS), (KERNELS, "unit_rows", Kernel), (ENTRY_POINTS, "unit_rows", "unit_rows")]


def add(monkeypatch):
    for row in ROWS:
        monkeypatch.setitem(*row)
