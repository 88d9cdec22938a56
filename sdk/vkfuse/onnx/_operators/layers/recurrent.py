"""RNN, GRU and LSTM. The inputs of all steps take one product, and the steps are then written out one by one."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeAlias

import vkfuse as vf
from vkfuse import nn
from vkfuse._array import Array
from vkfuse.onnx._operators.layers import activations as functions
from vkfuse.onnx._operators.layers.precision import cast, widened
from vkfuse.onnx._operators.limits import limited
from vkfuse.onnx._operators.values import Operators, Unsupported

_Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
_Activation: TypeAlias = Callable[[Array], Array]
# From a step's share of the input and the states before it to those after it. The first state is the output.
_Step: TypeAlias = Callable[..., tuple[Array, ...]]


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
        found.append(functools.partial(function, **given))
    if len(found) < count * directions:
        raise ValueError(f"a recurrent layer takes {count} activations for each direction, not {list(names)}")
    return [found[start : start + count] for start in range(0, count * directions, count)]


def _clipped(x: Array, clip: float | None) -> Array:
    return x if clip is None else vf.clip(x, -clip, clip)


def _one_way(
    step: _Step, inputs: Array, states: tuple[Array, ...], lengths: Array | None, is_reversed: bool
) -> tuple[Array, ...]:
    """All outputs, and the last states. Past a sequence's end its outputs are zeros, and its states stay."""
    outputs, times = [], range(inputs.shape[0])
    for time in reversed(times) if is_reversed else times:
        new = step(inputs[time], *states)
        if lengths is None:
            states = new
            outputs.append(new[0])
        else:
            is_within = lengths > time
            states = tuple(vf.where(is_within, *pair) for pair in zip(new, states, strict=True))
            outputs.append(vf.where(is_within, new[0], 0))
    if lengths is not None:
        states = tuple(vf.where(lengths > 0, each, 0) for each in states)
    if not outputs:
        return vf.zeros((0, *states[0].shape), inputs.dtype), *states
    return vf.stack(outputs[::-1] if is_reversed else outputs), *states


def _recurrence(
    step_for: Callable[[int], _Step], x: Array, w: Array, r: Array, bias: Array | None, lengths: Array | None,
    initial: Sequence[Array | None], direction: _Direction, layout: int,
) -> tuple[Array, ...]:  # fmt: skip
    """`bias` is what is added to the product with the inputs."""
    directions = 2 if direction == "bidirectional" else 1
    if x.ndim != 3 or r.ndim != 3 or r.shape[0] != directions or w.shape != (*r.shape[:2], x.shape[2]):
        raise ValueError(f"a {direction} recurrent layer cannot take X {x.shape}, W {w.shape} and R {r.shape}")
    steps, runs = widened(vf.swapaxes(x, 0, 1) if layout else x), []
    zeros = vf.zeros((steps.shape[1], r.shape[2]), steps.dtype)
    for way in range(directions):
        states = tuple(zeros if each is None else widened(each[:, way] if layout else each[way]) for each in initial)
        inputs = nn.linear(steps, w[way], None if bias is None else bias[way])
        is_reversed = way == 1 or direction == "reverse"
        runs.append(_one_way(step_for(way), inputs, states, None if lengths is None else lengths[:, None], is_reversed))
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

    def step_for(way: int) -> _Step:
        (f,), weights = chosen[way], widened(r[way]).mT
        return lambda given, h: (f(_clipped(given + h @ weights, clip)),)

    return _recurrence(step_for, x, w, r, _both_biases(bias), lengths, [initial_h], direction, layout)[:output_count]


@limited(_known_activations)
def gru(
    x: Array, w: Array, r: Array, bias: Array | None = None, lengths: Array | None = None,
    initial_h: Array | None = None, *, activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (), activations: tuple[str, ...] = (), clip: float | None = None,
    direction: _Direction = "forward", hidden_size: int = 0, layout: Literal[0, 1] = 0, linear_before_reset: int = 0,
    output_count: int = 2,
) -> tuple[Array, ...]:  # fmt: skip
    chosen = _activations(activations, ["Sigmoid", "Tanh"], r.shape[0], activation_alpha, activation_beta)
    n = r.shape[-1]

    def step_for(way: int) -> _Step:
        (f, g), weights, own_bias = chosen[way], widened(r[way]), None if bias is None else bias[way, 3 * n :]

        def product(h: Array, gates: slice) -> Array:
            return nn.linear(h, weights[gates], None if own_bias is None else own_bias[gates])

        def step(given: Array, h: Array) -> tuple[Array]:
            own = product(h, slice(None if linear_before_reset else 2 * n))
            update, reset = (f(_clipped(given[:, at : at + n] + own[:, at : at + n], clip)) for at in (0, n))
            recalled = reset * own[:, 2 * n :] if linear_before_reset else product(reset * h, slice(2 * n, None))
            return ((1 - update) * g(_clipped(given[:, 2 * n :] + recalled, clip)) + update * h,)

        return step

    input_bias = None if bias is None else bias[:, : 3 * n]
    return _recurrence(step_for, x, w, r, input_bias, lengths, [initial_h], direction, layout)[:output_count]


@limited(_known_activations)
def lstm(
    x: Array, w: Array, r: Array, bias: Array | None = None, lengths: Array | None = None,
    initial_h: Array | None = None, initial_c: Array | None = None, peepholes: Array | None = None, *,
    activation_alpha: tuple[float, ...] = (), activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (), clip: float | None = None, direction: _Direction = "forward",
    hidden_size: int = 0, input_forget: int = 0, layout: Literal[0, 1] = 0, output_count: int = 3,
) -> tuple[Array, ...]:  # fmt: skip
    chosen = _activations(activations, ["Sigmoid", "Tanh", "Tanh"], r.shape[0], activation_alpha, activation_beta)
    n = r.shape[-1]

    def step_for(way: int) -> _Step:
        (f, g, squash), weights = chosen[way], widened(r[way]).mT

        def gate(sums: Array, number: int, c: Array) -> Array:
            """In the order input, output, forget."""
            own = slice(number * n, (number + 1) * n)
            return f(_clipped(sums[:, own] if peepholes is None else sums[:, own] + peepholes[way, own] * c, clip))

        def step(given: Array, h: Array, c: Array) -> tuple[Array, Array]:
            sums = given + h @ weights
            admit = gate(sums, 0, c)
            c = (1 - admit if input_forget else gate(sums, 2, c)) * c + admit * g(_clipped(sums[:, 3 * n :], clip))
            return gate(sums, 1, c) * squash(c), c

        return step

    initial = initial_h, initial_c
    return _recurrence(step_for, x, w, r, _both_biases(bias), lengths, initial, direction, layout)[:output_count]


OPERATORS: Operators = {"GRU": {7: gru}, "LSTM": {7: lstm}, "RNN": {7: rnn}}
