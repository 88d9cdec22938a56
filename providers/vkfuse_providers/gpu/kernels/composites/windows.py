"""The dispatch of a window's sum or rank: see sliding.glsl. Sizes are parameters, unless the window is a network's."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import vkfuse_shaders
from vkfuse_plan import attributes, graph, ops, plan
from vkfuse_plan.composites.windows import HIGHEST, NEGLIGIBLE, PAIRINGS, schedule
from vkfuse_plan.dtypes import DTYPES, ROWS, DTypeName
from vkfuse_plan.expressions.borders import Folding
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import Access, Geometry, Mode, as_words, least
from vkfuse_providers.gpu.codegen.handwritten import typed_number
from vkfuse_providers.gpu.codegen.program import MAX_INDEX, Compute, Program, Slots
from vkfuse_providers.gpu.codegen.shader import REALS, Source
from vkfuse_providers.gpu.kernels.elementwise import in_order
from vkfuse_providers.selection import network
from vkfuse_providers.spec import Declined

# The registers of a network's keys: in all, and if a thread is to take four windows.
_MAX_NETWORK_WORDS, _MAX_SHARED_NETWORK_WORDS = 128, 64
# A larger one takes seconds to compile, which only a large image with keys of a whole word repays.
_MAX_LARGE_NETWORK_WORDS, _LARGE_IMAGE = 176, 1 << 24
# Threads side by side along the depth. The others of a workgroup follow the line, and find its elements in the cache.
_STRIP = 32
# Threads hold many registers, so small workgroups fill a processor better.
_MAX_THREADS = 128
# So many terms take as long as a byte of memory traffic.
_TERMS_PER_BYTE = 2


class _Patch(NamedTuple):
    """As in sliding.glsl."""

    run: int
    width: int
    step: int
    held: int
    branches: bool = True


class _Filter:
    """What the two kernels share."""

    def __init__(self, program: Program, group: plan.CompositeGroup) -> None:
        _, (x, *table), self.numbers, options, (result,) = group.signature()
        self.program, self.shape, self.dtype = program, x.shape, result.dtype
        self.options: dict[str, Any] = dict(options)
        self.size: Shape = self.options.get("size") or table[0].shape
        self.axes = [axis for axis, n in enumerate(self.size) if n > 1] or [len(x.shape) - 1]
        self.length, self.depth = x.shape[self.axes[-1]], math.prod(x.shape[self.axes[-1] + 1 :])
        self.taps, self.lines = self.size[self.axes[-1]], math.prod(self.size[: self.axes[-1]])
        self.image, *rest = (in_order(program, each, range(len(x.shape))) for each in (x, *table))
        self.table, self.has_table = rest[0] if rest else self.image, bool(rest)

    def sliding(self, is_wide: bool, sides: int = 1) -> _Patch:
        """A value that `is_wide` takes two registers. Pairs of taps slide from two `sides`."""
        width = 4 if self.depth % 4 == 0 and self.image.offset % 4 == 0 else 1
        run, step = (8, 4) if width == 1 else (4, 2 if is_wide else 4)
        return _Patch(run, width, step, sides * (run + step - 1))

    def start(self, patch: _Patch, output: int) -> Source:
        """Narrow results that do not come in whole words go to scratch as words, which is quicker than atomics."""
        in_quads = patch.width == 4 or (patch.run % 4 == 0 and self.depth == 1 and self.length % 4 == 0)
        self.patch, self.output = patch, output
        self.target: tuple[int, DTypeName] = output, self.dtype
        if ROWS[self.dtype].itemsize < 4 and not in_quads:
            self.target = self.program.new_slot(4 * math.prod(self.shape)), "uint32"
        loads = [self.image, self.table, *(each for each in self.numbers.values() if isinstance(each, plan.Load))]
        self.source = Source(self.program, [(each.operand, each.dtype) for each in loads], [self.target])
        self.source.access(Access(self.image.offset, (0,)))
        self.source.access(Access(self.table.offset, (0,)))
        return self.source

    def _axis(self, axis: int) -> str:
        n, folding = self.shape[axis], Folding.of(self.options["border"], self.shape[axis])
        words = (n, math.prod(self.shape[axis + 1 :]), self.size[axis], self.options["before"][axis], *folding)
        return f"axis_of({', '.join(self.source.number(as_words(*words[at : at + 2])) for at in range(0, 8, 2))})"

    def holes(self) -> dict[str, str]:
        name, axes = self.source.name, ", ".join(map(self._axis, self.axes))
        names = {"image": name(self.image.operand), "result": name(self.target[0])}
        sliding = vkfuse_shaders.source("sliding.glsl", axes=axes, axis_count=f"{len(self.axes)}u", **names)
        return {"sliding": sliding, "table": name(self.table.operand)}

    def dispatch(self, text: str, constants: Sequence[int], word: int, passes: int, compute: Compute) -> None:
        """`word` is the kernel's own parameter, and `passes` how often it goes through a window."""
        program, (run, width, step, held, branches), count = self.program, self.patch, math.prod(self.shape)
        rounds, most = passes * (self.lines * (self.taps // step + 3) + 2), program.machine.cores.max_loop_rounds
        if most is not None and rounds > most:
            raise Declined(f"its window takes loops of over {most} rounds, which this driver would cut short")
        across, rows, runs = self.depth // width, math.prod(self.shape[: self.axes[-1]]), -(-self.length // run)
        strip = least(across, _STRIP)
        strips = -(-across // strip)
        if (thread_count := rows * strips * runs * strip) > MAX_INDEX:
            raise Declined(f"it needs more than {MAX_INDEX} threads: split the image to stay on the GPU")
        is_far = any(self.size[axis] > self.shape[axis] for axis in self.axes)
        geometry = Geometry([(1,)], self.source.accesses)
        words = [self.depth, strip, strips, runs, rows, self.lines, self.options["border"] == "constant", word]
        threads = min(program.threads, _MAX_THREADS)
        self.source.dispatch(
            text,
            (*geometry.constants([Mode.SPLAT] * 2), run, width, step, is_far, held, branches, *constants),
            geometry.words(words),
            -(-thread_count // threads),
            count * (8 + passes * self.lines * self.taps // _TERMS_PER_BYTE),
            threads=threads,
            holds_parameters=True,
        )
        if (slot := self.target[0]) != self.output:
            stored = Node(ops.INPUT, (), self.shape, DTYPES["uint32"], attributes.Input(slot))
            compute(program, [(graph.cast(stored, DTYPES[self.dtype]), self.output)])


def _cast(value: str, given: DTypeName, wanted: DTypeName) -> str:
    return operations.apply(ops.CAST, wanted, [(value, given)])


def _sum(own: _Filter, output: int, compute: Compute) -> None:
    working, order = own.table.dtype, own.options["order"]
    source = own.start(own.sliding(working == "float64", 1 + (order in PAIRINGS)), output)
    first, later = schedule(order, own.taps)
    numbers = {name: typed_number(source, step)[1] for name, step in own.numbers.items()}
    result = _cast("sum", working, own.dtype)
    text = REALS[working].source(
        "window_sum.comp",
        as_value=_cast(operations.from_bits(own.image.dtype, "bits"), own.image.dtype, working),
        as_weight=operations.from_bits(working, "bits"),
        as_result=operations.to_bits(own.dtype, result),
        schedule=source.number(as_words(own.taps if first is None else first, later)),
        negligible=repr(NEGLIGIBLE),
        divides=int("divisor" in numbers),
        **{"divisor": ""} | numbers | own.holes(),
    )
    word = (order == "sparse") | (order == "antisymmetric") << 31
    own.dispatch(text, [order in PAIRINGS], word, 2, compute)


def _rank(own: _Filter, output: int, compute: Compute) -> None:
    row, rank, count, steps = ROWS[own.dtype], own.options["rank"], own.lines * own.taps, ""
    key_bits, words = 1 if row.kind == "b" else 8 * row.itemsize, count * -(-row.itemsize // 4)
    fits = words <= _MAX_NETWORK_WORDS or (
        words <= _MAX_LARGE_NETWORK_WORDS and key_bits == 32 and math.prod(own.shape) >= _LARGE_IMAGE
    )
    method = "EXTREME" if rank in (0, HIGHEST) else "NETWORK" if fits else "BITS"
    patch, sizes = own.sliding(key_bits == 64), {"lines": "", "taps": ""}
    if method == "NETWORK":
        run = 4 if words <= _MAX_SHARED_NETWORK_WORDS else 1
        # Without branches, each column is folded once for all the lines.
        patch = _Patch(run, 1, own.taps, run + own.taps - 1, branches=False)
        sizes = {"lines": f"{own.lines}u", "taps": f"{own.taps}u"}
        comparisons, place = network(count, rank, own.lines)
        steps = " ".join([*(f"ORDER({each.low}, {each.high})" for each in comparisons), f"found[n] = keys[{place}];"])
    source = own.start(patch, output)
    text = vkfuse_shaders.source(
        "window_rank.comp",
        method=method,
        network=steps,
        key_bits=key_bits,
        is_floating=int(row.kind == "f"),
        is_signed=int(row.kind == "i"),
        has_footprint=int(own.has_table),
        outside=operations.to_bits(own.dtype, typed_number(source, own.numbers["outside"])[1]),
        **sizes | own.holes(),
    )
    own.dispatch(text, [], rank, {"EXTREME": 1, "NETWORK": 8, "BITS": key_bits}[method], compute)


def takes(program: Program, group: plan.CompositeGroup) -> bool:
    return True


def emit(program: Program, group: plan.CompositeGroup, outputs: Slots, compute: Compute) -> None:
    (_sum if group.name == "window_sum" else _rank)(_Filter(program, group), outputs[0], compute)
