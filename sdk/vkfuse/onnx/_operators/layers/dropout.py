"""Dropout, which outside training passes its input on."""

import vkfuse as vf
from vkfuse._array import Array
from vkfuse.onnx._operators.layers.precision import cast, widened
from vkfuse.onnx._operators.values import Known, Operators, Unsupported


def dropout_7(x: Array, *, ratio: float = 0.5, output_count: int = 1) -> tuple[Array, ...]:
    return (x, vf.ones(x.shape, x.dtype))[:output_count]


def dropout_10(x: Array, *, ratio: float = 0.5, output_count: int = 1) -> tuple[Array, ...]:
    return (x, vf.ones(x.shape, vf.bool))[:output_count]


def dropout(
    x: Array, ratio: Known | None = None, training_mode: Known | None = None, *, seed: int | None = None,
    output_count: int = 1,
) -> tuple[Array, ...]:  # fmt: skip
    chance = 0.5 if ratio is None else float(ratio.item())
    if training_mode is None or not training_mode.item() or not chance:
        return dropout_10(x, output_count=output_count)
    if not 0 < chance < 1:
        raise ValueError(f"Dropout: ratio must be at least 0 and less than 1, not {chance}")
    if seed is not None:
        raise Unsupported("Dropout: training with a seed is not supported, since ONNX names no generator for it")
    is_kept = vf.random.default_rng().random(x.shape) >= chance
    return (cast(widened(x) * is_kept / (1 - chance), x.dtype), is_kept)[:output_count]


OPERATORS: Operators = {"Dropout": {7: dropout_7, 10: dropout_10, 12: dropout}}
