"""Valid messages and plans of every kind, as plain msgpack trees, and ways to spoil them."""

import copy
import math

import msgpack
import numpy as np

import vkfuse as vf
from support.plans import lazy, plan_of
from support.quantised import shifted
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.composites import routines, transforms
from vkfuse_plan.composites.table import COMPOSITES
from vkfuse_plan.expressions import indexed, ordering
from vkfuse_plan.wire import greetings, messages

_WORDS = [
    list(dtypes.DTYPES), list(ops.COSTS), list(ops.REDUCERS), list(ops.FAULTS), list(routines.ROUTINES),
    ["set", "unique", "add"], ["ascending", "descending", "largest"], ["propagate", "omit", "pairwise"],
]  # fmt: skip
_EDGES = [0, 1, (1 << 31) - 1, 1 << 31, 1 << 32, 1 << 40, (1 << 63) - 1, (1 << 64) - 1, -(1 << 63)]
_SMALL = 1000
_TREE = [["container", "dict", 2, ["k", [1, "m"]], ""], ["array", "int8", [3, 0]], ["array", "float32", [4]]]

MESSAGES = [
    ["hello", greetings.PROTOCOL_VERSION, "auto", "auto"], ["status"], ["stop"], ["share", 3],
    [1, [["upload", 0, ["float32", 4], 0, bytes(16)], ["upload", 1, ["int8", 64], 16, [0, 48, None]]], True, False],
    [2, [["define", 0, b"plan"], ["run", 0, [0], [bytes(4)], [[1, 9]]], ["explain", 0]], False, True],
    [8, [["define", 0, b"plan", [[1, 0], [3, 1]], True], ["run", 0, [0], [], [[1, 9]], [4, 1], [0]]], True],
    [9, [["explain", 0, [0], [4], [0], [1]]], True],
    [3, [["read", 0, 0, 4], ["read", 0, 16, [0, 8, 3]], ["release", [0, 1]], ["bequeath", b"t"], ["sync"]], True],
    [4, [["lend", 0], ["redeem", b"t", 7, ["float32", 4]], ["forget", 0], ["report", True], ["stats"]], True],
    [5, [["publish", "a", [["array", "float32", [2, 2]]], [0], False, None], ["lookup", "a", None, [8]]], True],
    [6, [["publish", "b", _TREE, [None, 0], True, True], ["lookup", "b", 0, [8, 9]], ["published", 0]], True],
    [7, [["reclaim", "b", None, "0123456789abcdef", 1, 8], ["unpublish", "a"]], True],
    [10, [["read", 0, 0, 4], ["release", [0]], ["forget", 0]], True, False, 3],
    ["hello", greetings.PROTOCOL_VERSION, "auto", "auto", False, True], ["adopt"],
    [11, [["collect", [[0, [0, 16]], [1, [16, 8, 3]]]]], True],
]  # fmt: skip


def valid_plans():
    x, g, i = lazy(6, 4), lazy(6, 6), lazy(6, dtype=np.int32)
    written, filters = x.copy(), lazy(16, 16, 1, 1, dtype=np.float16)
    written[1:3, ::-2] = 5
    table, square, index, row = x.node, g.node, i.node, x[0].node
    graphs = [
        vf.where(x > 1, vf.sin(x), x[0]) + vf.eye(6, 4), (x * x).var(axis=1) + 1, vf.tanh(g @ x + x), written, i**i,
        vf.cov(x, weights=g[0], nan_policy="omit"), vf.image_normalize(x, gain=x[0, 0], gamma=2), vf.power_step(g, x),
        vf.explained_variance(x, g), graph.reduce("argmax", table, (0,), keepdims=False), graph.scan("sum", table, 1),
        graph.concat([table, square], 1), indexed.gather(table, [index]), indexed.gather(table, [index], check=False),
        indexed.scatter(table, [index], table, check=False),
        indexed.scatter(table, [index], row, add=True, check=False),
        ordering.sort(table, 0), indexed.topk(table, 2, 1)[1], ordering.searchsorted(row, square),
        vf.nn.softmax(x, 1), vf.nn.layer_norm(x, 4, x[0]) - x.argmax(1)[:, None].astype("float32"),
        vf.nn.relu(vf.nn.conv2d(x.reshape(2, 3, 4), g.reshape(3, 2, 2, 3), g[0, :3], (1, 2), 1)),
        vf.Operation("twice", lambda a, **_: a)(x.T, factor=2),
        routines.linalg("solve", square, table)[0], transforms.fft("rfft", table, 1, 4, "ortho"),
        vf.tanh(x[:2] @ shifted(vf, lazy(5, 2, dtype=np.uint8), x[:5, :2]).T),
        vf.nn.conv2d(vf.nn.conv2d(lazy(16, 2, 2, dtype=np.float16), filters), filters),
    ]  # fmt: skip
    if "unit_rows" in COMPOSITES:
        graphs += COMPOSITES["unit_rows"](table, eps=x[0, 0].node, gain=2.0)[:1]
    return [msgpack.unpackb(messages.encode(plan_of(each))) for each in graphs]


def _places(tree):
    for index, branch in enumerate(tree):
        yield tree, index
        if isinstance(branch, list):
            yield from _places(branch)


def mutated(tree, rng):
    """A copy with one value changed: in one place or, to keep more rules, wherever it stands."""
    tree = copy.deepcopy(tree)
    places = list(_places(tree))
    parent, index = rng.choice(places)
    old = parent[index]
    alike = [each[at] for each, at in places if type(each[at]) is type(old)]
    choices = [copy.deepcopy(rng.choice(alike)), rng.choice([None, "", -1, [], 1.5, math.nan, b"", True])]
    if isinstance(old, list):
        choices += [old[:-1], old + old[-1:], old[::-1], [1, *old], []]
    elif isinstance(old, str):
        choices += [rng.choice(words) for words in _WORDS if old in words for _ in range(6)]
    elif isinstance(old, int) and abs(old) < 1 << 62:
        choices += [old + 1, old - 1, -old, 0, old // 2, rng.choice(_EDGES)]
    new = parent[index] = rng.choice(choices)
    if not isinstance(old, list) and rng.random() < 0.5:
        for each, at in places:
            if type(each[at]) is type(old) and each[at] == old:
                each[at] = new
    return tree


def is_small(plan):
    """Whether a valid plan runs in no time."""
    shapes = [shape for call in plan.calls for _, shape in call.group.leaves()]
    return max([*map(math.prod, shapes), *(slot.size for slot in plan.slots)], default=0) <= _SMALL
