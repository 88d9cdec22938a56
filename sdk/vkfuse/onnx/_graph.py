"""A model as it is run. Its values have numbers, called slots, which are unique across all of its graphs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from vkfuse.onnx._operators.declared import Declared
from vkfuse.onnx._operators.host import Host
from vkfuse.onnx._operators.signatures import Place

Slot: TypeAlias = int
# The slot of an input or output that is left out.
ABSENT = -1


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """One node."""

    label: str
    operator: str
    function: Callable[..., Any]
    inputs: tuple[Slot, ...]
    places: tuple[Place, ...]
    outputs: tuple[Slot, ...]
    attributes: Mapping[str, Any]
    graphs: Mapping[str, "Graph"]
    # The same operator in NumPy, for when all inputs are on the host.
    on_host: Callable[..., Any] | None

    def reads(self) -> Iterator[Slot]:
        yield from self.inputs
        for graph in self.graphs.values():
            yield from graph.captured


class Graph(NamedTuple):
    inputs: tuple[Slot, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Slot, ...]
    declared: tuple[Declared, ...]
    # What it reads of the graphs around it.
    captured: tuple[Slot, ...] = ()


class Imported(NamedTuple):
    # For each request.
    graph: Graph
    # From the weights in the file to those that requests need.
    once: Graph
    # The constants. The large ones are numbers among the weights in the file.
    small: dict[Slot, Host]
    large: dict[Slot, int]
    # For the inputs that have an initializer, the slot of that.
    defaults: dict[str, Slot]
    needed_on_host: set[Slot]
