"""Which products read straight from memory, and what one of their threads reads at once."""

from vkfuse_plan.dtypes import ROWS
from vkfuse_plan.fusion.operands import holds
from vkfuse_plan.symbols import opaque
from vkfuse_providers.gpu.codegen.geometry import power_of_two
from vkfuse_providers.gpu.codegen.program import Program
from vkfuse_providers.gpu.kernels.products.sides import Sides, Step

# Of one thread.
_MAX_ROWS, _MAX_SUMS_NBYTES = 8, 256
# The most rows for which each method is the usual one, with plain weights, and the most for which any is worth trying.
_FEW_ROWS, _FEW_TENSOR_ROWS, _MAX_TRIED_ROWS = 16, 64, 256
# A stack of at least so many matrices, whose sides are at most this long, is quicker without tiles.
_MANY, _SMALL_SIDE, _SMALL_UNALIGNED_SIDE = 64, 56, 40
# With this many columns in all, a product fills the device with tall cells too.
_WIDE = 4096


def _within_blocks(sides: Sides, rows: int, columns: int, terms: int, least: int) -> Step | None:
    """None if the scales of the weights change within the shortest step."""
    x, w = sides.x, sides.w
    in_word = 1 if sides.is_across else 4 // ROWS[w.load.dtype].itemsize
    least = max(least, 4 // ROWS[x.dtype].itemsize, w.phases * in_word, 2 * sides.gap)
    terms = max(terms, least)
    while w.block != sides.group.k and w.block % terms:
        if (terms := terms // 2) < least:
            return None
    return Step(rows, columns, terms)


@opaque
def _thread_rows(m: int) -> int:
    return min(power_of_two(m), _MAX_ROWS)


def _thread_step(sides: Sides) -> Step | None:
    rows, w = int(_thread_rows(sides.sizes[1])), sides.w
    in_run = 16 // ROWS[w.load.dtype].itemsize
    if sides.is_across:
        most = _MAX_SUMS_NBYTES // (rows * ROWS[sides.dtype].itemsize)
        return _within_blocks(
            sides,
            rows,
            max(4, min(in_run, most)),
            8 if rows == 1 or (sides.sizes[0] >= _MANY and sides.is_aligned) else 4,
            2,
        )
    terms = min(max(2, w.phases) * in_run, 32) if rows == 1 else min(in_run * w.phases, 16 if rows == 2 else 8)
    return _within_blocks(sides, rows, 4, terms, 2)


@opaque
def _tensor_rows(m: int, side: int, is_wide: bool) -> int:
    """Two make a matrix. Cells are as tall as can be if there are enough of them even so."""
    matrices = -(-m // side)
    most = 4 if is_wide else 1 if matrices <= 2 else 2
    return 1 if 2 * m <= side else 2 * -(-matrices // -(-matrices // most))


def _tensor_step(program: Program, sides: Sides) -> Step | None:
    (_, x, w, dtype, *_), (stack, m, n, _), machine = sides, sides.sizes, program.machine
    # Those are also the devices that are known to add whole numbers exactly.
    if not (machine.cores.has_packable_matrices and machine.features >= {"cooperative_matrix", "float16"}):
        return None
    if not (holds("float16", x.dtype) and holds("float16", w.whole.dtypes[0])):
        return None
    if dtype != "float32" and not (dtype == "int32" and sides.are_bytes):
        return None
    rows = int(_tensor_rows(m, machine.cores.matrix_side, stack * n >= _WIDE))
    is_long = ROWS[w.load.dtype].itemsize == 1 and (w.phases > 1 or not sides.is_across)
    terms = (32 if is_long else 16) if rows <= 2 else 4 if sides.is_across else 8
    # lavapipe takes minutes to compile long steps.
    return _within_blocks(sides, rows, 4, terms if machine.cores.holds_lines else min(terms, 8), 4)


def step_for(program: Program, method: str, sides: Sides) -> Step | None:
    """None if the method cannot compute this product."""
    return _thread_step(sides) if method == "direct" else _tensor_step(program, sides)


def direct_methods(program: Program, sides: Sides | None) -> tuple[str | None, list[str]]:
    """Of these variants of "product": the usual one unless others are quicker, and those that are possible."""
    if sides is None:
        return None, []
    (stack, m, n, _), is_whole = sides.sizes, sides.dtype == "int32"
    if m > _MAX_TRIED_ROWS and not (is_whole or sides.are_bytes):
        return None, []
    methods = [method for method in ("direct", "direct_tensor") if step_for(program, method, sides)]
    if n < 4:
        return None, methods
    longest = _SMALL_SIDE if sides.is_aligned else _SMALL_UNALIGNED_SIDE
    is_stack = stack >= _MANY and m <= longest and n <= longest
    # Otherwise weights that have to be computed would be stored first.
    most = _FEW_TENSOR_ROWS * (1 if sides.w.is_plain else 2)
    if "direct_tensor" in methods and (m > 1 or sides.w.phases > 1) and (m <= most or sides.are_bytes):
        return "direct_tensor", methods
    return "direct" if "direct" in methods and (m <= _FEW_ROWS or is_stack or is_whole) else None, methods
