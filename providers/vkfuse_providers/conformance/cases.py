"""What the kit computes. Each case is a graph, which the planner turns into groups as it would a user's.

Each field of a group takes at least two values, or code that passes over it would conform.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vkfuse_plan import graph, layout, ops
from vkfuse_plan.attributes import Sort
from vkfuse_plan.composites import routines, transforms
from vkfuse_plan.composites.table import COMPOSITES
from vkfuse_plan.dtypes import DTYPES, FLOAT32, INT32, ROWS, UINT64, DTypeName, kind_of
from vkfuse_plan.expressions import convolution, indexed, ordering
from vkfuse_plan.graph import Node, apply, reduce
from vkfuse_plan.plan import Window
from vkfuse_providers.conformance.inputs import LAYOUTS, edges, given, normal, scattered, values_of, viewed, with_holes

# Besides these dtypes, which get every operation, each other gets a few.
_THOROUGH = ("float32", "float64", "int32", "int64", "uint8", "bool", "complex64")
_FEW = ("add", "multiply", "divide", "maximum", "less", "negative", "exp", "bitwise_right_shift")


class Case(NamedTuple):
    """Results share a plan to save compiling. If a provider declines them together, it is offered each alone."""

    name: str
    results: dict[str, Node]


def _one(name: str, result: Node) -> Case:
    return Case(name, {"the result": result})


def of_results(name: str, results: Sequence[Node]) -> Case:
    return Case(name, {f"result {n}": x for n, x in enumerate(results)}) if results[1:] else _one(name, results[0])


def _operations(dtype: DTypeName) -> Case:
    values = edges(dtype)
    x, y = given(np.repeat(values, len(values))), given(np.tile(values, len(values)))
    results = {}
    for op in [each for each in ops.ARITIES if dtype in _THOROUGH or each in _FEW]:
        # The planner never lets an integer meet a negative power.
        operands = (x, given(values_of(y) & 63)) if op == "pow" and kind_of(values.dtype) == "i" else (x, y, y)
        with contextlib.suppress(TypeError):
            node = apply(op, *operands[: ops.ARITIES[op]])
            if all(arg.op == ops.INPUT for arg in node.args) and (op != "complex" or dtype == "float64"):
                results[op] = node
    return Case(f"operations on {dtype}", results)


def _elementwise() -> Iterator[Case]:
    yield from map(_operations, ROWS)
    for source in ("float32", "int64"):
        x = given(edges(source))
        yield Case(f"casts from {source}", {name: graph.cast(x, DTYPES[name]) for name in ROWS if name != source})
    x = given(normal(1001) * 50)
    rounded = graph.cast(graph.cast(x, DTYPES["float16"]), FLOAT32)
    chain = {"rounding in a chain": apply("subtract", rounded, x), "where": graph.where(apply("less", x, 3), x, 0.5)}
    yield Case("chains", chain | {"positions": apply("add", graph.cast(x, INT32), graph.positions(1001, INT32))})

    def scaled(a: Node, b: Node) -> Node:
        return apply("subtract", apply("multiply", a, 2.5), b)

    yield _one("no axes", scaled(given(normal()), given(normal(seed=1))))
    yield _one("200,003 elements", scaled(given(normal(200_003)), given(normal(200_003, seed=1))))
    yield _one(
        "strides and offsets", scaled(scattered(normal(5, 6, 7)), viewed(given(normal(6, 8, 9)), np.s_[1:, 2:, 1:8]))
    )
    yield _one("broadcasting", scaled(given(normal(33, 1)), viewed(given(normal(93)), np.s_[::2])))
    table, keys = given(np.sort(normal(100).round(1))), given(normal(333).round(1))
    lookups = {"take": indexed.take(table, given(normal(333, dtype="int32") + 50))}
    yield Case(
        "lookups", lookups | {f"right={side}": ordering.searchsorted(table, keys, right=side) for side in (False, True)}
    )
    bits = apply("philox", graph.positions(1001, INT32), *(graph.constant(n, UINT64) for n in (2**63 + 5, 2**40 + 7)))
    yield Case("random numbers", {"philox": bits, "normal": apply("normal", bits)})


def _reductions() -> Iterator[Case]:
    def each_of(names: str, x: Node, axes: tuple[int, ...], ddof: float = 1) -> dict[str, Node]:
        return {name: reduce(name, x, axes, ddof=ddof * name.endswith("var")) for name in names.split()}

    ties = given(with_holes(normal(37, 301).round(1)))
    yield Case("moments of rows with NaN", each_of("sum mean var nanvar", ties, (1,)))
    yield Case("extremes of rows with NaN and ties", each_of("min max nanmin nanmax argmin argmax", ties, (1,)))
    yield Case("a small spread about 5000", each_of("sum mean var nanvar", given(normal(3001, 5) + 5000), (0,), 0))
    yield Case("300,001 tenths", each_of("sum", given(np.full((300_001, 2), 0.1, np.float32)), (0,)))
    yield Case("integers", each_of("sum prod max argmin", scattered(normal(7, 9, 11, dtype="int64") | 1), (0, 2)))
    yield Case("any and all", each_of("min max", given(normal(99, 3, dtype="bool")), (1,)))
    yield Case("float64", each_of("sum var prod", given(normal(5, 99, dtype="float64")), (1,), 2.5))
    x = scattered(normal(41, 43))
    norm = apply("sqrt", apply("add", reduce("sum", apply("multiply", x, given(normal(43))), (0, 1)), 1e4))
    yield _one("arithmetic before and after", norm)


def _rows() -> Iterator[Case]:
    x = scattered(with_holes(normal(300, 33) * 9))
    weights = apply("exp", apply("subtract", x, reduce("max", x, (1,), keepdims=True)))
    total = reduce("sum", weights, (1,), keepdims=True)
    yield Case("softmax", {"shares": apply("divide", weights, total), "totals": apply("log", total)})
    x = given(normal(70, 5, 3, 9, dtype="float64"))
    spread = apply("add", reduce("max", x, (2, 3), keepdims=True), reduce("mean", x, (2, 3), keepdims=True))
    yield _one("rows of two axes", apply("multiply", x, spread))


def _products_with_producers() -> Iterator[Case]:
    def steps(*shape: int, dtype: DTypeName) -> Node:
        return given(np.random.default_rng(0).integers(0, 256, shape).astype(dtype))

    weights = apply("multiply", graph.cast(steps(21, 7, dtype="int8"), DTYPES["float32"]), given(normal(7)))
    yield _one("int8 weights", apply("add", graph.matmul(scattered(normal(2, 3, 21)), weights), given(normal(7))))
    shifted = apply("bitwise_right_shift", steps(9, 3, 8, 1, dtype="uint8"), given(np.array([0, 4], "uint8")))
    fields = graph.cast(graph.reshape(apply("bitwise_and", shifted, 15), (9, 3, 16)), DTYPES["float16"])
    weights = apply("multiply", apply("subtract", fields, 8), given(normal(9, 3, 1, dtype="float16")))
    x = given(normal(1, 48, dtype="float16"))
    yield _one("4-bit weights in blocks", graph.matmul(x, graph.transpose(graph.reshape(weights, (9, 48)))))
    factors = steps(5, 19, dtype="uint8"), steps(19, 6, dtype="int8")
    yield _one("bytes summed in int32", graph.matmul(*(graph.cast(each, DTYPES["int32"]) for each in factors)))


def _products() -> Iterator[Case]:
    def product(m: int, k: int, n: int, dtype: DTypeName = "float32") -> Node:
        return graph.matmul(given(normal(m, k, dtype=dtype)), given(normal(k, n, dtype=dtype, seed=1)))

    yield _one("odd sizes", product(67, 129, 45))
    yield _one("one by one", product(1, 1, 1))
    yield _one("stacks that broadcast", graph.matmul(given(normal(2, 1, 3, 4)), given(normal(3, 4, 5))))
    yield _one("integers", product(9, 17, 5, "int32"))
    yield _one("float16", product(9, 301, 5, "float16"))
    yield _one("bfloat16", product(9, 301, 5, "bfloat16"))
    yield _one("float64", product(9, 17, 5, "float64"))
    yield _one("70,000 ones", graph.matmul(*(given(np.ones(shape), "float32") for shape in ((1, 70_000), (70_000, 1)))))
    p = graph.matmul(scattered(normal(3, 33, 35)), scattered(with_holes(normal(35, 37))))
    shifted = apply("multiply", apply("subtract", 10, p), given(normal(33, 1)))
    yield Case("a strided stack with an epilogue", {"p": p, "epilogue": apply("add", shifted, given(normal(37)))})
    yield from _products_with_producers()
    x, w = scattered(normal(2, 2, 3, 11, 13)), given(normal(2, 5, 3, 3, 2))
    convolved = convolution.convolve(x, w, [Window(2, 1, 1), Window(1, 2, 3, 2)], (6, 26))
    yield _one("uneven windows and a bias", apply("maximum", apply("add", convolved, given(normal(2, 5, 1, 1))), 0))
    x, w = given(normal(1, 1, 2, 7, 9, dtype="float64")), scattered(normal(1, 3, 2, 2, 3, dtype="float64"))
    yield _one("other windows", convolution.convolve(x, w, [Window(1, -1, 2, 3), Window(3, 0, 1)], (15, 3)))
    x, w = given(normal(2, 2, 3, 7, 9, dtype="float16")), given(normal(2, 9, 3, 3, 2, dtype="float16"))
    first = convolution.convolve(x, w, [Window(2, 1, 1), Window(1, 1, 2)], (4, 9))
    first = graph.reshape(apply("add", first, given(normal(2, 9, 1, 9, dtype="float16"))), (2, 1, 18, 4, 9))
    w = given(normal(1, 17, 18, 2, 3, dtype="float16"))
    yield _one("two layers, with channels last between", convolution.convolve(first, w, [Window(1, 1, 1)] * 2, (5, 9)))


def _composites() -> Iterator[Case]:
    def as_given(value: object) -> object:
        if isinstance(value, np.generic):
            return graph.constant(value, value.dtype)
        return given(value) if isinstance(value, np.ndarray) else value

    for composite in COMPOSITES.values():
        for name, arrays, keywords in composite.examples(normal):
            for how, leaf in LAYOUTS.items():
                results = composite(*map(leaf, arrays), **{key: as_given(value) for key, value in keywords.items()})
                yield of_results(name + how, results)


def _moves() -> Iterator[Case]:
    region = layout.strided((4, 5), (-22, 2), 78)
    yield _one(
        "a region of bytes",
        graph.assign(scattered(normal(9, 11, dtype="int8")), region, scattered(normal(4, 5, dtype="int8"))),
    )
    yield _one("strided parts", graph.concat([given(normal(5, 3)), scattered(normal(5, 7)), given(normal(5, 1))], 1))
    yield _one("bytes, on the first axis", graph.concat([given(normal(n, 3, 5, dtype="uint8")) for n in (3, 2)], 0))
    yield _one("long running sums", graph.scan("sum", given(normal(2, 50_001) + 1), 1))
    yield _one("running maxima down columns", graph.scan("max", scattered(with_holes(normal(33, 9))), 0))
    yield _one("running minima", graph.scan("min", given(normal(3, 9, 5)), 1))
    yield _one("running products of integers", graph.scan("prod", given(normal(3, 5, 19, dtype="int64") | 1), 2))
    addresses = given(normal(999, dtype="int32") + 50)
    values = scattered(normal(10, 10, dtype="int16")), addresses, given(normal(999, dtype="int16"))
    yield _one("repeated and stray addresses, set", indexed.put(*values, "set"))
    yield _one(
        "repeated and stray addresses, add", indexed.put(given(normal(100)), addresses, given(normal(999)), "add")
    )
    ties = with_holes(normal(5, 3001).round(1))
    yield _one("NaN and both zeros", ordering.sort(given(ties), 1))
    yield _one("ties, descending", ordering.argsort(scattered(ties[:, :99]), 1, descending=True))
    yield _one("the top five", Node(ops.SORT, (given(ties),), (5, 5), DTYPES["int64"], Sort("largest", True)))
    yield _one("a stack of integers", ordering.sort(given(normal(2, 3, 17, dtype="int32")), 2, descending=True))
    square = scattered(normal(5, 5, dtype="float64") + 9 * np.eye(5))
    yield _one("two operands", routines.linalg("solve", square, given(normal(5, 2, dtype="float64")))[0])
    yield _one("an inverse FFT", transforms.fft("irfft", given(normal(3, 9, dtype="complex64")), 1, 13, "forward"))
    yield _one("singular values", routines.linalg("svdvals", scattered(normal(2, 7, 5)))[0])
    yield _one("an FFT", transforms.fft("rfft", given(normal(3, 30)), 1, 32, "ortho"))
    windowed = graph.apply("multiply", given(normal(37, 5, dtype="complex64")), given(normal(37, 1)))
    yield _one("a fused FFT of columns", graph.apply("abs", transforms.fft("fft", windowed, 0, 37, "backward")))


def cases() -> Iterator[Case]:
    for some in (_elementwise, _reductions, _rows, _products, _composites, _moves):
        yield from some()
