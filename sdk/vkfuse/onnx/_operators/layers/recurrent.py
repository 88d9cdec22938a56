"""RNN, GRU and LSTM. The inputs of all steps take one product, and a cell then takes them one by one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import vkfuse as vf
from vkfuse import nn
from vkfuse._array import Array
from vkfuse.onnx._operators.layers import activations as functions
from vkfuse.onnx._operators.layers.microsoft_quantized import dynamic_quantize_matmul
from vkfuse.onnx._operators.layers.precision import cast, widened
from vkfuse.onnx._operators.layers.time_steps import Cell, States, Weights, through_time
from vkfuse.onnx._operators.limits import limited
from vkfuse.onnx._operators.values import Operators, Unsupported

_Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]


def _affine(x: Array, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return x * alpha + beta


def _scaled_tanh(x: Array, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return vf.tanh(x * beta) * alpha


# Each with the parameters that it takes from the node's lists.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "affine": (_affine, ("alpha", "beta")),
    "elu": (functions.elu, ("alpha",)),
    "hardsigmoid": (functions.hard_sigmoid, ("alpha", "beta")),
    "leakyrelu": (functions.leaky_relu, ("alpha",)),
    "relu": (functions.relu, ()),
    "scaledtanh": (_scaled_tanh, ("alpha", "beta")),
    "sigmoid": (functions.sigmoid, ()),
    "softplus": (functions.softplus, ()),
    "softsign": (functions.softsign, ()),
    "tanh": (functions.tanh, ()),
    "thresholdedrelu": (functions.thresholded_relu, ("alpha",)),
}


@dataclass(frozen=True)
class _Activation:
    function: Callable[..., Array]
    parameters: tuple[tuple[str, float], ...]

    def __call__(self, x: Array) -> Array:
        return self.function(x, **dict(self.parameters))


def _known_activations(*_: object, activations: Sequence[str] = (), **__: object) -> None:
    if unknown := [name for name in activations if name.lower() not in _ACTIVATIONS]:
        raise Unsupported(f"with the activation {unknown[0]!r}")


def _activations(
    names: Sequence[str], defaults: Sequence[str], directions: int, alphas: Sequence[float], betas: Sequence[float]
) -> list[list[_Activation]]:
    """As many for each direction as there are defaults."""
    supplies: dict[str, Iterator[float]] = {"alpha": iter(alphas), "beta": iter(betas)}
    count, found = len(defaults), list[_Activation]()
    for name in names or [*defaults] * directions:
        function, keys = _ACTIVATIONS[name.lower()]
        given = {key: value for key in keys if (value := next(supplies[key], None)) is not None}
        found.append(_Activation(function, tuple(given.items())))
    if len(found) < count * directions:
        raise ValueError(f"a recurrent layer takes {count} activations for each direction, not {list(names)}")
    return [found[start : start + count] for start in range(0, count * directions, count)]


def _clipped(x: Array, clip: float | None) -> Array:
    return x if clip is None else vf.clip(x, -clip, clip)


@dataclass(frozen=True)
class _PlainCell:
    f: _Activation
    clip: float | None

    def __call__(self, given: Array, r: Array, h: Array) -> States:
        return (self.f(_clipped(given + nn.linear(h, r), self.clip)),)


@dataclass(frozen=True)
class _GRUCell:
    f: _Activation
    g: _Activation
    clip: float | None
    resets_later: bool

    def __call__(self, given: Array, r: Array, bias: Array | None, h: Array) -> States:
        n, clip = r.shape[1], self.clip

        def product(h: Array, gates: slice) -> Array:
            return nn.linear(h, r[gates], None if bias is None else bias[gates])

        own = product(h, slice(None if self.resets_later else 2 * n))
        update, reset = (self.f(_clipped(given[:, at : at + n] + own[:, at : at + n], clip)) for at in (0, n))
        recalled = reset * own[:, 2 * n :] if self.resets_later else product(reset * h, slice(2 * n, None))
        return ((1 - update) * self.g(_clipped(given[:, 2 * n :] + recalled, clip)) + update * h,)


@dataclass(frozen=True)
class _LSTMCell:
    f: _Activation
    g: _Activation
    squash: _Activation
    clip: float | None
    couples_gates: bool

    def __call__(self, given: Array, r: Array, peepholes: Array | None, h: Array, c: Array) -> States:
        return self.gated(given + nn.linear(h, r), peepholes, c)

    def gated(self, sums: Array, peepholes: Array | None, c: Array) -> States:
        n, clip = c.shape[1], self.clip

        def gate(number: int, c: Array) -> Array:
            """In the order input, output, forget."""
            own = slice(number * n, (number + 1) * n)
            return self.f(_clipped(sums[:, own] if peepholes is None else sums[:, own] + peepholes[own] * c, clip))

        admit = gate(0, c)
        c = (1 - admit if self.couples_gates else gate(2, c)) * c + admit * self.g(_clipped(sums[:, 3 * n :], clip))
        return gate(1, c) * self.squash(c), c


@dataclass(frozen=True)
class _QuantizedCell:
    plain: _LSTMCell

    def __call__(
        self, given: Array, r: Array, peepholes: Array | None, scale: Array, zero_point: Array, h: Array, c: Array
    ) -> States:
        return self.plain.gated(given + dynamic_quantize_matmul(h, r.mT, scale, zero_point), peepholes, c)


def _recurrence(
    cells: Sequence[Cell], x: Array, w: Array, r: Array, others: Weights, bias: Array | None, lengths: Array | None,
    initial: Sequence[Array | None], direction: _Direction, layout: int, steps_of_w: tuple[Array, Array] | None = None,
) -> tuple[Array, ...]:  # fmt: skip
    """The cells take `r` and the `others`. `bias` is what is added to the product with the inputs.

    A quantised `w` has its scale and zero point in `steps_of_w`.
    """
    directions = 2 if direction == "bidirectional" else 1
    if x.ndim != 3 or r.ndim != 3 or r.shape[0] != directions or w.shape != (*r.shape[:2], x.shape[2]):
        raise ValueError(f"a {direction} recurrent layer cannot take X {x.shape}, W {w.shape} and R {r.shape}")
    steps, runs = widened(vf.swapaxes(x, 0, 1) if layout else x), []
    zeros = vf.zeros((steps.shape[1], r.shape[2]), steps.dtype)
    ends = None if lengths is None else lengths[:, None]
    for way in range(directions):
        states = tuple(zeros if each is None else widened(each[:, way] if layout else each[way]) for each in initial)
        own_bias = None if bias is None else bias[way]
        if steps_of_w is None:
            inputs = nn.linear(steps, w[way], own_bias)
        else:
            inputs = dynamic_quantize_matmul(steps, w[way].mT, steps_of_w[0][way], steps_of_w[1][way], own_bias)
        weights = tuple(None if each is None else widened(each[way]) for each in (r, *others))
        is_reversed = way == 1 or direction == "reverse"
        runs.append(through_time(cells[way], weights, inputs, states, ends, is_reversed=is_reversed))
    outputs, *last = ([cast(each, x.dtype) for each in part] for part in zip(*runs, strict=True))
    y = vf.stack(outputs, axis=1)
    return vf.moveaxis(y, 2, 0) if layout else y, *(vf.stack(each, axis=layout) for each in last)


def _both_biases(bias: Array | None) -> Array | None:
    return None if bias is None else widened(bias[:, : bias.shape[1] // 2]) + bias[:, bias.shape[1] // 2 :]


@limited(_known_activations)
def rnn(
    x: Array, w: Array, r: Array, bias: Array | None = None, lengths: Array | None = None,
    initial_h: Array | None = None, *, activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (), activations: tuple[str, ...] = (), clip: float | None = None,
    direction: _Direction = "forward", hidden_size: int = 0, layout: Literal[0, 1] = 0, output_count: int = 2,
) -> tuple[Array, ...]:  # fmt: skip
    chosen = _activations(activations, ["Tanh"], r.shape[0], activation_alpha, activation_beta)
    cells = [_PlainCell(f, clip) for (f,) in chosen]
    return _recurrence(cells, x, w, r, (), _both_biases(bias), lengths, [initial_h], direction, layout)[:output_count]


@limited(_known_activations)
def gru(
    x: Array, w: Array, r: Array, bias: Array | None = None, lengths: Array | None = None,
    initial_h: Array | None = None, *, activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (), activations: tuple[str, ...] = (), clip: float | None = None,
    direction: _Direction = "forward", hidden_size: int = 0, layout: Literal[0, 1] = 0, linear_before_reset: int = 0,
    output_count: int = 2,
) -> tuple[Array, ...]:  # fmt: skip
    chosen = _activations(activations, ["Sigmoid", "Tanh"], r.shape[0], activation_alpha, activation_beta)
    cells = [_GRUCell(f, g, clip, bool(linear_before_reset)) for f, g in chosen]
    input_bias, own_bias = (None, None) if bias is None else (bias[:, : 3 * r.shape[-1]], bias[:, 3 * r.shape[-1] :])
    return _recurrence(cells, x, w, r, (own_bias,), input_bias, lengths, [initial_h], direction, layout)[:output_count]


@limited(_known_activations)
def lstm(
    x: Array, w: Array, r: Array, bias: Array | None = None, lengths: Array | None = None,
    initial_h: Array | None = None, initial_c: Array | None = None, peepholes: Array | None = None, *,
    activation_alpha: tuple[float, ...] = (), activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (), clip: float | None = None, direction: _Direction = "forward",
    hidden_size: int = 0, input_forget: int = 0, layout: Literal[0, 1] = 0, output_count: int = 3,
) -> tuple[Array, ...]:  # fmt: skip
    chosen = _activations(activations, ["Sigmoid", "Tanh", "Tanh"], r.shape[0], activation_alpha, activation_beta)
    cells = [_LSTMCell(f, g, squash, clip, bool(input_forget)) for f, g, squash in chosen]
    input_bias, initial = _both_biases(bias), (initial_h, initial_c)
    return _recurrence(cells, x, w, r, (peepholes,), input_bias, lengths, initial, direction, layout)[:output_count]


@limited(_known_activations)
def dynamic_quantize_lstm(
    x: Array, w: Array, r: Array, bias: Array | None, lengths: Array | None, initial_h: Array | None,
    initial_c: Array | None, peepholes: Array | None, w_scale: Array, w_zero_point: Array, r_scale: Array,
    r_zero_point: Array, *, activation_alpha: tuple[float, ...] = (), activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (), clip: float | None = None, direction: _Direction = "forward",
    hidden_size: int = 0, input_forget: int = 0, output_count: int = 3,
) -> tuple[Array, ...]:  # fmt: skip
    """Its weights are transposed. All inputs are quantised together, and each step's state by itself."""
    chosen = _activations(activations, ["Sigmoid", "Tanh", "Tanh"], r.shape[0], activation_alpha, activation_beta)
    cells = [_QuantizedCell(_LSTMCell(f, g, squash, clip, bool(input_forget))) for f, g, squash in chosen]
    return _recurrence(
        cells, x, w.mT, r.mT, (peepholes, r_scale, r_zero_point), _both_biases(bias), lengths, (initial_h, initial_c),
        direction, 0, (w_scale, w_zero_point),
    )[:output_count]  # fmt: skip


OPERATORS: Operators = {
    "GRU": {7: gru},
    "LSTM": {7: lstm},
    "RNN": {7: rnn},
    "com.microsoft.DynamicQuantizeLSTM": {1: dynamic_quantize_lstm},
}
