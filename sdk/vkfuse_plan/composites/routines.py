"""Decompositions: composites that NumPy's functions define.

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
from vkfuse_plan.composites import FLOATS, Composite, Use, eliminations
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.dtypes import DType
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape

# A GPU takes `eigh` and `svd` for stacks of matrices with up to so many values.
MAX_SMALL_VALUES = 64
_COMPLEXES = (dtypes.COMPLEX64, dtypes.COMPLEX128)


@dataclass(frozen=True)
class Routine:
    """`operands` and `results` spell the last axes of each array, a letter for each length. The rest are a stack.

    `k` is the lesser of `m` and `n`.
    """

    compute: Callable[..., Any]
    operands: tuple[str, ...]
    results: tuple[str, ...]
    # The results that are real even if the operands are not.
    real: tuple[int, ...] = ()
    is_complex: bool = False
    takes: tuple[DType, ...] = FLOATS + _COMPLEXES
    # The message of the LinAlgError that some values raise, if any do.
    failure: str | None = None


_NO_EIGENVALUES, _NO_SVD = "Eigenvalues did not converge", "SVD did not converge: the matrix holds NaN or infinity"
_REDUCED_SVD = functools.partial(np.linalg.svd, full_matrices=False)

ROUTINES = {
    "cholesky": Routine(np.linalg.cholesky, ("nn",), ("nn",), failure="Matrix is not positive definite"),
    "det": Routine(np.linalg.det, ("nn",), ("",)),
    "slogdet": Routine(np.linalg.slogdet, ("nn",), ("", ""), real=(1,)),
    "inv": Routine(np.linalg.inv, ("nn",), ("nn",), failure=eliminations.SINGULAR),
    "solve": Routine(np.linalg.solve, ("nn", "nr"), ("nr",), failure=eliminations.SINGULAR),
    "solve_lower": Routine(eliminations.solve_lower, ("nn", "nr"), ("nr",), failure=eliminations.SINGULAR),
    "lu_factor": Routine(eliminations.lu_factor, ("mn",), ("mn", "k")),
    "swap_elements": Routine(eliminations.swap_elements, ("p", "m"), ("m",), takes=FLOATS),
    "eigh": Routine(np.linalg.eigh, ("nn",), ("n", "nn"), real=(0,), failure=_NO_EIGENVALUES),
    "eigvalsh": Routine(np.linalg.eigvalsh, ("nn",), ("n",), real=(0,), failure=_NO_EIGENVALUES),
    "eig": Routine(np.linalg.eig, ("nn",), ("n", "nn"), is_complex=True, failure=_NO_EIGENVALUES),
    "eigvals": Routine(np.linalg.eigvals, ("nn",), ("n",), is_complex=True, failure=_NO_EIGENVALUES),
    "qr": Routine(np.linalg.qr, ("mn",), ("mk", "kn")),
    "qr_complete": Routine(functools.partial(np.linalg.qr, mode="complete"), ("mn",), ("mm", "mn")),
    "svd": Routine(_REDUCED_SVD, ("mn",), ("mk", "k", "kn"), real=(1,), failure=_NO_SVD),
    "svd_full": Routine(np.linalg.svd, ("mn",), ("mm", "k", "nn"), real=(1,), failure=_NO_SVD),
    "svdvals": Routine(np.linalg.svdvals, ("mn",), ("k",), real=(0,), failure=_NO_SVD),
}


def failure_of(group: plan.Group) -> str | None:
    """The message of the LinAlgError that the group can raise."""
    routine = ROUTINES.get(group.routine) if isinstance(group, plan.HostGroup) else None
    return routine.failure if routine else None


def signature(name: str, operands: Sequence[tuple[Shape, DType]]) -> tuple[DType, list[Shape]]:
    """The dtype that holds all of a routine's results, and their shapes."""
    routine, dtype = ROUTINES[name], operands[0][1]
    if len(operands) != len(routine.operands) or any(
        each != dtype or each not in routine.takes for _, each in operands
    ):
        given, taken = (", ".join(map(str, each)) for each in ([each for _, each in operands], routine.takes))
        raise TypeError(f"{name}: takes {len(routine.operands)} of one dtype among {taken}, not {given}")
    lengths: dict[str, int] = {}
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
    lengths["k"] = min(lengths.get("m", 0), lengths.get("n", 0))
    if routine.is_complex:
        dtype = dtypes.result_type(dtype, dtypes.COMPLEX64)
    elif len(routine.real) == len(routine.results):
        dtype = dtypes.finfo_of(dtype).dtype
    return dtype, [stack + tuple(lengths[letter] for letter in letters) for letters in routine.results]


def _of_nothing(name: str, number: int, shape: Shape, dtype: DType) -> Node:
    """A result for empty operands. Any that has elements is a determinant of 1 or a whole basis."""
    if 0 not in shape and len(ROUTINES[name].results[number]) == 2:
        index = graph.positions(shape[-1], dtypes.INT32)
        identity = graph.apply("equal", graph.reshape(index, (shape[-1], 1)), index)
        return graph.cast(graph.broadcast_to(identity, shape), dtype)
    return graph.full(shape, name in ("det", "slogdet") and number == 0, dtype)


def linalg(name: str, *args: Node) -> tuple[Node, ...]:
    dtype, shapes = signature(name, [(arg.shape, arg.dtype) for arg in args])
    sizes = list(map(math.prod, shapes))
    use = Use(COMPOSITES[name], (), (), (ArrayType((sum(sizes),), dtype),))
    packed = Node(ops.COMPOSITE, args, shapes[0] if len(shapes) == 1 else (sum(sizes),), dtype, use)
    is_empty = any(arg.size == 0 for arg in args)
    if ROUTINES[name].failure and not is_empty:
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


def _composite(name: str, routine: Routine) -> Composite:
    """A decomposition has a gradient for each of its results, which `vkfuse.linalg` puts on the views."""

    def shape(*operands: ArrayType, **_: object) -> list[ArrayType]:
        dtype, shapes = signature(name, operands)
        return [ArrayType((sum(map(math.prod, shapes)),), dtype)]

    def compute(*operands: Any, **_: object) -> list[Any]:
        found = routine.compute(*operands)
        return [np.concatenate([np.ravel(each) for each in (found if isinstance(found, tuple) else [found])])]

    return Composite(name, shape, compute=compute, group=plan.HostGroup)


COMPOSITES = {name: _composite(name, routine) for name, routine in ROUTINES.items()}
