"""Operations that run as one group, under a name. A provider has a kernel of that name, or gets the definition.

A composite is called with arrays by position. By keyword it takes numbers, which are 0-d nodes and may change from run
to run, and options, which are part of the plan. Its shape rule, definition and gradients are called in the same way.
Each module here is one composite, and `table.py` lists them.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from msgspec.structs import replace
from numpy.typing import NDArray

from vkfuse_plan import dtypes, graph, ops, plan
from vkfuse_plan.attributes import Output, Parameters
from vkfuse_plan.custom import ArrayType, Options
from vkfuse_plan.dtypes import DType
from vkfuse_plan.expressions.idioms import Context
from vkfuse_plan.expressions.terms import Term
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape

T = TypeVar("T")

FLOATS = (dtypes.FLOAT32, dtypes.FLOAT64)
_TYPE = operator.attrgetter("shape", "dtype")

# By an array's position or a number's keyword. What is left out has a gradient of zero.
Gradients: TypeAlias = dict[int | str, Term]
# A name, the arrays, and the keywords. A NumPy scalar is a number, and so is a 0-d array, which is read from memory.
Example: TypeAlias = tuple[str, Sequence[NDArray[Any]], Mapping[str, object]]
# `normal(*shape, dtype="float32")` gives seeded values.
Normal: TypeAlias = Callable[..., NDArray[Any]]


class Recogniser(NamedTuple):
    """`find(node, context)` gives a result of the composite with the elements of `node`, or None.

    It is asked about the nodes that apply one of `ends_in`, and have one of `FLOATS`, or a narrow float if it
    `takes_narrow`.
    """

    ends_in: Sequence[str]
    find: Callable[[Node, Context], Node | None]
    takes_narrow: bool = False


@dataclass(frozen=True, eq=False)
class Composite:
    name: str
    # The results' types, from those of the operands. It raises TypeError or ValueError for whatever the definition
    # or a kernel could not take. The daemon holds clients' plans to it, and to the annotations of its keywords.
    shape: Callable[..., Sequence[ArrayType]]
    # The results in primitives.
    define: Callable[..., Sequence[Node]] | None = None
    # For each result, `rule(grad, results, *arrays, **keywords)` on terms. If there are none, the definition is
    # differentiated.
    gradients: Sequence[Callable[..., Gradients]] = ()
    recogniser: Recogniser | None = None
    # For the conformance kit.
    examples: Callable[[Normal], Iterable[Example]] = lambda _: ()
    # For the oracle: the same in plainer primitives, if the definition's detours would make its bounds too wide.
    formula: Callable[..., Sequence[Node]] | None = None
    # The results of NumPy's arrays, where there is no definition in primitives.
    compute: Callable[..., Sequence[NDArray[Any]]] | None = None
    group: type[plan.BaseComposite] = plan.CompositeGroup

    def __call__(self, /, *arrays: Node, **keywords: Any) -> Sequence[Node]:
        args, numbers, options = arrays, [], []
        for name, value in keywords.items():
            if isinstance(value, Node):
                args += (value,)
                numbers.append(name)
            else:
                options.append((name, value))
        use, is_empty = _checked(self, tuple(numbers), tuple(options), *map(_TYPE, args))
        return use.defined(args) if is_empty else use.results(args)


class Use(Parameters, frozen=True):
    """The `attr` of a node that is output number `output` of a composite. Its `args` are the arrays, then `numbers`."""

    composite: Composite
    numbers: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]
    types: tuple[ArrayType, ...]
    output: int = 0

    def of_output(self, output: int) -> "Use":
        return self if output == self.output else replace(self, output=output)

    def results(self, args: tuple[Node, ...]) -> Sequence[Node]:
        if len(self.types) == 1:
            return [Node(ops.COMPOSITE, args, *self.types[0], self)]
        return together([Node(ops.COMPOSITE, args, *x, self.of_output(n)) for n, x in enumerate(self.types)])

    def bound(self, args: Sequence[T]) -> tuple[Sequence[T], dict[str, T]]:
        """The arrays, and the numbers by name."""
        count = len(args) - len(self.numbers)
        return args[:count], dict(zip(self.numbers, args[count:], strict=True))

    def defined(self, args: Sequence[Node]) -> list[Node]:
        return defined(self.composite.define, *self.bound(args), dict(self.options))


@functools.lru_cache(maxsize=1024)
def _checked(
    composite: Composite, names: tuple[str, ...], options: tuple[tuple[str, Any], ...], *operands: tuple[Shape, DType]
) -> tuple[Use, bool]:
    """The use, and whether it has an empty array, which no group may."""
    use = Use(composite, names, options, ())
    arrays, numbers = use.bound([ArrayType(*each) for each in operands])
    types = tuple(composite.shape(*arrays, **numbers, **dict(options)))
    return replace(use, types=types), any(0 in each.shape for each in (*arrays, *types))


@dataclass(frozen=True, eq=False)
class _PluginOperation(Composite):
    """Plans are cached by its name and `spelling`, which tells apart options that are equal, as 1, 1.0 and True are."""

    spelling: str = ""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _PluginOperation) and (self.name, self.spelling) == (other.name, other.spelling)

    def __hash__(self) -> int:
        return hash((self.name, self.spelling))


def plugin_use(
    name: str, options: Options, types: tuple[ArrayType, ...], gradients: Sequence[Callable[..., Gradients]] = ()
) -> Use:
    """Of an operation whose definition only the daemon has, and whose shape rule has given `types`."""
    composite = _PluginOperation(
        name, lambda *_, **__: types, gradients=gradients, group=plan.CustomGroup, spelling=repr(options)
    )
    return Use(composite, (), options, types)


def together(outputs: Sequence[Node]) -> list[Node]:
    """A result for each output that depends on all of them, so that whichever is read first, the group runs once."""
    args = tuple(outputs)
    return [Node(ops.OUTPUT, args, each.shape, each.dtype, Output(number)) for number, each in enumerate(args)]


def defined(
    define: Callable[..., Sequence[Node]] | None,
    arrays: Sequence[Node],
    numbers: Mapping[str, Node],
    options: Mapping[str, object],
) -> list[Node]:
    """The results in primitives, each of them a node of its own that can be stored."""
    assert define is not None
    results: list[Node] = []
    for node in define(*arrays, **numbers, **options):
        is_own = node.args and node.op != ops.VIEW and node not in (*arrays, *numbers.values(), *results)
        results.append(node if is_own else graph.copy(node))
    return results


def check_floats(name: str, dtype: DType, *operands: ArrayType | None) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{name}: computes in float32 or float64, not {dtype}")
    for each in operands:
        if each is not None and each.dtype != dtype:
            raise TypeError(f"{name}: takes {dtype} throughout, not {each.dtype}")
