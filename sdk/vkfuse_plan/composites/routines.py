"""Decompositions and FFTs: composites that NumPy's functions define.

A routine's results lie end to end in one array and are views of it, so reading them one by one runs it once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from vkfuse_plan import dtypes, graph, layout, ops, plan
from vkfuse_plan.composites import FLOATS, Composite, Gradients, Use
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.dtypes import DType
from vkfuse_plan.expressions.terms import Term, call, where
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape
from vkfuse_plan.plan import Norm

_COMPLEXES = (dtypes.COMPLEX64, dtypes.COMPLEX128)
_ADJOINT_NORMS: dict[Norm, Norm] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


@dataclass(frozen=True)
class Routine:
    """`operands` and `results` spell the last axes of each array, a letter for each length. The rest are a stack.

    `k` is the lesser of `m` and `n`. For an FFT `n` is given, and `h` is `n // 2 + 1`.
    """

    compute: Callable[..., Any]
    operands: tuple[str, ...]
    results: tuple[str, ...]
    # The results that are real even if the operands are not.
    real: tuple[int, ...] = ()
    is_complex: bool = False
    takes: tuple[DType, ...] = FLOATS + _COMPLEXES
    # Whether some values raise LinAlgError.
    can_fail: bool = True

    @property
    def is_fft(self) -> bool:
        return len(self.operands[0]) == 1


def _fft(name: str, result: str, takes: tuple[DType, ...], *, is_complex: bool = True) -> Routine:
    unscaled = "forward" if name.startswith("i") else "backward"

    def compute(x: Any, **options: Any) -> Any:
        transform = getattr(np.fft, name)  # NumPy imports its fft on first use
        result = transform(x, **options)
        # The sums come before the division by their length, and may overflow where the result does not.
        if x.dtype in dtypes.WIDENED and options["norm"] != unscaled and not np.isfinite(result).all():
            return transform(x.astype(dtypes.WIDENED[x.dtype]), **options).astype(result.dtype)
        return result

    return Routine(compute, ("m",), (result,), () if is_complex else (0,), is_complex, takes, can_fail=False)


ROUTINES = {
    "cholesky": Routine(np.linalg.cholesky, ("nn",), ("nn",)),
    "det": Routine(np.linalg.det, ("nn",), ("",), can_fail=False),
    "slogdet": Routine(np.linalg.slogdet, ("nn",), ("", ""), real=(1,), can_fail=False),
    "inv": Routine(np.linalg.inv, ("nn",), ("nn",)),
    "solve": Routine(np.linalg.solve, ("nn", "nr"), ("nr",)),
    "eigh": Routine(np.linalg.eigh, ("nn",), ("n", "nn"), real=(0,)),
    "eigvalsh": Routine(np.linalg.eigvalsh, ("nn",), ("n",), real=(0,)),
    "eig": Routine(np.linalg.eig, ("nn",), ("n", "nn"), is_complex=True),
    "eigvals": Routine(np.linalg.eigvals, ("nn",), ("n",), is_complex=True),
    "qr": Routine(np.linalg.qr, ("mn",), ("mk", "kn"), can_fail=False),
    "qr_complete": Routine(functools.partial(np.linalg.qr, mode="complete"), ("mn",), ("mm", "mn"), can_fail=False),
    "svd": Routine(functools.partial(np.linalg.svd, full_matrices=False), ("mn",), ("mk", "k", "kn"), real=(1,)),
    "svd_full": Routine(np.linalg.svd, ("mn",), ("mm", "k", "nn"), real=(1,)),
    "svdvals": Routine(np.linalg.svdvals, ("mn",), ("k",), real=(0,)),
    "fft": _fft("fft", "n", _COMPLEXES),
    "ifft": _fft("ifft", "n", _COMPLEXES),
    "rfft": _fft("rfft", "h", FLOATS),
    "irfft": _fft("irfft", "n", _COMPLEXES, is_complex=False),
}


def signature(name: str, operands: Sequence[tuple[Shape, DType]], n: int = 1) -> tuple[DType, list[Shape]]:
    """The dtype that holds all of a routine's results, and their shapes."""
    routine, dtype = ROUTINES[name], operands[0][1]
    if len(operands) != len(routine.operands) or any(
        each != dtype or each not in routine.takes for _, each in operands
    ):
        given, taken = (", ".join(map(str, each)) for each in ([each for _, each in operands], routine.takes))
        raise TypeError(f"{name}: takes {len(routine.operands)} of one dtype among {taken}, not {given}")
    lengths = {"n": n, "h": n // 2 + 1} if routine.is_fft else {}
    stack: Shape | None = ()
    for (shape, _), letters in zip(operands, routine.operands, strict=True):
        if len(shape) < len(letters):
            raise LinAlgError(f"{name}: an array of shape {shape} must have at least {len(letters)} dimensions")
        if letters == "nn" and shape[-1] != shape[-2]:
            raise LinAlgError(f"{name}: the last two dimensions of shape {shape} must be square")
        pairs = zip(letters, shape[-len(letters) :], strict=True)
        fits = all(lengths.setdefault(letter, length) == length for letter, length in pairs)
        stack = layout.broadcast_shapes(stack, shape[: -len(letters)]) if fits and stack is not None else None
    if stack is None:
        shown = " and ".join(str(shape) for shape, _ in operands)
        raise ValueError(f"{name}: shapes {shown} do not fit each other")
    lengths["k"] = min(lengths.get("m", 0), lengths["n"])
    if routine.is_complex:
        dtype = dtypes.result_type(dtype, dtypes.COMPLEX64)
    elif len(routine.real) == len(routine.results):
        dtype = dtypes.finfo_of(dtype).dtype
    return dtype, [stack + tuple(lengths[letter] for letter in letters) for letters in routine.results]


def _of_nothing(name: str, number: int, shape: Shape, dtype: DType) -> Node:
    """A result for empty operands. Any that has elements is a determinant of 1, a whole basis, or an FFT of zeros."""
    if 0 not in shape and len(ROUTINES[name].results[number]) == 2:
        index = graph.positions(shape[-1], dtypes.INT32)
        identity = graph.apply("equal", graph.reshape(index, (shape[-1], 1)), index)
        return graph.cast(graph.broadcast_to(identity, shape), dtype)
    return graph.full(shape, name in ("det", "slogdet") and number == 0, dtype)


def _call(name: str, args: tuple[Node, ...], n: int = 1, norm: Norm = "backward") -> tuple[Node, ...]:
    dtype, shapes = signature(name, [(arg.shape, arg.dtype) for arg in args], n)
    sizes = list(map(math.prod, shapes))
    use = Use(COMPOSITES[name], (), (("n", n), ("norm", norm)), (ArrayType((sum(sizes),), dtype),))
    packed = Node(ops.COMPOSITE, args, shapes[0] if len(shapes) == 1 else (sum(sizes),), dtype, use)
    is_empty = any(arg.size == 0 for arg in args)
    if ROUTINES[name].can_fail and not is_empty:
        graph.announced(packed)
    results = []
    for number, shape in enumerate(shapes):
        if is_empty:
            result = _of_nothing(name, number, shape, dtype)
        else:
            result = graph.view(packed, layout.dense(shape)._replace(offset=sum(sizes[:number])))
        is_real = number in ROUTINES[name].real and dtypes.kind_of(dtype) == "c"
        results.append(graph.apply("real", result) if is_real else result)
    return tuple(results)


def linalg(name: str, *matrices: Node) -> tuple[Node, ...]:
    return _call(name, matrices)


def fft(name: str, x: Node, axis: int, n: int, norm: Norm) -> Node:
    last = len(x.shape) - 1
    return graph.move_axis(_call(name, (graph.move_axis(x, axis, last),), n, norm)[0], last, axis)


def _transformed(name: str, x: Term, n: int, norm: Norm) -> Term:
    return Term(fft(name, x.node, len(x.shape) - 1, n, norm))


def _irfft(grad: Term, n: int, norm: Norm) -> Term:
    """All but the first and the middle frequency stand for two."""
    index = Term(graph.positions(n // 2 + 1))
    spectrum = call("conj", _transformed("rfft", grad, n, _ADJOINT_NORMS[norm]))
    return where((index > 0) & (index + index < n), spectrum + spectrum, spectrum)


# The matrix of a complex transform is symmetric, so each is its own rule.
_FFT_RULES: dict[str, Callable[[Term, int, Norm], Term]] = {
    "fft": functools.partial(_transformed, "fft"),
    "ifft": functools.partial(_transformed, "ifft"),
    "rfft": lambda grad, n, norm: call("real", _transformed("fft", grad, n, norm)),
    "irfft": _irfft,
}


def _composite(name: str, routine: Routine) -> Composite:
    """A decomposition has a gradient for each of its results, which `vkfuse.linalg` puts on the views."""

    def shape(*operands: ArrayType, n: int, norm: Norm) -> list[ArrayType]:
        dtype, shapes = signature(name, operands, n)
        return [ArrayType((sum(map(math.prod, shapes)),), dtype)]

    def compute(*operands: Any, **options: Any) -> list[Any]:
        found = routine.compute(*operands, **(options if routine.is_fft else {}))
        return [np.concatenate([np.ravel(each) for each in (found if isinstance(found, tuple) else [found])])]

    def gradient(grad: Term, results: Sequence[Term], x: Term, *, n: int, norm: Norm) -> Gradients:
        # The transform has cut its operand to length, or padded it.
        found, (*stack, length) = _FFT_RULES[name](grad, n, norm), x.shape
        if (padding := length - found.shape[-1]) <= 0:
            return {0: found.part(-1, 0, length)}
        return {0: Term(graph.concat([found.node, graph.full((*stack, padding), 0, x.node.dtype)], len(stack)))}

    return Composite(name, shape, gradients=[gradient] * routine.is_fft, compute=compute, group=plan.HostGroup)


COMPOSITES = {name: _composite(name, routine) for name, routine in ROUTINES.items()}
