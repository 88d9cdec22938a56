"""One operand of a product, stored as the lines that packed.comp loads."""

import math
from typing import NamedTuple

import vkfuse_shaders
from vkfuse_plan import layout, ops, plan
from vkfuse_plan.dtypes import DTypeName
from vkfuse_plan.layout import Shape
from vkfuse_plan.symbols import opaque
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import Access, Geometry, Mode, power_of_two, times
from vkfuse_providers.gpu.codegen.program import Program
from vkfuse_providers.gpu.codegen.shader import Source
from vkfuse_providers.gpu.kernels.products.product import Centred, Product, operand_mode, pair

_THREADS, _MAX_THREADS = 256, 512
# lavapipe allows no more in a workgroup.
_MAX_SUBGROUPS = 32
# The quads that a thread holds in registers.
_MAX_HELD_QUADS = 8
# Where lines lie side by side, a workgroup takes at least this many, so that its loads are whole sectors.
_MIN_LINES_ACROSS = 16
# Packed matrices have room for a multiple of this many lines, which is whole cooperative matrices.
LINE_GRAIN = 16
# packed.comp loads up to a tile past the last line.
OVERRUN_NBYTES = 256 * 64


class Images(NamedTuple):
    """A convolution's input with its padding, cut to what the taps reach. Pairs are (down, along)."""

    group: plan.ConvolutionGroup

    @property
    def taps(self) -> Shape:
        return self.group.w.shape[3:]

    @property
    def has_taps(self) -> bool:
        return any(count > 1 for count in self.taps)

    @property
    def hops(self) -> list[int]:
        """From one output's first tap to the next's. With a single tap, the pixels between them are left out."""
        return [each.stride if count > 1 else 1 for each, count in zip(self.group.windows, self.taps, strict=True)]

    @property
    def padded(self) -> list[int]:
        axes = zip(self.group.size, self.hops, self.taps, self.group.windows, strict=True)
        return [(size - 1) * hop + (count - 1) * window.dilation + 1 for size, hop, count, window in axes]

    @property
    def pixel_count(self) -> int:
        return self.group.x.shape[0] * math.prod(self.padded)

    @property
    def pixel_step(self) -> int | None:
        """From the one pixel under each output to the next output's, if that is the same throughout."""
        x, size = self.group.x, self.group.size
        is_moved = any(each.padding or each.stride * each.spacing > 1 for each in self.group.windows)
        if self.has_taps or is_moved or size != x.shape[3:]:
            return None
        _, (steps,) = layout.collapse((x.shape[0], *size), [(x.load.strides[0], *x.load.strides[3:])])
        return steps[0] if len(steps) == 1 else None

    def for_packing(self) -> dict[str, list[int]]:
        x, windows = self.group.x, self.group.windows
        return {
            "PADDED": self.padded,
            "SAMPLES": [each.stride // hop for each, hop in zip(windows, self.hops, strict=True)],
            "PADDING": [each.padding for each in windows],
            "SPACINGS": [each.spacing for each in windows],
            "EXTENT": [(size - 1) * each.spacing + 1 for size, each in zip(x.shape[3:], windows, strict=True)],
            "PIXEL_STEPS": list(x.load.strides[3:]),
        }

    def for_multiplying(self) -> dict[str, list[int]]:
        down, along = (each.dilation for each in self.group.windows)
        return {
            "outputs": list(self.group.size),
            "padded": self.padded,
            "hops": self.hops,
            "tap_counts": list(self.taps),
            "tap_steps": [down * self.padded[1], along],
        }


class Lines(NamedTuple):
    """An operand over (*stack, lines, terms), whose terms are cut into chunks."""

    load: plan.Load
    stack: Shape
    line_count: int
    terms: int
    chunk: int
    # Of a convolution's filters.
    taps: int = 1
    images: Images | None = None
    # The slot of each image's scale. Otherwise each line gets its own.
    image_scales: int | None = None
    centred: Centred | None = None
    is_in_matrices: bool = False

    @property
    def pitch(self) -> int:
        return -(-self.line_count // LINE_GRAIN) * LINE_GRAIN


def block_terms(program: Program, dtype: DTypeName) -> int:
    return program.machine.cores.matrix_side * (1 if dtype == "float32" else 2)


def as_stored(program: Program, product: Product) -> plan.Load | None:
    """The operand beside the weights, if its lines are whole blocks of float16 already."""
    load = product.a if product.weights_side else product.b
    if product.convolution is not None:
        if (step := Images(product.convolution).pixel_step) is None:
            return None
        steps = (*load.strides[:-2], step, product.convolution.x.load.strides[2])
        load = plan.Load(load.dtype, load.operand, load.offset, steps)
    is_usable = (
        operand_mode(load, 8) == (Mode.VECTOR, True)
        and load.strides[-2] >= 0
        and product.k % block_terms(program, load.dtype) == 0
        and program.pages[load.operand] == range(1)
    )
    return load if is_usable else None


def _sharers(program: Program) -> int:
    return block_terms(program, "float32") // 4


def _blocks(program: Program, lines: Lines) -> int:
    return -(-lines.chunk // (block_terms(program, lines.load.dtype) * lines.taps)) * lines.taps


def new_slots(program: Program, lines: Lines, matrices: int) -> list[int]:
    """For the packed lines, and for their scales unless they are float16 already."""
    count = matrices * lines.pitch
    packed = program.new_slot(count * _blocks(program, lines) * 16 * _sharers(program) + OVERRUN_NBYTES)
    return [packed] if lines.load.dtype == "float16" else [packed, program.new_slot(4 * count)]


@opaque
def _workgroup(blocks: int, sharers: int, most_held: int, fewest_lines: int, lanes: int) -> tuple[int, int, int]:
    """Its threads, its lines, and the blocks that a thread holds at once: all its own, unless lines are too long."""
    per_line = sharers * power_of_two(blocks / most_held)
    threads = min(max(fewest_lines * per_line, _THREADS), _MAX_THREADS, _MAX_SUBGROUPS * lanes)
    lines = max(threads // per_line, fewest_lines)
    abreast = threads // (sharers * lines)
    rounds = -(-blocks // (abreast * most_held))
    return threads, lines, -(-blocks // (abreast * rounds))


def pack(program: Program, lines: Lines, slots: list[int], first: int, count: int) -> None:
    """`count` matrices from `first` on, counting the stack of one chunk after another."""
    load, centred, images, (packed, *scales) = lines.load, lines.centred, lines.images, slots
    further = dict(zip(("CENTRE", "CENTRE_ERROR", "SHRINK"), centred[:3], strict=True)) if centred else {}
    further |= {} if lines.image_scales is None else {"IMAGE_SCALE": lines.image_scales}
    reads: list[tuple[int, DTypeName]] = [(slot, "float32") for slot in further.values()]
    source = Source(program, [(load.operand, load.dtype), *reads], [(slot, "float32") for slot in slots])
    source.features |= {"float16"} if scales else set()
    source.features |= {"cooperative_matrix", "subgroups"} if lines.is_in_matrices else set()
    defines = {"READ": source.reader(load.operand), "PACKED_BINDING": source.name(packed)}
    defines |= {"PACKED": f"quads_{source.name(packed)}"}
    defines |= {f"READ_{name}": f"read_{source.name(slot)}" for name, slot in further.items()}
    defines |= {"WRITE_SCALE": f"write_{source.name(scales[0])}"} if scales else {}
    defines |= {name: pair(source, *each) for name, each in images.for_packing().items()} if images else {}
    flags = {"SCALED": scales, "FINDS_SCALES": scales and lines.image_scales is None, "HALVES": load.dtype == "float32"}
    flags |= {"FILTERS": lines.taps > 1, "IMAGES": images is not None, "COVARIANCE": centred is not None}
    flags |= {"IN_MATRICES": lines.is_in_matrices}
    defines |= {name: "" for name, is_set in flags.items() if is_set}
    bits = operations.from_bits(load.dtype, "lane_of(held[index], lane)")
    text = vkfuse_shaders.source(
        "pack.comp",
        defines="\n".join(f"#define {name} {meaning}" for name, meaning in defines.items()),
        steps=pair(source, *load.strides[-2:]),
        as_float=operations.apply(ops.CAST, "float32", [(bits, load.dtype)]),
    )

    mode, k_is_contiguous = operand_mode(load)
    if images is not None:
        k_is_contiguous = load.strides[-1] == 1
        mode = mode if all(step % 4 == 0 for step in images.group.x.load.strides[3:]) else Mode.GATHER
    mode = mode if k_is_contiguous and not flags["FILTERS"] else Mode.GATHER
    blocks, sharers = _blocks(program, lines), _sharers(program)
    most_held = _MAX_HELD_QUADS // (1 if flags["HALVES"] else 2)
    fewest = 2 if k_is_contiguous else _MIN_LINES_ACROSS
    threads, own_lines, held = map(
        int, _workgroup(blocks, sharers, most_held, fewest, program.machine.cores.subgroup_size)
    )
    source.access(Access(load.offset, load.strides[:-2]))
    geometry = Geometry([lines.stack], source.accesses)
    own = [lines.line_count, lines.pitch, lines.terms, lines.chunk, blocks, math.prod(lines.stack), first, lines.taps]
    groups = count * -(-lines.pitch // own_lines)
    work = times(groups * blocks, 48.0 * sharers * own_lines)
    constants = (*geometry.constants([mode]), sharers, own_lines, held)
    source.dispatch(text, constants, geometry.words(own), groups, work, threads=threads, holds_parameters=True)
