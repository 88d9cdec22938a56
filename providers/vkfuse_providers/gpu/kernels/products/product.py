"""What matrix products, covariances and convolutions have in common on the GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import vkfuse_shaders
from vkfuse_plan import layout, ops, plan
from vkfuse_plan.dtypes import DTypeName
from vkfuse_plan.layout import Shape
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import FAR, Access, Mode, as_words
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.codegen.shader import REALS, Source, dense_targets, loads_of
from vkfuse_providers.spec import Declined

# A product with no more rows or columns than this is bound by memory, and a tile would be mostly padding.
THIN = 4
# Matrices with fewer rows would leave much of a tile empty, and each would read the weights that they share.
_SHORT = 64
# What each kernel builds on, after product.glsl.
_LIBRARIES = {
    "convolve.comp": (),
    "matmul.comp": ("tiles", "slices", "walk"),
    "tensor.comp": ("tiles", "slices", "walk", "matrices", "fragments", "parts"),
    "tensor2.comp": ("tiles",),
    "packed.comp": ("tiles", "matrices", "parts", "assembling"),
}


class Centred(NamedTuple):
    """The slots that turn a product into a covariance's Gram matrix."""

    centre: int
    error: int
    shrink: int
    weights: int | None
    omits: bool


class Packed(NamedTuple):
    """What a kernel needs to find packed operands: the slots of their scales, if any, and the text of lines.glsl."""

    scales: tuple[int, ...]
    lines: Callable[[Source], str]


@dataclass(frozen=True)
class Product:
    """`a` over (*stack, rows, k) times `b` over (*stack, columns, k), summed in `dtype`."""

    a: plan.Load
    b: plan.Load
    k: int
    dtype: DTypeName
    # What the epilogue runs over, and which of its axes are the stack's, the rows' and the columns'.
    shape: Shape
    axes: tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
    epilogue: plan.Expression
    centred: Centred | None = None
    include_windows: Callable[[Source], None] | None = None
    convolution: plan.ConvolutionGroup | None = None
    packed: Packed | None = None

    @classmethod
    def of(cls, group: plan.MatmulGroup, dtype: DTypeName, centred: Centred | None = None) -> "Product":
        """Short matrices that share `b` become the rows of one, if those lie evenly."""
        a, b, rank = group.a, group.b, len(group.batch)
        stack = rank
        if rank and not any(b.strides[:-2]) and group.m < _SHORT:
            _, (steps,) = layout.collapse(group.shape[:-1], [a.strides[:-1]])
            if len(steps) == 1:
                a, stack = plan.Load(a.dtype, a.operand, a.offset, (*steps, a.strides[-1])), 0
        b = plan.Load(b.dtype, b.operand, b.offset, (*b.strides[:stack], b.strides[-1], b.strides[-2]))
        axes = tuple(range(stack)), tuple(range(stack, rank + 1)), (rank + 1,)
        return cls(a, b, group.k, dtype, group.shape, axes, group.epilogue, centred)

    @property
    def weights_side(self) -> int:
        """0 for `a` and 1 for `b`: the filters, or the operand that more often stays the same from call to call."""
        return int(self.convolution is None or self.convolution.is_channels_last)

    @property
    def is_symmetric(self) -> bool:
        """Whether it is a float64 matrix times its own transpose. Tensor cores gain more for narrower floats."""
        is_plain = self.dtype == "float64" and self.centred is None and self.convolution is None
        return is_plain and self.a == self.b and self.spaces[1] == self.spaces[2]

    @property
    def order(self) -> list[int]:
        return [axis for axes in self.axes for axis in axes]

    @property
    def spaces(self) -> list[Shape]:
        return [tuple(self.shape[axis] for axis in axes) for axes in self.axes]


def operand_mode(load: plan.Load, alignment: int = 4) -> tuple[Mode, bool]:
    """How to read an operand whose last two axes are its outer index and k, and whether k is the contiguous one."""
    *others, outer, inner = load.strides
    k_is_contiguous = (abs(inner) or FAR) < (abs(outer) or FAR)
    contiguous, other = (inner, outer) if k_is_contiguous else (outer, inner)
    is_vector = contiguous == 1 and all(step % alignment == 0 for step in (load.offset, other, *others))
    return Mode.VECTOR if is_vector else Mode.GATHER, k_is_contiguous


def bare(dtype: DTypeName) -> plan.Expression:
    """The epilogue that stores the product as it is."""
    return plan.Expression((plan.Result(dtype, 0),), (0,))


def pair(source: Source, first: int, second: int) -> str:
    """GLSL for a uvec2 that is a parameter. Negative numbers wrap around."""
    return source.number(as_words(first, second))


def _whole_tile_defines(source: Source, product: Product, output: int) -> dict[str, str]:
    if (output, product.epilogue.dtypes[0]) in loads_of(product.epilogue):
        raise Declined("tensor2 stores its tiles through a binding that nothing else may read")
    slots = {"A": product.a.operand, "B": product.b.operand, "OUT": output}
    defines = {f"BINDING_{name}": source.name(slot) for name, slot in slots.items()}
    if product.epilogue.dtypes[0] == "float16":
        return defines | {"stored_t": "float16_t", "STORED_NBYTES": "2u", "AS_STORED": "decode_f16"}
    return defines | {"stored_t": "float", "STORED_NBYTES": "4u", "AS_STORED": "uintBitsToFloat"}


def write_product(
    program: Program, kernel: str, product: Product, outputs: Slots, **pairs: tuple[int, int]
) -> tuple[Source, str]:
    """`pairs` are further parameters, by the names of their macros."""
    a, b, epilogue, dtype, centred = product.a, product.b, product.epilogue, product.dtype, product.centred
    scales = product.packed.scales if product.packed else ()
    extras = [(slot, dtype) for slot in (*(centred or ())[:4], *scales) if slot is not None]
    reads = [(a.operand, a.dtype), (b.operand, b.dtype), *extras, *loads_of(epilogue)]
    source = Source(program, reads, list(zip(outputs, epilogue.dtypes, strict=True)))
    for each in (a, b):
        source.access(Access(each.offset, each.strides[:-2] + (0,) * (len(product.shape) - len(product.axes[0]))))
    epilogue_text = source.expression(
        "epilogue",
        epilogue,
        "Place",
        dense_targets(outputs, product.shape),
        result_dtypes=[dtype],
        lanes=1 if kernel == "tensor2.comp" else 4,
        restride=lambda strides: tuple(strides[axis] for axis in product.order),
    )
    real = REALS[dtype]
    source.include("reals.glsl", dtype)
    defines = {"real": real.real, "real4": real.real4, "VALUES": f"values_{real.f}", "QUAD": f"quad_{real.f}"}
    defines |= {"OF_REAL(name)": f"name##_{real.f}"} | ({"FLUSHES": ""} if dtype in program.machine.flushed else {})
    defines |= {"DOUBLES": ""} if dtype == "float64" else {}
    defines |= {"READ_A": source.reader(a.operand), "READ_B": source.reader(b.operand)}
    if product.include_windows is not None:
        product.include_windows(source)
        defines |= {"CONVOLUTION": "", "WINDOWS": "BA"[product.weights_side]}
    defines |= {name: pair(source, *numbers) for name, numbers in pairs.items()}
    if centred is not None:
        defines |= {"COVARIANCE": "", "READ_CENTRE": source.reader(centred.centre)}
        defines |= {"READ_CENTRE_ERROR": source.reader(centred.error), "READ_SHRINK": source.reader(centred.shrink)}
        if centred.weights is not None:
            defines |= {"WEIGHTED": "", "READ_WEIGHTS": source.reader(centred.weights)}
            defines |= {"OMITS": str(centred.omits).lower()}
    if scales:
        defines |= {"SCALED": ""} | {
            f"READ_SCALE_{x}": f"read_{source.name(at)}" for x, at in zip("AB", scales, strict=True)
        }
    if kernel == "packed.comp":
        for side, name in (("A", source.name(a.operand)), ("B", source.name(b.operand))):
            defines |= {f"BINDING_{side}": name, f"PACKED_{side}": f"quads_{name}"}
        # lavapipe, whose matrices are a quarter of the size, would take a minute to compile them all.
        defines |= {"SUMS_UNROLLING": "unroll" if program.machine.cores.holds_lines else "dont_unroll"}
        defines |= {"HALVES": ""} if a.dtype == "float32" else {}
    if kernel == "tensor2.comp":
        defines |= _whole_tile_defines(source, product, outputs[0])
    value = operations.apply(ops.CAST, dtype, [("value", a.dtype)])
    common = vkfuse_shaders.source(
        "product.glsl",
        defines="\n".join(f"#define {name} {meaning}" for name, meaning in defines.items()),
        steps_a=pair(source, *a.strides[-2:]),
        steps_b=pair(source, *b.strides[-2:]),
        as_real=f"{operations.TYPES[a.dtype]} value = {operations.from_bits(a.dtype, 'bits')}; return {value};",
        epilogue=epilogue_text,
    )
    libraries = [vkfuse_shaders.source(f"{name}.glsl") for name in _LIBRARIES[kernel]]
    if product.packed is not None:
        libraries.insert(1, product.packed.lines(source))
    return source, vkfuse_shaders.source(kernel, product="\n".join([common, *libraries]))
