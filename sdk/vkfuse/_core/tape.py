"""What a call of `grad` must know beyond the lazy graph, which is itself the record of the forward pass.

A tape holds the graphs that evaluated nodes have dropped, and the nodes that have a rule of their own. Open tapes are
global, since any thread may evaluate a node or work for a function that is being differentiated.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from vkfuse._client.lease import Handle
from vkfuse_plan import graph, ops
from vkfuse_plan.attributes import Attribute
from vkfuse_plan.composites import Use
from vkfuse_plan.dtypes import kind_of
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout

Rule: TypeAlias = Callable[..., Sequence[Node | None]]
# For one of a composite's several results: which it is, and all the outputs.
Siblings: TypeAlias = tuple[Use, tuple[Node, ...]]

# The operation of an origin whose `attr` is its rule.
OWN_RULE = "own_rule"


class Origin(NamedTuple):
    """How a node was made, as far as its gradient goes."""

    op: str
    args: tuple[Node, ...]
    attr: Attribute | Rule | Siblings = None


class _Identity(Node):
    """A copy that exists only to be told from its argument. `without_identities` takes it out again."""


class Tape:
    def __init__(self) -> None:
        self.variables: list[Node] = []
        # Weak, so that what the result will not depend on is freed as it is without a tape.
        self.origins: WeakKeyDictionary[Node, Origin] = WeakKeyDictionary()
        self._known: WeakKeyDictionary[Node, bool] = WeakKeyDictionary()

    def variable(self, node: Node) -> Node:
        """`node` as something new, so that other uses of the same array do not count."""
        variable, shielded = marked(node, Origin(ops.CAST, (node,)))
        self.variables.append(variable)
        self._known[variable] = True
        return shielded

    def origin(self, node: Node) -> Origin:
        return self.origins.get(node) or Origin(node.op, node.args, node.attr)

    def follows(self, node: Node) -> bool:
        """Whether a change of the variables can change `node` smoothly."""
        walk(node, self._known, self.origin)
        return self._known[node]


tapes: list[Tape] = []
# Whether one of them is this thread's.
is_differentiating: ContextVar[bool] = ContextVar("is_differentiating", default=False)


@contextlib.contextmanager
def recording(tape: Tape) -> Iterator[None]:
    token = is_differentiating.set(True)
    try:
        tapes.append(tape)
        yield
    finally:
        tapes.remove(tape)
        is_differentiating.reset(token)


def walk(
    root: Node, known: MutableMapping[Node, bool], origin_of: Callable[[Node], Origin]
) -> list[tuple[Node, Origin]]:
    """Extends `known`, which says who follows the variables. Returns the new followers, each after its arguments."""
    found = []
    stack: list[tuple[Node, Origin | None]] = [(root, None)]
    while stack:
        node, origin = stack.pop()
        if origin is not None:
            known[node] = follows = any(map(known.__getitem__, origin.args))
            if follows:
                found.append((node, origin))
        elif node not in known:
            if kind_of(node.dtype) in "fc":
                stack.append((node, origin := origin_of(node)))
                stack += [(arg, None) for arg in reversed(origin.args)]
            else:
                known[node] = False
    return found


def is_followed(node: Node) -> bool:
    """Whether a gradient may be asked through `node`."""
    return any(tape.follows(node) for tape in tapes.copy())


def keep(node: Node) -> None:
    """Call this before an evaluated node drops its graph."""
    for tape in tapes.copy():
        if tape.follows(node):
            tape.origins[node] = tape.origin(node)


def marked(node: Node, origin: Origin) -> tuple[Node, Node]:
    """A new node with the value of `node` and this origin, and the node to build on.

    They differ because `indexed.put` looks through one copy. A resident array needs none, only a second name.
    """
    if type(handle := node.attr) is Handle and handle.values is None:
        mark = shielded = Node(ops.INPUT, (), node.shape, node.dtype, handle)
    else:
        mark = _Identity(ops.CAST, (node,), node.shape, node.dtype)
        shielded = _Identity(ops.CAST, (mark,), node.shape, node.dtype)
    for tape in tapes.copy():
        tape.origins[mark] = origin
    return mark, shielded


def with_gradient(result: Node, inputs: Sequence[Node], rule: Rule) -> Node:
    """`result`, whose gradient is `rule(grad, out, *inputs)` and not that of its own graph.

    The rule gives a node of each input's shape and dtype, or None for zero. It is differentiated in turn for second
    derivatives, through `grad`, `out` and `inputs`. No gradient reaches what `result` reads besides `inputs`.
    """
    return marked(result, Origin(OWN_RULE, tuple(inputs), rule))[1] if tapes and result.size else result


def held(node: Node) -> Node:
    """`node` as a constant to every gradient."""
    return marked(node, Origin(ops.CONSTANT, ()))[1] if tapes and node.size else node


def _is_needed(identity: Node, source: Node) -> bool:
    """One that stands on another which stays has to go on shielding it."""
    return type(source) is _Identity or is_followed(identity) or is_followed(source)


def without_identities(roots: Iterable[Node], older: Iterable[Node], sources: Mapping[Node, Node]) -> dict[Node, Node]:
    """Rewires the graph between `roots` and `older` past the identities that no open tape needs.

    Left in, each would be a copy in front of a product, and would hide a pattern. `sources` has the node that each
    variable was made from: a second name for an array would keep a plan from writing over it. Returns what stands for
    which node.
    """
    names = [(name, node) for name, node in sources.items() if type(name.attr) is Handle and name.attr is node.attr]
    replaced = {name: node for name, node in names if not (tapes and _is_needed(name, node))}
    seen = set(older)
    stack = [(root, False) for root in roots]
    while stack:
        node, is_ready = stack.pop()
        args = node.args
        if not is_ready:
            if args and node not in seen:
                seen.add(node)
                stack.append((node, True))
                stack += [(arg, False) for arg in args]
        elif type(node) is _Identity and args and not (tapes and _is_needed(node, replaced.get(args[0], args[0]))):
            replaced[node] = replaced.get(args[0], args[0])
        elif not replaced.keys().isdisjoint(args):
            if type(node.attr) is Layout:  # views of views have to collapse
                replaced[node] = graph.view(replaced[args[0]], node.attr)
            else:
                node.args = tuple([replaced.get(arg, arg) for arg in args])
    return replaced
