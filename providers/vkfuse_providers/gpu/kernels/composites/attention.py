"""Attention that never stores its scores: which kernel runs, and on what parts of the queries and keys."""

from dataclasses import replace

from vkfuse_plan import graph, layout, plan
from vkfuse_plan.dtypes import INT32
from vkfuse_plan.fusion import lowering
from vkfuse_providers.gpu.codegen.geometry import least
from vkfuse_providers.gpu.codegen.program import Compute, Program, Slots
from vkfuse_providers.gpu.kernels.composites import attention_kernels, attention_steps
from vkfuse_providers.gpu.kernels.composites.attention_dispatches import Kernel, Operands, dispatch, join

# With fewer queries, the heads that share keys share a workgroup too.
_FEW_QUERIES = 128
# With fewer keys, skipping the hidden ones saves less than the pass over the values that it needs.
_KEYS_TO_SKIP = 512
# A chunk has so many keys. A longer one would round its sums too often, and a shorter one not repay the join.
_LEAST_CHUNK, _LONGEST_CHUNK, _CHUNK_GRAIN = 256, 8192, 128
# The results of the chunks take the memory of about so many results, or of a pass over so many queries.
_MOST_PARTS, _LEAST_PASS = 4, 2048


def _has_kernel(program: Program, group: plan.CompositeGroup) -> bool:
    machine, (_, arrays, _, options, _) = program.machine, group.signature()
    if "float_controls" not in machine.features or options["steps"] == "float64":
        return False
    # The kernels have no stand-ins for arithmetic that flushes, which only float16 is sure not to notice.
    is_float16 = options["dtype"] == "float16" and all(each.load.dtype == "float16" for each in arrays[:3])
    if "float32" in machine.flushed and not is_float16 and "attention" not in program.choices.wanted:
        return False
    return program.limits.shared_nbytes >= attention_kernels.SHARED_NBYTES


def takes(program: Program, group: plan.CompositeGroup) -> bool:
    is_possible = _has_kernel(program, group) or attention_steps.needs_blocks(program, group)
    return is_possible and program.choices.pick("fusion", "fused") == "fused"


def _outermost(program: Program, job: Operands, compute: Compute) -> list[plan.Load]:
    own = tuple(n if step else 1 for n, step in zip(job.batch, job.value.strides, strict=False))
    strides = (*job.value.strides[: len(own)], *job.value.strides[-2:])
    load = plan.Load(job.value.dtype, job.value.operand, job.value.offset, strides)
    is_finite = graph.apply("isfinite", lowering.as_node(load, (*own, job.count, job.columns)))
    keys = graph.reshape(graph.positions(job.count, INT32), (job.count, 1))
    sides = [("max", -1), ("min", (1 << 31) - 1)][: len(job.bounds)]
    nodes = [graph.reduce(op, graph.where(is_finite, none, keys), (len(own),)) for op, none in sides]
    slots = [program.new_slot(each.nbytes) for each in nodes]
    compute(program, list(zip(nodes, slots, strict=True)))
    stored = layout.dense((*own, *[1] * len(job.rows), job.columns))
    return [
        plan.Load("int32", x, 0, layout.broadcast(stored, (*job.batch, *job.rows, job.columns)).strides) for x in slots
    ]


def _in_chunks(program: Program, job: Operands, kernel: Kernel) -> Operands:
    """Where the queries alone would leave processors idle, workgroups share out the keys."""
    filling, groups, chunks = program.core_count * (3 if kernel.rows == 1 else 1), kernel.groups(job), 1
    if job.count > 2 * _LEAST_CHUNK:
        while groups * chunks < filling and 2 * chunks * _LEAST_CHUNK <= job.count:
            chunks *= 2
    chunks = int(program.choices.pick("split_k", str(chunks)))
    if chunks == 1 and job.count <= _LONGEST_CHUNK:
        return replace(job, chunk=job.count)
    chunk = least(-(-job.count // (chunks * _CHUNK_GRAIN)) * _CHUNK_GRAIN, _LONGEST_CHUNK)
    return replace(job, chunk=chunk, chunks=-(-job.count // chunk))


def _passes(job: Operands) -> list[Operands]:
    length = job.rows[-1]
    if job.chunks <= _MOST_PARTS or length <= _LEAST_PASS:
        return [job]
    step = -(-length * _MOST_PARTS // (job.chunks * _LEAST_PASS)) * _LEAST_PASS
    return [job.part(start, min(step, length - start)) for start in range(0, length, step)]


def emit(program: Program, group: plan.CompositeGroup, outputs: Slots, compute: Compute) -> None:
    if not _has_kernel(program, group):
        attention_steps.in_blocks(program, group, outputs[0], compute)
        return
    job = Operands.of(group, outputs[0])
    if job.length < _FEW_QUERIES:
        job = job.with_shared_heads_as_rows()
    kernel = attention_kernels.chosen(program, job)
    if job.bounds and job.count > _KEYS_TO_SKIP and (job.length > kernel.rows or job.count > 8 * _KEYS_TO_SKIP):
        job = replace(job, outermost=_outermost(program, job, compute))
    parts = _passes(job := _in_chunks(program, job, kernel))
    rows = job.matrices * parts[0].length
    target = program.new_slot(4 * rows * job.pitch) if job.chunks > 1 else outputs[0]
    marks = program.new_slot(4 * rows) if kernel.is_guarded else None
    for part in parts:
        dispatch(program, part, kernel, target, marks)
        if marks is not None:
            dispatch(program, part, attention_kernels.tiles_for_repairs(part), target, marks)
        if job.chunks > 1:
            join(program, part, target)
