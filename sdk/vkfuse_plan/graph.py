"""The lazy graph, and the constructors that check shapes and settle dtypes as each node is made.

A node that has elements never depends on one that has none: the constructors fold those cases into constants, so
plans and providers never meet an empty array.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias, final

import numpy as np
from msgspec import Struct, field

from vkfuse_plan import dtypes, layout, narrowing, ops
from vkfuse_plan.attributes import Assign, Attribute, Check, Concat, Reduction, Scan, Source
from vkfuse_plan.dtypes import DType, OperandType
from vkfuse_plan.layout import Layout, Shape
from vkfuse_plan.limits import MAX_GROUP_OPERANDS
from vkfuse_plan.symbols import Symbol

next_serial = itertools.count().__next__
_WEAK: dict[type, type] = {float: float, int: int}


class Node(Struct, eq=False, weakref=True):
    """One value: `op` applied to `args`. `attr` is whatever else the operation needs.

    A struct is made without running Python, and the garbage collector passes over one that holds only numbers.
    """

    op: str
    args: tuple["Node", ...]
    shape: Shape
    dtype: DType
    attr: Attribute = None
    # 0 until a plan computes the node. See vkfuse/_core/history.py.
    layers: int = 0
    # Rises as nodes are made. See vkfuse/_core/rounds.py.
    serial: int = field(default_factory=next_serial)

    __repr__ = object.__repr__  # a struct's would spell out the whole graph

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def become(self, op: str, args: tuple["Node", ...], attr: Attribute) -> None:
        """Swap in another way to get the same value. `peel` relies on the order of these stores."""
        self.attr = attr
        self.op = op
        self.args = args


class Unsized(Node):
    """A node whose shape is worked out when it is asked for, which may take long. See vkfuse/_core/selections.py."""

    def elementwise(self, op: str, args: tuple[Node, ...], dtype: DType) -> Node | None:
        """The result of an operation that it is among the `args` of, unless that needs its shape."""
        raise NotImplementedError


class Tracer(Protocol):
    def require(self, holds: Callable[..., bool], given: Sequence[Any]) -> bool: ...


@final
class Unknown(Source):
    """The `attr` of an input that a traced function is given: value `number` of each later call.

    A weak one stands for a Python float. It is an operand itself, and becomes a scalar of whatever dtype it meets.
    """

    __slots__ = ("is_scalar", "is_weak", "number", "reveal", "tracer")

    def __init__(self, tracer: Tracer, number: int, *, is_weak: bool = False, is_scalar: bool = False) -> None:
        self.tracer = tracer
        self.number = number
        self.is_weak = is_weak
        self.is_scalar = is_scalar or is_weak
        # For an array that the function has captured: gives the resident node, if the function reads its values.
        self.reveal: Callable[[], Node] | None = None


Number: TypeAlias = bool | int | float | complex
Operand: TypeAlias = Node | Number | Unknown


def toposort(roots: Iterable[Node]) -> list[Node]:
    """Every node under `roots`, each after its arguments."""
    done: dict[Node, None] = {}
    for root in roots:
        stack = [root]
        while stack:
            node = stack[-1]
            for arg in node.args:
                if arg not in done:
                    if arg.args:
                        stack.append(arg)
                        break
                    done[arg] = None
            else:
                done[stack.pop()] = None
    return list(done)


def constant(value: Any, dtype: DType) -> Node:
    if (kind := type(value)) is not float and kind is not int:
        value = value.as_scalar(dtype) if issubclass(kind, Symbol) else value
        if type(value) is Unknown:
            return Node(ops.INPUT, (), (), dtype, Unknown(value.tracer, value.number, is_scalar=True))
    return Node(ops.CONSTANT, (), (), dtype, dtype.type(value))


def full(shape: Shape, value: Any, dtype: DType) -> Node:
    return copy(broadcast_to(constant(value, dtype), shape))


def positions(n: int, dtype: DType = dtypes.INT64) -> Node:
    return Node(ops.POSITION, (), (n,), dtype)


def copy(node: Node) -> Node:
    return Node(ops.CAST, (node,), node.shape, node.dtype)


def cast(operand: Operand, dtype: DType) -> Node:
    if not isinstance(operand, Node):
        return constant(operand, dtype)
    if operand.dtype == dtype:
        return operand
    if type(operand.attr) is Unknown and operand.attr.is_weak:
        return constant(operand.attr, dtype)
    if type(operand) is Node:
        return Node(ops.CAST, (operand,), operand.shape, dtype)
    return _elementwise(ops.CAST, (operand,), dtype)


def type_of(operand: Operand) -> OperandType:
    if isinstance(operand, Node):
        return operand.dtype
    if (kind := type(operand)) is float or kind is int:
        return kind
    if isinstance(operand, Unknown):
        return float
    if isinstance(operand, Symbol):  # a length that a definition computes with
        return int
    return dtypes.BOOL if isinstance(operand, bool) else type(operand)


def common_shape(name: str, args: Sequence[Node]) -> Shape:
    shape = args[0].shape
    for arg in args:
        if not shape:
            shape = arg.shape
        elif arg.shape != shape and arg.shape:
            wider = layout.broadcast_shapes(shape, arg.shape)
            if wider is None:
                shapes = " ".join(str(each.shape) for each in args)
                raise ValueError(f"{name}: operands could not be broadcast together with shapes {shapes}")
            shape = wider
    return shape


def _elementwise(op: str, args: tuple[Node, ...], dtype: DType) -> Node:
    for arg in args:
        if type(arg) is not Node and isinstance(arg, Unsized) and (result := arg.elementwise(op, args, dtype)):
            return result
    return Node(op, args, common_shape(op, args), dtype)


def _may_narrow(name: str, operands: Sequence[Operand]) -> bool:
    """Whether float32 will do for an operation on Python's numbers and small integers."""
    if all(isinstance(each, Node) for each in operands):
        return True
    known = [each.dtype if isinstance(each, Node) else each for each in operands]
    return require(narrowing.suffices, name, *known)


def require(holds: Callable[..., bool], *values: Any) -> bool:
    """`holds(*values)`. With live floats among them, `jit` asks at each call and keeps a trace for each answer."""
    for each in values:
        if type(each) is Unknown:
            return each.tracer.require(holds, values)
    return holds(*values)


def apply(name: str, *operands: Operand) -> Node:
    """A row of `ops.UFUNCS` or `ops.FUNCTIONS` on `operands`, with NumPy's promotion and broadcasting."""
    types, numpys = ops.signatures(name, *map(type_of, operands))
    if numpys is not None and dtypes.follows_numpy.get():
        types = numpys
    elif numpys is not None and not _may_narrow(name, operands):
        types = tuple([dtypes.WIDENED.get(each, each) for each in types])
    return _elementwise(name, tuple(map(cast, operands, types)), types[-1])


def apply_to_one(name: str, x: Operand) -> Node:
    """`apply`, sooner for a node that needs no cast."""
    if type(x) is Node and (result := ops.uncast_result(name, x.dtype)) is not None:
        return Node(name, (x,), x.shape, result)
    return apply(name, x)


def apply_to_two(name: str, a: Operand, b: Operand) -> Node:
    """`apply`, sooner for nodes that need no cast, and for such a node beside a Python float or int."""
    if type(a) is Node:
        if type(b) is Node:
            if (result := ops.uncast_result(name, a.dtype, b.dtype)) is not None:
                shape = b.shape if not a.shape else a.shape if b.shape in (a.shape, ()) else common_shape(name, (a, b))
                return Node(name, (a, b), shape, result)
        elif (weak := _WEAK.get(type(b))) and (result := ops.uncast_result(name, a.dtype, weak)) is not None:
            return Node(name, (a, Node(ops.CONSTANT, (), (), a.dtype, a.dtype.type(b))), a.shape, result)
    elif type(b) is Node:
        weak = _WEAK.get(type(a))
        if weak and (result := ops.uncast_result(name, weak, b.dtype)) is not None:
            return Node(name, (Node(ops.CONSTANT, (), (), b.dtype, b.dtype.type(a)), b), b.shape, result)
    return apply(name, a, b)


def where(condition: Operand, chosen: Operand, otherwise: Operand) -> Node:
    dtype, numpys = dtypes.promotions(type_of(chosen), type_of(otherwise))
    if numpys is not dtype and (dtypes.follows_numpy.get() or not _may_narrow(ops.WHERE, (chosen, otherwise))):
        dtype = numpys
    args = (cast(condition, dtypes.BOOL), cast(chosen, dtype), cast(otherwise, dtype))
    return _elementwise(ops.WHERE, args, dtype)


def peel(node: Node) -> tuple[Node, Layout]:
    """The node that `node` is a view of (itself, if it is none), and the map into it."""
    args, attr = node.args, node.attr  # another thread may be evaluating the view
    return (args[0], attr) if type(attr) is Layout else (node, layout.dense(node.shape))


def view(node: Node, chosen: Layout) -> Node:
    """The elements of `node` that `chosen` picks. Views of views collapse into one."""
    args, inner = node.args, node.attr  # as in `peel`
    if type(inner) is Layout:
        composed = layout.compose(chosen, inner)
        node, chosen = (copy(node), chosen) if composed is None else (args[0], composed)
    if (shape := chosen.shape) == node.shape and chosen == layout.dense(shape):
        return node
    return Node(ops.VIEW, (node,), shape, node.dtype, chosen)


def reshape(node: Node, shape: Shape) -> Node:
    return view(node, layout.dense(shape))


def transpose(node: Node) -> Node:
    """The last two axes swapped."""
    rank = len(node.shape)
    return view(node, layout.permuted(layout.dense(node.shape), [*range(rank - 2), rank - 1, rank - 2]))


def move_axis(node: Node, source: int, target: int) -> Node:
    order = [axis for axis in range(len(node.shape)) if axis != source]
    order.insert(target, source)
    return view(node, layout.permuted(layout.dense(node.shape), order))


def broadcast_to(node: Node, shape: Shape) -> Node:
    if layout.broadcast_shapes(node.shape, shape) != shape:
        raise ValueError(f"could not broadcast an array of shape {node.shape} to shape {shape}")
    return view(node, layout.broadcast(layout.dense(node.shape), shape))


def reduce(name: str, node: Node, axes: tuple[int, ...], *, keepdims: bool = False, ddof: float = 0.0) -> Node:
    """Reduce `node` over the ascending `axes`. Over no elements a sum is 0, a product 1 and anything else NaN."""
    shape, gives_index = layout.kept(node.shape, axes, keepdims=keepdims), ops.REDUCERS[name].gives_index
    dtype = dtypes.INT64 if gives_index else node.dtype
    if 0 in node.shape:
        return full(shape, 0 if 0 in shape else {"sum": 0, "prod": 1}.get(name, np.nan), dtype)
    reduction, wide = Reduction(axes, float(ddof)), dtypes.working(node.dtype)
    if wide == node.dtype:
        return Node(name, (node,), shape, dtype, reduction)
    return cast(Node(name, (cast(node, wide),), shape, dtypes.working(dtype), reduction), dtype)


def scan(name: str, node: Node, axis: int) -> Node:
    """The running values of a reduction in `ops.SCANS` along `axis`, each with its own element in it."""
    if 0 in node.shape or node.shape[axis] == 1:
        return copy(node)
    wide = cast(node, dtypes.working(node.dtype))
    return cast(Node(ops.SCAN, (wide,), node.shape, wide.dtype, Scan(name, axis)), node.dtype)


def concat(nodes: Sequence[Node], axis: int) -> Node:
    """Nodes of one dtype, whose shapes differ only along `axis`, end to end. Too many for one group make a tree."""
    first, most = nodes[0], MAX_GROUP_OPERANDS - 1
    parts = [node for node in nodes if node.shape[axis]]
    lengths = list(first.shape)
    lengths[axis] = sum([node.shape[axis] for node in parts])
    shape = tuple(lengths)
    if 0 in shape:
        return full(shape, 0, first.dtype)
    if len(parts) == 1:
        return copy(parts[0])
    if len(parts) > most:
        return concat([concat(parts[start : start + most], axis) for start in range(0, len(parts), most)], axis)
    return Node(ops.CONCAT, tuple(parts), shape, first.dtype, Concat(axis))


def matmul(a: Node, b: Node) -> Node:
    """The product of stacks of matrices that share a dtype and whose shapes are known to fit."""
    batch = () if len(a.shape) == 2 == len(b.shape) else layout.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    assert batch is not None
    shape = (*batch, a.shape[-2], b.shape[-1])
    if 0 in a.shape or 0 in b.shape:
        return full(shape, 0, a.dtype)
    if batch:
        a, b = broadcast_to(a, batch + a.shape[-2:]), broadcast_to(b, batch + b.shape[-2:])
    return Node(ops.MATMUL, (a, b), shape, a.dtype)


def assign(base: Node, region: Layout, values: Node) -> Node:
    """`base` with `values`, of the region's shape, in place of the elements that `region` picks."""
    shape, strides, offset = region
    if 0 in shape:
        return base
    if math.prod(shape) == math.prod(base.shape) and region == layout.dense(shape):
        return reshape(values, base.shape)
    return Node(ops.ASSIGN, (base, values), base.shape, base.dtype, Assign(strides, offset))


WRITES = frozenset({ops.ASSIGN, ops.SCATTER})


def written(node: Node) -> Node | None:
    """The array that an assignment or a scatter writes into, whatever shape it sees that in."""
    if node.op not in WRITES:
        return None
    base, seen_as = peel(node.args[0 if node.op == ops.ASSIGN else 2])
    return base if base.size == node.size and seen_as == layout.dense(node.shape) else None


def check(faulty: Node, fault: str, found: Node | None = None, size: int = 0) -> Node:
    """False, or a failure with `ops.FAULTS[fault]` if the 0-d `faulty` is true. `found` is a 0-d integer."""
    args = (faulty,) if found is None else (faulty, found)
    return announced(Node(ops.CHECK, args, (), dtypes.BOOL, Check(fault, size)))


def after(passed: Node, node: Node) -> Node:
    """`node`, which fails when it is read if the check `passed` does."""
    return where(passed, constant(0, node.dtype), node)


def checked(node: Node, faulty: Node, fault: str) -> Node:
    """`node`, which fails with `ops.FAULTS[fault]` when it is read if any element of `faulty` is true."""
    if faulty.size == 0:
        return node
    return after(check(reduce("max", faulty, tuple(range(len(faulty.shape)))), fault), node)


# Is told of each new node whose values can raise an error: a check, or a decomposition.
fallible_listener: ContextVar[Callable[[Node], None] | None] = ContextVar("fallible_listener", default=None)


def announced(node: Node) -> Node:
    if (hear := fallible_listener.get()) is not None:
        hear(node)
    return node
