"""Optimisers with PyTorch's defaults and results, as functions of nested parameters and their state."""

import abc
import math
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from vkfuse._array import Array, Like, copy_of, wrap
from vkfuse._autodiff.grad import PARAMETERS, is_numeric
from vkfuse._conversion import as_operand
from vkfuse._core.tracing import tracing
from vkfuse._core.trees import Outline, flatten, leaves_like, unflatten
from vkfuse._functions import control
from vkfuse._functions import namespace as xp
from vkfuse._traced_numbers import LiveFloat
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.dtypes import DType
from vkfuse_plan.errors import TracingError
from vkfuse_plan.graph import Node, Unknown

__all__ = ["SGD", "AdamW", "Optimizer"]

Params = TypeVar("Params")
State: TypeAlias = dict[str, Any]


def _require(name: str, is_met: bool, what: str, value: object) -> None:
    if not is_met:
        raise ValueError(f"{name}: {what}, not {value}")


def _on_host(x: Array) -> float:
    known = x.node.attr
    return float(known.item() if isinstance(known, np.generic) else x)


def _rate(lr: Like, dtype: DType) -> Array:
    """`lr` in `dtype`. A float64 is cast on the host, or it would take every update to the CPU on some GPUs."""
    operand = as_operand(lr)
    if isinstance(operand, Node):
        unknown, tracer = operand.attr, tracing.get()
        if operand.op == ops.CONSTANT or (type(unknown) is Unknown and unknown.is_scalar):
            return wrap(graph.constant(operand.attr, dtype))
        if type(unknown) is Unknown and tracer is not None and operand.dtype == dtypes.FLOAT64:
            return wrap(tracer.scalar(tracer.step(_on_host, unknown.number), dtype))
    return wrap(graph.cast(operand, dtype), lr)


def _young(x: Array) -> Array:
    """`x`, which will not flush by itself: that would split the one plan with which an update ends anyway."""
    return copy_of(x, wrap(x.node))


class Optimizer(abc.ABC):
    """A state is a dict of arrays: `step` if the method counts, and a tree like the parameters for each buffer.

    Buffers of 16-bit parameters are float32, and `rounding` carries over the part of an update that rounding drops.
    A parameter whose gradient is None sits the step out, as in PyTorch. From then on, `own_step` counts its steps.
    """

    lr: float

    @property
    @abc.abstractmethod
    def _buffers(self) -> tuple[str, ...]: ...

    @property
    @abc.abstractmethod
    def _counts_steps(self) -> bool: ...

    @abc.abstractmethod
    def _factors(self, step: Array) -> tuple[Array, ...]:
        """What all parameters share in the step with this number, which is 1 for the first."""

    @abc.abstractmethod
    def _direction(self, x: Array, grad: Array, *state: Array) -> tuple[Array, ...]:
        """What `lr` multiplies, and the new buffers. `state` is the old buffers and then the factors."""

    def _parameters(self, params: Any) -> tuple[Outline, list[Array | None]]:
        leaves: list[Any] = []
        outline = flatten(params, leaves, PARAMETERS)
        for leaf in leaves:
            if not (leaf is None or is_numeric(leaf)):
                what = f"parameters are arrays in lists, tuples and dicts, not a {type(leaf).__name__}"
                raise TypeError(f"{type(self).__name__}: {what}")
        arrays = [None if leaf is None else xp.asarray(leaf) for leaf in leaves]
        for x in arrays:
            if x is not None and dtypes.kind_of(x.dtype) != "f":
                raise TypeError(f"{type(self).__name__}: parameters must be real floats, not {x.dtype}")
        return outline, arrays

    def _beside(self, x: Array, leaf: Any, what: str) -> Array:
        if isinstance(leaf, Array | np.ndarray | np.generic | complex) and np.iscomplexobj(leaf):
            raise TypeError(f"{type(self).__name__}: {what} must be real, as the parameters are")
        found = (
            None if leaf is None else xp.asarray(_young(leaf) if type(leaf) is Array else leaf, dtypes.working(x.dtype))
        )
        if found is None or found.shape != x.shape:
            given = "None" if found is None else f"shape {found.shape}"
            raise ValueError(f"{type(self).__name__}: {what} has {given} for a parameter of shape {x.shape}")
        return found

    def init(self, params: Any) -> State:
        outline, arrays = self._parameters(params)

        def zeros(x: Array | None) -> Array | None:
            return None if x is None else xp.zeros(x.shape, dtypes.working(x.dtype))

        state: State = {name: unflatten(outline, map(zeros, arrays)) for name in self._buffers}
        if self._counts_steps:
            state["step"] = xp.zeros((), dtypes.INT32)
        if halves := [x for x in arrays if x is not None and dtypes.is_narrow(x.dtype)]:
            state["rounding"] = list(map(zeros, halves))
        return _evaluated(state)

    def update(self, params: Params, grads: Any, state: State, lr: "Like | None" = None) -> tuple[Params, State]:
        """The new parameters and state, submitted as one plan. `lr` is a number or a 0-d array, for this step only."""
        name, lr = type(self).__name__, self.lr if lr is None else lr

        def checked(rate: Any) -> float:
            _require(name, float(rate) >= 0, "lr must not be negative", rate)
            return float(rate)

        if type(lr) is LiveFloat:
            lr.tracer.step(checked, lr.number)
        elif isinstance(lr, Array):
            is_number = not lr.shape and dtypes.kind_of(lr.dtype) in "iuf"
            _require(name, is_number, "lr must be one real number", (lr.dtype, lr.shape))
        else:
            lr = checked(lr)
        outline, arrays = self._parameters(params)
        halves = [x for x in arrays if x is not None and dtypes.is_narrow(x.dtype)]
        keys = {*self._buffers, *["step"] * self._counts_steps, *["rounding"] * bool(halves)}
        found = sorted(state.keys() - {"own_step"}) if isinstance(state, dict) else type(state).__name__
        _require(name, found == sorted(keys), f"state must be init's dict with the keys {sorted(keys)}", found)
        given = {"grads": grads} | {buffer: state[buffer] for buffer in self._buffers}
        columns = [leaves_like(outline, tree, f"{name}: {what}") for what, tree in given.items()]
        remainders = iter(leaves_like(flatten(halves, []), state.get("rounding", []), f"{name}: rounding"))
        step = xp.asarray(state["step"]) if self._counts_steps else None
        new: State = {} if step is None else {"step": _next(step)}
        used = {dtypes.working(x.dtype) for x in arrays if x is not None}
        rates = {dtype: _rate(lr, dtype) for dtype in used}
        shared = {dtype: self._factors(new["step"].astype(dtype)) if new else () for dtype in used}

        def moved(x: Array | None, own_step: "Like | None", grad: Any, *leaves: Any) -> list[Array | None]:
            """The parameter, its buffers and its own step."""
            if x is None:
                return [None] * (len(given) + 1)
            old = [self._beside(x, leaf, what) for leaf, what in zip(leaves, self._buffers, strict=True)]
            remainder = self._beside(x, next(remainders), "rounding") if dtypes.is_narrow(x.dtype) else None
            own = None if own_step is None else xp.asarray(own_step)
            if grad is None:
                rounded, buffers, own = _young(x), old, step if own is None else own
                own = None if own is None else _young(own)
            else:
                exact = _young(x) if remainder is None else _young(x) + remainder
                own = None if own is None else _next(own)
                factors = shared[exact.dtype] if own is None else self._factors(own.astype(exact.dtype))
                direction, *buffers = self._direction(exact, self._beside(x, grad, "grads"), *old, *factors)
                exact = exact - rates[exact.dtype] * direction
                rounded = copy_of(x, exact.astype(x.dtype))
                remainder = None if remainder is None else copy_of(remainder, exact - rounded)
            if remainder is not None:
                new.setdefault("rounding", []).append(remainder)
            # A 0-d array must not become a scalar, which to `jit` is another signature.
            return [rounded, *map(copy_of, old, buffers), own]

        own_steps = leaves_like(outline, state.get("own_step"), f"{name}: own_step")
        rows = list(map(moved, arrays, own_steps, *columns))
        updated, *trees, own = (unflatten(outline, (row[number] for row in rows)) for number in range(len(given) + 1))
        new |= dict(zip(self._buffers, trees, strict=True))
        if any(row[-1] is not None for row in rows):
            new["own_step"] = own
        return _evaluated((updated, {key: new[key] for key in state if key in new} | new))


def _next(step: Array) -> Array:
    return copy_of(step, step + 1)


def _evaluated(tree: Params) -> Params:
    """Left lazy, each step would lengthen the graph of the next, and be a new plan."""
    flatten(tree, leaves := list[Any](), PARAMETERS)
    control.eval(*(leaf for leaf in leaves if leaf is not None))
    return tree


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent, as `torch.optim.SGD`."""

    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        _settle_numbers(self, "lr", "momentum", "dampening", "weight_decay")
        is_possible = not self.nesterov or (self.momentum > 0 and self.dampening == 0)
        _require("SGD", is_possible, "nesterov needs momentum and no dampening", (self.momentum, self.dampening))

    @property
    def _buffers(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    @property
    def _counts_steps(self) -> bool:
        return bool(self.momentum and self.dampening)

    def _factors(self, step: Array) -> tuple[Array, ...]:
        """The first gradient is not dampened."""
        return (xp.where(step == 1, xp.asarray(1, step.dtype), 1 - self.dampening),)

    def _direction(self, x: Array, grad: Array, *state: Array) -> tuple[Array, ...]:
        if self.weight_decay:
            grad = grad + self.weight_decay * x
        if not self.momentum:
            return (grad,)
        velocity = self.momentum * state[0] + (state[1] * grad if self.dampening else grad)
        return grad + self.momentum * velocity if self.nesterov else velocity, velocity


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2

    _buffers = "exp_avg", "exp_avg_sq"
    _counts_steps = True

    def __post_init__(self) -> None:
        _settle_numbers(self, "lr", "eps", "weight_decay")
        object.__setattr__(self, "betas", betas := tuple(map(float, self.betas)))
        is_valid = len(betas) == 2 and all(0 <= beta < 1 for beta in betas)
        _require("AdamW", is_valid, "betas must be two numbers from 0 to below 1", betas)

    def _factors(self, step: Array) -> tuple[Array, ...]:
        """`1 / (1 - beta ** step)`, without the cancellation that would cost float32 three of its digits.

        The second is a root, since it could make the mean square overflow.
        """
        first, second = (-1 / xp.expm1(step * (math.log(beta) if beta else -math.inf)) for beta in self.betas)
        return first, xp.sqrt(second)

    def _direction(self, x: Array, grad: Array, *state: Array) -> tuple[Array, ...]:
        (mean, mean_square, mean_factor, root_factor), (beta1, beta2) = state, self.betas
        mean = beta1 * mean + (1 - beta1) * grad
        mean_square = beta2 * mean_square + (1 - beta2) * grad * grad
        direction = mean * mean_factor / (xp.sqrt(mean_square) * root_factor + self.eps)
        return direction + self.weight_decay * x if self.weight_decay else direction, mean, mean_square


def _settle_numbers(optimizer: Optimizer, *names: str) -> None:
    """As Python's floats, since one of NumPy's would widen the update to float64."""
    for name in names:
        if not is_numeric(given := getattr(optimizer, name)) or np.ndim(given):
            what = f"{name} must be one number: parameters go to init and update"
            raise TypeError(f"{type(optimizer).__name__}: {what}")
        if isinstance(given, LiveFloat):
            what = f"{name} is fixed, so it cannot come from an argument: pass a changing lr to update"
            raise TracingError(f"jit: {type(optimizer).__name__}'s {what}")
        object.__setattr__(optimizer, name, value := float(given))
        _require(type(optimizer).__name__, value >= 0, f"{name} must not be negative", value)
