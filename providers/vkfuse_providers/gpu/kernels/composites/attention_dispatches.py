"""What the attention kernels have in common: their operands as attention.glsl reaches them, and a dispatch of one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

import vkfuse_shaders
from vkfuse_plan import layout, ops, plan
from vkfuse_plan.composites.attention import axes_of_result, parted
from vkfuse_plan.dtypes import DTypeName
from vkfuse_plan.expressions.attention import Zeroed
from vkfuse_plan.layout import Shape
from vkfuse_plan.symbols import opaque
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import Access, Geometry, Mode, as_words, is_aligned, times
from vkfuse_providers.gpu.codegen.handwritten import typed_number
from vkfuse_providers.gpu.codegen.program import Program
from vkfuse_providers.gpu.codegen.shader import Source

_ROUNDERS = {"float32": "float", "float16": "plainly_round_f16", "bfloat16": "round_bf16"}


@dataclass(frozen=True)
class Operands:
    """Every load has strides for `batch`, then `rows`, then its columns."""

    batch: Shape
    # The queries that read the same keys and values.
    rows: Shape
    count: int
    width: int
    columns: int
    query: plan.Load
    key: plan.Load
    value: plan.Load
    out: plan.Load
    masks: Sequence[plan.Load]
    bounds: Sequence[plan.Load]
    numbers: dict[str, plan.Number]
    zeroed: Zeroed
    steps: DTypeName
    # For each bound, the outermost key on its side whose value is not finite. With these, hidden blocks are skipped.
    outermost: Sequence[plan.Load] = ()
    chunk: int = 0
    chunks: int = 1

    @classmethod
    def of(cls, group: plan.CompositeGroup, output: int) -> "Operands":
        _, arrays, numbers, options, (result,) = group.signature()
        query, key, value, *others = (each.load for each in arrays)
        (*batch, length, width), (*_, count, columns) = arrays[0].shape, arrays[2].shape
        settings: dict[str, Any] = dict(options)
        order, strides = axes_of_result(len(result.shape), settings["head_axes"]), layout.dense(result.shape).strides
        out = plan.Load(result.dtype, output, 0, tuple(strides[order.index(axis)] for axis in range(len(order))))
        return cls(
            tuple(batch), (length,), count, width, columns, query, key, value, out, *parted(others, settings["bounds"]),
            dict(numbers), settings["zeroed"], settings["steps"],
        )  # fmt: skip

    def with_shared_heads_as_rows(self) -> "Operands":
        """The last leading axes join `rows`, as far as the keys and values are the same along them."""
        rank = len(self.batch)
        while rank and not self.key.strides[rank - 1] and not self.value.strides[rank - 1]:
            rank -= 1
        return replace(self, batch=self.batch[:rank], rows=(*self.batch[rank:], *self.rows))

    def part(self, start: int, length: int) -> "Operands":
        """Some of the queries, along the last of `rows`."""

        def moved(load: plan.Load) -> plan.Load:
            return plan.Load(load.dtype, load.operand, load.offset + start * load.strides[-2], load.strides)

        masks, bounds = ([*map(moved, each)] for each in (self.masks, self.bounds))
        rows = (*self.rows[:-1], length)
        return replace(self, rows=rows, query=moved(self.query), out=moved(self.out), masks=masks, bounds=bounds)

    def are_keys_in_cells(self, program: Program) -> bool:
        return is_in_cells(program, self.key, self.width) and is_in_cells(program, self.value, self.columns)

    @property
    def length(self) -> int:
        return math.prod(self.rows)

    @property
    def matrices(self) -> int:
        return math.prod(self.batch) * self.chunks

    @property
    def pitch(self) -> int:
        """Of a row of one chunk's results: its means in whole quads, and a quad that says how much they count."""
        return -(-self.columns // 4) * 4 + 4


class Kernel(NamedTuple):
    name: str
    # A workgroup's queries, columns and threads.
    rows: int
    columns: int
    threads: int
    # After those of attention.glsl.
    constants: tuple[int, ...]
    # A multiply-add takes about as long as this many bytes of memory traffic.
    work_per_term: float
    # The float16 that stand for a number, on tensor cores.
    pieces: int = 0
    # Whether it marks the rows that it could not do within the tolerance.
    is_guarded: bool = False

    def groups(self, job: Operands) -> int:
        return job.matrices * -(-job.length // self.rows) * -(-job.columns // self.columns)


def is_in_cells(program: Program, load: plan.Load, width: int) -> bool:
    """Whether its rows are of narrow floats, in whole groups of sixteen bytes within one binding."""
    is_narrow = load.dtype != "float32"
    return is_narrow and program.pages[load.operand] == range(1) and width % 8 == 0 and is_aligned(load, 8)


def _lanes(dtype: DTypeName, bits: str) -> str:
    """Four of `dtype` as float32."""
    lanes = [operations.from_bits(dtype, f"uvec2({bits}[{lane}], 0u)", is_plain=True) for lane in range(4)]
    return f"vec4({', '.join(lanes)})"


def _widening(job: Operands) -> Iterator[str]:
    for access, load in enumerate((job.query, job.key, job.value, job.out, *job.masks)):
        number = {0: "query_scale", 1: "key_scale"}.get(access)
        if load is not job.out and load.dtype != "bool":
            scaled = f" values = rounded(values * {number});" if number in job.numbers else ""
            yield f"    if (access == {access}u) {{ values = {_lanes(load.dtype, 'bits')};{scaled} }}"


def _masks(job: Operands) -> Iterator[str]:
    if "scale" in job.numbers:
        yield "    values = rounded(values * scale);"
    if "divisor" in job.numbers:
        yield "    values = rounded(values * inverse.x * inverse.y);"
    for index, mask in enumerate(job.masks):
        bits = f"bits_at(MASKS + {index}u, addresses(MASKS + {index}u, row, columns))"
        if mask.dtype == "bool":
            yield f"    values = mix(vec4(fill), values, notEqual({bits}, uvec4(0u)));"
        else:
            yield f"    values = rounded(values + values_of(MASKS + {index}u, {bits}));"


def _numbers(source: Source, job: Operands) -> Iterator[str]:
    yield "    scale = divisor = 1.0;"
    yield from (f"    {name} = {typed_number(source, step)[1]};" for name, step in job.numbers.items())
    if "divisor" in job.numbers:
        yield "    inverse = in_two_factors(divisor);"


def _results(source: Source, zeroed: Zeroed, out: plan.Load) -> str:
    source.include("reals.glsl", "float32")
    lanes = [
        operations.apply(ops.CAST, out.dtype, [(f"values[{lane}]", "float32")], is_plain=True) for lane in range(4)
    ]
    return vkfuse_shaders.source(
        "attention_results.glsl",
        zeroed=get_args(Zeroed).index(zeroed),
        write=f"write4_{source.name(out.operand)}",
        narrowed=", ".join(f"{operations.to_bits(out.dtype, each, is_plain=True)}.x" for each in lanes),
    )


@opaque
def _repairing_groups(jobs: int, cores: int) -> int:
    """Each looks at up to eight jobs, as in attention.comp."""
    return max(min(jobs, cores), -(-jobs // 8))


def dispatch(program: Program, job: Operands, kernel: Kernel, target: int, marks: int | None = None) -> None:
    """`target` is the result's slot, or with several chunks that of their results.

    A kernel on tensor cores says in `marks` which rows it could not do, and any other does only those.
    """
    rank, is_split = len(job.batch), job.chunks > 1
    parts = layout.dense((*job.batch, job.chunks, *job.rows, job.pitch)).strides
    out = plan.Load("float32", target, 0, (*parts[:rank], *parts[rank + 1 :])) if is_split else job.out
    # A bound stands in for outermost keys that are not needed.
    sides = [each for pair in zip(job.bounds, job.outermost or job.bounds, strict=True) for each in pair]
    loads = [job.query, job.key, job.value, out, *job.masks, *sides]
    read = [each for each in (*loads, *job.numbers.values()) if isinstance(each, plan.Load) and each is not out]
    reads, writes = [(each.operand, each.dtype) for each in read], [(target, out.dtype)]
    if marks is not None:
        (writes if kernel.pieces else reads).append((marks, "uint32"))
    source = Source(program, reads, writes)
    if kernel.pieces:
        source.features |= program.machine.features & {"cooperative_matrix", "subgroups", "float16"}
    elif program.machine.cores.has_subgroups_of_32:
        source.want_subgroups()
    if kernel.name == "attention_tensor2.comp":
        source.features.add("cooperative_matrix2")

    def access(index: int, load: plan.Load) -> Access:
        """The rows of keys and values are not the queries', and have steps of their own."""
        rows = (0,) * len(job.rows) if index in (1, 2) else load.strides[rank:-1]
        return Access(load.offset, (*load.strides[:rank], parts[rank] if load is out else 0, *rows, load.strides[-1]))

    accesses = [access(*each) for each in enumerate(loads)]
    geometry = Geometry([(*job.batch, job.chunks), job.rows, (2,)], accesses)
    # Only in attention_tensor.comp does a thread read neighbouring elements of a mask.
    is_vector = [is_aligned(each, 4) for each in loads[: 4 + len(job.masks) * (kernel.name == "attention_tensor.comp")]]
    is_vector[3] = is_vector[3] and (is_split or job.columns % 4 == 0)
    modes = [Mode.VECTOR if each else Mode.GATHER for each in is_vector]
    modes += [Mode.GATHER] * (len(loads) - len(modes))
    for index, each in enumerate(job.outermost):
        modes[len(loads) - len(sides) + 2 * index + 1] = Mode.VECTOR if is_aligned(each, 4) else Mode.GATHER
    rowless = sum(1 << index for index, each in enumerate(geometry.strides[1]) if not any(each))
    jobs = groups = kernel.groups(job)
    work = times(jobs * job.chunk * (job.width + job.columns), kernel.rows * kernel.work_per_term)
    if is_repair := marks is not None and not kernel.is_guarded:
        groups = _repairing_groups(jobs, program.core_count)
    common = vkfuse_shaders.source(
        "attention.glsl",
        results=_results(source, job.zeroed, out),
        jobs=source.number(as_words(jobs, groups)),
        accesses=len(loads),
        mask_count=len(job.masks),
        bounds=len(job.bounds),
        skips=int(bool(job.outermost)),
        is_split=int(is_split),
        pieces=kernel.pieces,
        numbers="\n".join(_numbers(source, job)),
        round=_ROUNDERS[job.steps],
        reads="\n".join(
            f"    if (access == {index}u) return {source.reader(each.operand)}(at, mode({index}u)).low;"
            for index, each in enumerate(loads)
            if each is not out
        ),
        widening="\n".join(_widening(job)),
        masks="\n".join(_masks(job)),
    )
    text = vkfuse_shaders.source(
        kernel.name,
        attention=common,
        skips=int(bool(job.outermost)),
        pieces=kernel.pieces,
        is_guarded=int(kernel.is_guarded),
        is_repair=int(is_repair),
        marks="" if marks is None else source.name(marks),
        is_in_cells=int(job.are_keys_in_cells(program)),
        scales_keys=int("key_scale" in job.numbers),
        **{name: source.name(getattr(job, name).operand) for name in ("query", "key", "value")},
    )
    steps = job.key.strides[-2], job.value.strides[-2]
    words = geometry.words([job.length, job.width, job.columns, job.count, job.chunk, job.chunks, *steps])
    constants = (*geometry.constants(modes), rowless, *kernel.constants)
    source.dispatch(text, constants, words, groups, work, threads=kernel.threads)


def join(program: Program, job: Operands, parts: int) -> None:
    """Makes the result from those of the chunks."""
    source, out = Source(program, [(parts, "float32")], [(job.out.operand, job.out.dtype)]), job.out
    geometry = Geometry([job.batch, job.rows], [Access(out.offset, out.strides[:-1])])
    results = _results(source, job.zeroed, out)
    text = vkfuse_shaders.source("attention_join.comp", results=results, read=source.reader(parts))
    quads = math.prod(job.batch) * job.length * -(-job.columns // 4)
    constants = geometry.constants([Mode.GATHER if job.columns % 4 else Mode.VECTOR])
    words = geometry.words([job.length, job.columns, job.chunks, quads])
    source.dispatch(text, constants, words, -(-quads // program.threads), times(quads * job.chunks, 32.0))
