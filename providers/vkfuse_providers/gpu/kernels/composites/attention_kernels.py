"""The variants of attention: the shape of each one's workgroups, and which of them is likely to be quickest."""

from vkfuse_plan.composites.attention import weights_are_narrow
from vkfuse_providers.gpu.codegen.program import Program
from vkfuse_providers.gpu.kernels.composites.attention_dispatches import Kernel, Operands, is_in_cells

# What attention.comp needs with 128 threads and with 256, and attention_tensor2.comp with the driver's own share.
SHARED_NBYTES, _SHARED_NBYTES_OF_256, _SHARED_NBYTES_OF_TENSOR2 = 29 << 10, 40 << 10, 48 << 10
# With more shared memory, so few workgroups run at once that each needs more subgroups.
_CROWDING_NBYTES = 21 << 10
# By the float16 that stand for a number. Wider heads leave attention_tensor.comp no registers.
_WIDEST = {1: 256, 2: 128}
# With fewer scores, tensor cores save less than the dispatch that repairs rows costs.
_SCORES_TO_REPAIR = 1 << 18


def _power_for(count: int, low: int, high: int) -> int:
    """The least power of two from `low` to `high` that reaches `count`, found without pinning a symbol."""
    while low < high and low < count:
        low *= 2
    return low


def _tiles_of(job: Operands, threads: int, down: int) -> Kernel:
    depth, panels = _power_for(job.width, 16, 64) // 4, _power_for(job.columns, 64, 256) // 64
    return Kernel("attention.comp", threads // 16 * down, 64 * panels, threads, (depth, panels, down), 0.3)


def tiles_for_repairs(job: Operands) -> Kernel:
    """The same at every length, so that it is compiled once."""
    return _tiles_of(job, 128, 4)


def _tiles(program: Program, job: Operands) -> Kernel:
    if job.matrices * job.length < 32 * program.core_count:
        return _tiles_of(job, 128, 1)
    return _tiles_of(job, 256 if job.length > 96 and program.limits.shared_nbytes >= _SHARED_NBYTES_OF_256 else 128, 4)


def _few(_: Program, job: Operands) -> Kernel | None:
    quads = _power_for(job.columns, 32, 256) // 4
    run = 1 if quads == 8 else 2
    return Kernel("attention_few.comp", 1, 4 * quads, 256, (quads // run, run), 1.0) if job.length <= 64 else None


def _scales_operands(job: Operands) -> bool:
    return "query_scale" in job.numbers or "key_scale" in job.numbers


def _is_narrow(job: Operands) -> bool:
    """Whether one float16 holds each operand, unless it is out of range, and is enough for a weight."""
    is_widened = job.steps == "float32" and _scales_operands(job)
    return not is_widened and weights_are_narrow([x.dtype for x in (job.query, job.key, job.value)], job.out.dtype)


def _tensor(program: Program, job: Operands) -> Kernel | None:
    machine, pieces = program.machine, 1 if _is_narrow(job) else 2
    cores, widest = machine.cores, _WIDEST[pieces]
    if not machine.features >= {"cooperative_matrix", "subgroups"} or job.width > widest or job.columns > widest:
        return None
    assert cores.matrix_shape is not None
    (m, side, k), lanes = cores.matrix_shape, cores.subgroup_size
    if side != k or m * side % (4 * lanes):
        return None
    depth, span = (next(n for n in range(side, widest + 1, side) if n >= each) for each in (job.width, job.columns))
    is_direct = cores.holds_lines and side == 16
    nbytes = 2 * pieces * (block := 2 * side) * (depth + span + 16)
    subgroups = 8 if nbytes > _CROWDING_NBYTES and lanes <= 32 else 4
    passages = subgroups * m * (4 * side + 16)
    if (max(nbytes, passages) if is_direct else nbytes + passages) + 64 > program.limits.shared_nbytes:
        return None
    constants, is_guarded = (block, depth, span, m, side, lanes, is_direct), pieces == 2 or job.out.dtype != "float16"
    rows, threads = subgroups * m, subgroups * lanes
    return Kernel("attention_tensor.comp", rows, span, threads, constants, 0.05 * pieces, pieces, is_guarded)


def _tensor2(program: Program, job: Operands) -> Kernel | None:
    machine, loads = program.machine, (job.query, job.key, job.value)
    if "cooperative_matrix2" not in machine.features or program.limits.shared_nbytes < _SHARED_NBYTES_OF_TENSOR2:
        return None
    if any(each.dtype != "float16" for each in (*loads, job.out)) or _scales_operands(job):
        return None
    if len(job.rows) > 1 or job.width > 128 or job.columns > 128 or any(each.strides[-2] <= 0 for each in loads):
        return None
    if not (job.are_keys_in_cells(program) and is_in_cells(program, job.query, job.width)):
        return None
    depth, span = _power_for(job.width, 32, 128), _power_for(job.columns, 32, 128)
    block, rows = (64, 128) if span <= 64 and depth <= 64 else (32, 64)
    kernel = Kernel("attention_tensor2.comp", rows, span, 2 * rows, (block, depth, span, rows), 0.1, 1)
    return kernel if kernel.threads in machine.cores.matrix2_threads else None


def _repays(program: Program, job: Operands, kernel: Kernel) -> bool:
    """Whether tensor cores are likely to be quicker. Those that lavapipe emulates are the only ones so small."""
    cores = program.machine.cores
    if cores.has_slow_matrices or cores.matrix_shape == (8, 8, 8):
        return False
    if kernel.pieces == 2 and (not program.speeds.ranks_products or program.choices.wanted.get("product") == "tiles"):
        return False
    if job.length <= (1 if kernel.pieces == 1 else 4):
        return False
    return not kernel.is_guarded or job.matrices * job.length * job.count >= _SCORES_TO_REPAIR


_VARIANTS = {"tiles": _tiles, "few": _few, "tensor": _tensor, "tensor2": _tensor2}


def chosen(program: Program, job: Operands) -> Kernel:
    kernels = {name: kernel for name, make in _VARIANTS.items() if (kernel := make(program, job))}
    if "tensor" in kernels and _repays(program, job, kernels["tensor"]):
        usual = "tensor"
    else:
        usual = "few" if job.length <= 4 else "tiles"
    return kernels[program.choices.pick("attention", usual, kernels)]
