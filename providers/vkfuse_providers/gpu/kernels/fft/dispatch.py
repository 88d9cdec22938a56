"""A pass as a dispatch of fft.comp."""

import math
import struct
from collections.abc import Sequence

from vkfuse_plan import ops
from vkfuse_plan.dtypes import ROWS
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import Geometry, Mode, as_words, divider, times
from vkfuse_providers.gpu.codegen.program import Program
from vkfuse_providers.gpu.codegen.shader import REALS, Source, dense_targets, expression_cost, loads_of, quad_name
from vkfuse_providers.gpu.kernels.fft import lengths
from vkfuse_providers.gpu.kernels.fft.butterflies import butterfly
from vkfuse_providers.gpu.kernels.fft.passes import Flag, Pass
from vkfuse_providers.gpu.kernels.fft.tiles import Hands, Tile, tile_of

# The registers that a thread may fill ahead, and the arithmetic that may be written out for its hands.
_MOST_WORDS_AHEAD, _MOST_COST = 80, 16 * ops.HEAVY


def _numbers(each: Pass, tile: Tile) -> dict[str, bytes]:
    """The parameters that no kernel is fixed to."""

    def real(value: float) -> bytes:
        return struct.pack("<d" if each.lines.dtype == "complex128" else "<f4x", value)

    numbers = {
        "lines": as_words(each.count, tile.groups * tile.lines),
        "ends": as_words(each.start.length, each.end.length),
        "whole": as_words(each.whole, each.behind),
        "scale": real(each.end.scale),
        "chirp_parts": as_words(2 * each.period, 0),
        "chirp_inverse": struct.pack("<Q", (1 << 63) // each.period),
    }
    for name, n in (("inner", each.lines.inner), ("columns", each.columns), ("before", each.before)):
        numbers |= {name: as_words(n, 0), f"by_{name}": as_words(*divider(n))}
    for name, parts in (("stages", each.size * each.before), ("halves", 2 * each.length), ("chirp", 2 * each.period)):
        numbers[f"{name}_quarter"] = real(math.pi / (2 * parts))
    return numbers


def _conversions(source: Source, each: Pass) -> dict[str, object]:
    """The holes that take values between the expressions and the points."""
    dtype, (taken,), result = each.lines.dtype, each.start.expression.dtypes, each.end.dtype
    value = operations.from_bits(taken, f"lane_of(values.{quad_name(0, taken)}, lane)")
    bits = operations.to_bits(result, "z" if result == dtype else "z.x")
    parts = [f"{bits}.xy", f"{bits}.zw"] if operations.is_wide(result) else [bits]
    return {
        "takes_reals": str(taken != dtype).lower(),
        "gives_reals": str(result != dtype).lower(),
        "real_of_bits": operations.from_bits(operations.PARTS[dtype], "bits"),
        "lane_value": value if taken == dtype else f"Complex({value}, 0.0)",
        "results": len(parts),
        "set_result": " ".join(f"set_lane(results[{place}], lane, {part});" for place, part in enumerate(parts)),
        "filter_at": each.filter and operations.from_bits(dtype, f"read_{source.name(each.filter.slot)}(k)"),
    }


def _stages(each: Pass) -> dict[str, object]:
    """The holes for the butterflies, and for the order in which a fixed kernel runs them."""
    is_fixed, count = each.lines.is_fixed, len(each.radices)
    ways = [(which, "FORTH") for which in range(count)]
    if each.filter:
        ways[-1:] = [(count - 1, "TURNING"), *[(which, "BACK") for which in reversed(range(count - 1))]]
    kinds = sorted(set(each.radices)) if is_fixed else lengths.COMMON_RADICES
    return {
        "is_fixed": int(is_fixed),
        "convolves": int(each.filter is not None),
        "butterflies": "\n".join(butterfly(radix, REALS[operations.PARTS[each.lines.dtype]].suffix) for radix in kinds),
        "radices": " ".join(f"ON_RADIX({radix})" for radix in kinds),
        "stages": " ".join(f"run_stage({which}u, {way}, line);" for which, way in ways if is_fixed),
        "over_halves": "[[unroll]]" if is_fixed and not each.filter else "[[dont_unroll]]",
    }


def _modes(each: Pass, quickest: Sequence[Mode], body_count: int) -> tuple[list[Mode], Flag]:
    """Real numbers in pairs are reached four at a time, if some of them lie so. Anything else goes one by one."""
    modes, flags = [Mode.GATHER] * len(quickest), each.flags
    for pairs, vectors, side in (
        (Flag.LOADS_PAIRS, Flag.LOADS_VECTORS, slice(body_count)),
        (Flag.STORES_PAIRS, Flag.STORES_VECTORS, slice(body_count, None)),
    ):
        if each.lines.is_fixed and pairs in flags and each.length % 2 == 0 and Mode.FLAT in quickest[side]:
            modes[side], flags = quickest[side], flags | vectors
    return modes, flags


def _ahead(each: Pass, loading: Hands) -> int:
    body = each.start.expression
    words = loading.in_all * sum(max(4, ROWS[step.dtype].itemsize) for step in body.indexed)
    return loading.in_all * (0 < words <= _MOST_WORDS_AHEAD and loading.in_all * expression_cost(body) <= _MOST_COST)


def _work(each: Pass) -> float:
    itemsize, stages = ROWS[each.lines.dtype].itemsize, each.size.bit_length() * (2 if each.filter else 1)
    cost = expression_cost(each.start.expression) + expression_cost(each.end.expression) + ops.HEAVY * stages
    return times(each.count * each.size, itemsize * max(2, cost / (64 if each.lines.is_fixed else 16)))


def add_pass(program: Program, each: Pass) -> None:
    lines, body, epilogue, flags = each.lines, each.start.expression, each.end.expression, each.flags
    tile, part = tile_of(program, each), operations.PARTS[lines.dtype]
    loading = tile.hands(each.loaded, is_across=Flag.LOADS_ACROSS in flags, in_pairs=Flag.LOADS_PAIRS in flags)
    storing = tile.hands(each.stored, is_across=Flag.STORES_ACROSS in flags, in_pairs=Flag.STORES_PAIRS in flags)
    reads = [*loads_of(body, epilogue), *([(each.filter.slot, lines.dtype)] if each.filter else [])]
    source = Source(program, reads, list(zip(each.end.outputs, epilogue.dtypes, strict=True)))
    source.include("roots.glsl", part)
    body_text, body_count = source.expression("body", body, "Place"), len(source.accesses)
    targets = dense_targets(each.end.outputs, lines.with_length(each.end.length))
    unrolls = lines.is_fixed and storing.in_all * expression_cost(epilogue) <= _MOST_COST
    text = REALS[part].source(
        "fft.comp",
        body=body_text,
        epilogue=source.expression("epilogue", epilogue, "Place", targets, result_dtypes=[each.end.dtype]),
        over_stores="[[unroll]]" if unrolls else "[[dont_unroll]]",
        **{name: source.number(value) for name, value in _numbers(each, tile).items()},
        **_conversions(source, each),
        **_stages(each),
    )
    # The axis has a length of its own in each expression. Any but 1 keeps its strides.
    geometry = Geometry([lines.shape[: lines.axis], (4,), lines.shape[lines.axis + 1 :]], source.accesses)
    modes, flags = _modes(each, geometry.modes(1), body_count)
    radices = struct.unpack("<2I", bytes(each.radices).ljust(lengths.MOST_STAGES, b"\0"))
    settings = (int(flags), each.size, tile.lines.bit_length() - 1, tile.pitch, *radices, loading.word, storing.word)
    constants = (*geometry.constants(modes), tile.capacity, tile.most_lines)
    constants += (_ahead(each, loading), *settings) if lines.is_fixed else ()
    words = geometry.words(settings)
    source.dispatch(text, constants, words, tile.groups, _work(each), threads=tile.threads, holds_parameters=True)
