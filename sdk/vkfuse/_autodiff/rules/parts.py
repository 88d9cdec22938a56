"""Adding up a node's gradient from those of its uses.

A slice or a lookup reaches few elements. Giving each an array of zeros would make a loop over rows quadratic, so they
wait here as they are, and become one concatenation or one scatter.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.expressions import indexed
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout


class Region(NamedTuple):
    """`values` at the elements that `chosen` picks, each once and in ascending order."""

    chosen: Layout
    values: Node


class Scattered(NamedTuple):
    """`values` at flat addresses of their shape, which may repeat."""

    address: Node
    values: Node


Part: TypeAlias = Node | Region | Scattered


class _Band(NamedTuple):
    """A region that is a run of whole columns, if the array is seen as a matrix of some width."""

    start: int
    stop: int
    region: Region


def _add(first: Node, second: Node) -> Node:
    """In the working dtype: in float16, the gradient of a weight that a loop uses would stop growing at 2,048."""
    dtype = dtypes.working(first.dtype)
    return graph.apply("add", graph.cast(first, dtype), graph.cast(second, dtype))


def _as_band(region: Region, size: int) -> tuple[int, _Band] | None:
    """The width of that matrix, and the band."""
    shape, (strides,) = layout.collapse(region.chosen.shape, [region.chosen.strides])
    if strides[-1] <= 1:
        count, shape, strides = shape[-1], shape[:-1], strides[:-1]
    else:
        count = 1
    rows, width = (shape[0], strides[0]) if shape else (1, size)
    start = region.chosen.offset
    is_band = len(shape) <= 1 and rows * width == size and start + count <= width
    return (width, _Band(start, start + count, region)) if is_band else None


def _flat(nodes: list[Node]) -> Node:
    return nodes[0] if len(nodes) == 1 else graph.concat([graph.reshape(each, (each.size,)) for each in nodes], 0)


class Total:
    """The gradient of one node, so far."""

    __slots__ = ("_dense", "_dtype", "_news", "_regions", "_scattered", "_shape", "_size", "_zero")

    def __init__(self, node: Node) -> None:
        self._shape, self._dtype, self._size = node.shape, node.dtype, node.size
        self._dense: Node | None = None
        self._zero: Node | None = None
        self._regions: dict[Layout, Node] = {}
        self._scattered: list[Scattered] = []
        self._news: dict[Layout | int | None, Node] = {}

    def add(self, part: Part) -> None:
        if isinstance(part, Node):
            self._dense = self._news[None] = part if self._dense is None else _add(self._dense, part)
        elif isinstance(part, Region):
            chosen, values = part
            earlier = self._regions.get(chosen)
            self._regions[chosen] = self._news[chosen] = values if earlier is None else _add(earlier, values)
        else:
            self._news[len(self._scattered)] = part.values
            self._scattered.append(part)

    def take_news(self) -> Iterable[Node]:
        """The nodes that it has come to hold since this was last asked."""
        news, self._news = self._news, {}
        return news.values()

    def node(self) -> Node:
        total = self._dense
        if self._regions:
            total = functools.reduce(_add, self._filled() if total is None else [total, *self._filled()])
        total = total and graph.cast(total, self._dtype)
        if self._scattered:
            address = _flat([graph.cast(x.address, indexed.address_dtype(self._size)) for x in self._scattered])
            values = _flat([each.values for each in self._scattered])
            total = indexed.put(total or self._zeros(*self._shape), address, values, "add")
        assert total is not None
        return total

    def _zeros(self, *shape: int) -> Node:
        self._zero = self._zero or graph.constant(0, self._dtype)  # plans do not merge equal numbers
        return graph.broadcast_to(self._zero, shape)

    def _filled(self) -> list[Node]:
        """Whole arrays whose sum is that of the regions."""
        alone: list[Region] = []
        by_width: defaultdict[int, list[_Band]] = defaultdict(list)
        for chosen, values in self._regions.items():
            region = Region(chosen, graph.cast(values, self._dtype))
            if (found := _as_band(region, self._size)) is None:
                alone.append(region)
            else:
                by_width[found[0]].append(found[1])
        filled = []
        for width, bands in by_width.items():
            # As many layers as there are bands over any one column.
            layers: list[list[_Band]] = []
            for band in sorted(bands, key=lambda band: band.start):
                if (layer := next((each for each in layers if each[-1].stop <= band.start), None)) is None:
                    layers.append([band])
                else:
                    layer.append(band)
            alone += [layer[0].region for layer in layers if len(layer) == 1]
            filled += [self._joined(layer, width) for layer in layers if len(layer) > 1]
        return filled + [graph.assign(self._zeros(*self._shape), *region) for region in alone]

    def _joined(self, bands: list[_Band], width: int) -> Node:
        rows, columns, end = self._size // width, [], 0
        for start, stop, region in bands:
            columns += [self._zeros(rows, start - end), graph.reshape(region.values, (rows, stop - start))]
            end = stop
        return graph.reshape(graph.concat([*columns, self._zeros(rows, width - end)], 1), self._shape)
