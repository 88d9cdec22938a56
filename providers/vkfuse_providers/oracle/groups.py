"""Each primitive group as `vkfuse_plan.plan` describes it, and each composite by its definition."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vkfuse_plan import ops, plan
from vkfuse_plan.composites import routines, transforms
from vkfuse_plan.dtypes import DTYPES, NAMES, finfo_of, kind_of
from vkfuse_plan.fusion import lowering
from vkfuse_plan.layout import Shape
from vkfuse_providers.oracle import residuals, steps, totals
from vkfuse_providers.oracle.estimate import (
    NO_ERROR,
    PRODUCT,
    SUM,
    Estimate,
    Values,
    flushed,
    magnitude,
    rounded,
    summed,
    tolerance,
    wide,
)  # fmt: skip
from vkfuse_providers.spec import OperationInfo


def _addresses(shape: Shape, strides: Sequence[int], offset: int) -> Values:
    grids = np.indices(shape, sparse=True)
    return np.asarray(sum((grid * stride for grid, stride in zip(grids, strides, strict=True) if stride), offset))


def _over(x: Estimate, shape: Shape) -> Estimate:
    return Estimate(np.broadcast_to(x.value, shape), x.error)


def _none(*_: object) -> Estimate:
    raise AssertionError("only an epilogue has results")


@dataclass(frozen=True)
class _Given:
    inputs: Sequence[Estimate]
    scalars: Sequence[bytes]

    def read(self, step: plan.Number, shape: Shape = ()) -> Estimate:
        """For a group that only moves the elements."""
        if not isinstance(step, plan.Load):
            raw = step.value if isinstance(step, plan.Constant) else self.scalars[step.index]
            return Estimate(np.ndarray((), DTYPES[step.dtype], raw))

        def strided(flat: Values) -> Values:
            strides = [flat.strides[0] * n for n in step.strides]
            return np.lib.stride_tricks.as_strided(flat[step.offset :], shape, strides, False, False)

        return self.inputs[step.operand].map(strided)

    def load(self, step: plan.Number, shape: Shape = ()) -> Estimate:
        return flushed(self.read(step, shape))

    def evaluate(
        self,
        expression: plan.Expression,
        shape: Shape,
        result: Callable[[int, Mapping[int, Estimate]], Estimate] = _none,
    ) -> list[Estimate]:
        """`result` gives the product or reduction of some number, from the steps so far."""
        values: dict[int, Estimate] = {}
        for index, step in enumerate(expression.steps):
            if isinstance(step, plan.Apply):
                table = [self.load(step.table, (step.size,))] if isinstance(step, plan.Lookup) else []
                values[index] = steps.apply(step.op, [values[arg] for arg in step.args] + table, DTYPES[step.dtype])
                wanted = {arg for later in expression.steps[index + 1 :] for arg in getattr(later, "args", ())}
                for arg in set(step.args).difference(wanted, expression.outputs):
                    del values[arg]
            elif isinstance(step, plan.Position):
                values[index] = Estimate(_addresses(shape, step.strides, step.offset).astype(step.dtype))
            else:
                values[index] = result(step.index, values) if isinstance(step, plan.Result) else self.load(step, shape)
        return [_over(values[index], shape) for index in expression.outputs]


def _reduced(op: str, x: Estimate, axes: tuple[int, ...], ddof: float = 0) -> Estimate:
    return totals.reduce(plan.Reduce(op, ddof), x, axes).map(lambda each: np.expand_dims(each, axes))


def _rowwise(group: plan.RowwiseGroup, given: _Given) -> list[Estimate]:
    def result(index: int, values: Mapping[int, Estimate]) -> Estimate:
        reduce, terms = group.reduces[index], _over(values[group.body.outputs[index]], group.shape)
        return _reduced(reduce.op, terms, group.axes, reduce.ddof)

    stored = given.evaluate(group.body, group.shape, result)[len(group.reduces) :]
    corners = [operator.itemgetter((*map(slice, shape), ...)) for shape in group.stored_shapes]
    return list(map(Estimate.map, stored, corners))


def _product(a: Estimate, b: Estimate, epilogue: plan.Expression) -> Estimate:
    dtype = DTYPES[epilogue.product_dtype(NAMES[a.value.dtype])]
    return totals.matmul(
        *(each if each.value.dtype == dtype else steps.apply(ops.CAST, [each], dtype) for each in (a, b))
    )


def _convolution(group: plan.ConvolutionGroup, given: _Given) -> Estimate:
    """The product of the filters and a matrix with a column for each window."""
    (batch, groups, *_), (_, filters, *_) = group.x.shape, group.w.shape

    def under_taps(x: Values) -> Values:
        for axis, window, n, taps, count in zip(
            (3, 5), group.windows, group.x.shape[3:], group.w.shape[3:], group.size, strict=True
        ):
            at = np.arange(taps)[:, None] * window.dilation + np.arange(count) * window.stride - window.padding
            index, between = np.divmod(at, window.spacing)
            with_zero = np.insert(x, n, 0, axis)
            x = with_zero.take(np.where((between == 0) & (index >= 0) & (index < n), index, n), axis)
        return x.swapaxes(4, 5).reshape(batch, groups, group.k, -1)

    w = given.load(group.w.load, group.w.shape).map(lambda each: each.reshape(groups, filters, group.k))
    product = _product(w, given.load(group.x.load, group.x.shape).map(under_taps), group.epilogue)
    axes = plan.ChannelsLastGroup.AXES if group.is_channels_last else range(5)
    return product.map(lambda each: each.reshape(batch, groups, filters, *group.size).transpose(axes))


def _scatter(group: plan.ScatterGroup, given: _Given) -> Estimate:
    base = given.load(group.base, group.shape)
    address, values = given.evaluate(group.body, group.updates)
    inside = (address.value >= 0) & (address.value < base.value.size)
    where, values = address.value[inside], values.map(lambda each: each[inside])

    def combined(old: Values, new: Values) -> Values:
        result = old.flatten()
        if group.combine == "add":
            np.add.at(result, where, new)
        else:
            result[where] = new
        return result.reshape(group.shape)

    error = combined(base.errors, values.errors) + (np.inf if address.error.any() else 0)
    if group.combine != "add" or kind_of(dtype := base.value.dtype) not in "fc":
        return Estimate(combined(base.value, values.value), error)
    peak = combined(magnitude(base.value), magnitude(values.value)) + error
    exact = combined(wide(base.value), wide(values.value))
    return summed(exact, error + tolerance(SUM, dtype) * peak, peak, where.size, dtype)


def _sort(group: plan.SortGroup, given: _Given) -> Estimate:
    x, error = given.read(group.x, group.shape)
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape) * (1 if group.order == "ascending" else -1)
    if group.order == "descending":
        ranks[x != x] = 1
    order = np.argsort(ranks, kind="stable")[..., : group.keep]
    most = error.max(-1, keepdims=True) if error.ndim else error
    if group.gives_indices:
        return Estimate(order, np.where(most, np.inf, 0))
    return Estimate(np.take_along_axis(x, order, -1), most)


def _near(result: Values, share: float) -> Estimate:
    """For code of which only the answer is known: a share of its largest magnitude."""
    if kind_of(result.dtype) not in "fc":
        return Estimate(result)
    return rounded(wide(result), share * magnitude(result).max() + finfo_of(result.dtype).tiny, result.dtype)


def _moved(move: Callable[..., Values], *parts: Estimate) -> Estimate:
    error = move(*(each.errors for each in parts)) if any(each.error.any() for each in parts) else NO_ERROR
    return Estimate(move(*(each.value for each in parts)), error)


def _assign(group: plan.AssignGroup, given: _Given) -> Estimate:
    def assigned(base: Values, values: Values) -> Values:
        result = base.copy()
        result.put(np.broadcast_to(_addresses(group.region, group.strides, group.offset), group.region), values)
        return result

    return _moved(assigned, given.read(group.base, group.shape), given.read(group.values, group.region))


def _fused_matmul(group: plan.FusedMatmulGroup, given: _Given) -> list[Estimate]:
    as_matrices = operator.methodcaller("reshape", (*group.batch, -1, group.k))
    a, b = (flushed(given.evaluate(*each)[0].map(as_matrices)) for each in group.operands)
    return given.evaluate(
        group.epilogue, group.shape, lambda *_: _product(a, b.map(np.matrix_transpose), group.epilogue)
    )


def _fft(group: plan.FftGroup, given: _Given) -> Estimate:
    """Any element may have the whole error of its line."""
    (x,) = given.evaluate(group.body, group.shape)
    axis, n, dtype = group.axis, group.n, transforms.result_dtype(group.name, x.value.dtype)
    exact = getattr(np.fft, group.name)(wide(x.value), n, axis, group.norm)
    gain = abs(getattr(np.fft, group.name)([1.0], n, norm=group.norm)[0]) * (2 if group.name == "irfft" else 1)
    peak = magnitude(exact).max(axis, keepdims=True) + finfo_of(dtype).tiny
    norm = peak * np.linalg.norm(exact / peak, axis=axis, keepdims=True)
    error = gain * x.errors.sum(axis, keepdims=True) + 2 * finfo_of(dtype).eps * math.log2(n) * norm
    error = np.where(np.isfinite(error), error + finfo_of(dtype).tiny, np.inf)
    return rounded(exact, np.broadcast_to(error, exact.shape), dtype)


def _of_primitive(group: plan.Group, given: _Given) -> list[Estimate]:
    match group:
        case plan.ElementwiseGroup():
            return given.evaluate(group.body, group.shape)
        case plan.ReductionGroup():
            pairs = zip(group.reduces, given.evaluate(group.body, group.shape), strict=True)
            results = [totals.reduce(*each, group.axes) for each in pairs]
            return given.evaluate(group.epilogue, group.kept, lambda index, _: results[index])
        case plan.RowwiseGroup():
            return _rowwise(group, given)
        case plan.ConvolutionGroup():
            return given.evaluate(group.epilogue, group.shape, lambda *_: _convolution(group, given))
        case plan.MatmulGroup():
            a = given.load(group.a, (*group.batch, group.m, group.k))
            b = given.load(group.b, (*group.batch, group.k, group.n))
            return given.evaluate(group.epilogue, group.shape, lambda *_: _product(a, b, group.epilogue))
        case plan.FusedMatmulGroup():
            return _fused_matmul(group, given)
        case plan.AssignGroup():
            return [_assign(group, given)]
        case plan.ScanGroup():
            return [totals.scan(group.op, given.evaluate(group.body, group.shape)[0], group.axis)]
        case plan.FftGroup():
            return given.evaluate(group.epilogue, group.transformed, lambda *_: _fft(group, given))
        case plan.ScatterGroup():
            return [_scatter(group, given)]
        case plan.ConcatGroup():
            parts = [given.read(part.load, part.shape) for part in group.parts]
            return [_moved(lambda *each: np.concatenate(each, group.axis), *parts)]
        case plan.SortGroup():
            return [_sort(group, given)]
    raise NotImplementedError(f"the oracle has no rule for {group.kind} groups")


def _by_definition(group: plan.Pattern, given: _Given) -> list[Estimate]:
    """The errors of each primitive group are carried into the next. Flat."""
    slots = dict(enumerate(given.inputs))
    for call in lowering.lower(group, as_formula=True).calls:
        found = _of_primitive(
            call.group, _Given([slots[i] for i in call.inputs], [given.scalars[i] for i in call.scalars])
        )
        slots.update(zip(call.outputs, [each.map(np.ravel) for each in found], strict=True))
    return [slots[len(given.inputs) + number] for number in range(len(group.results()))]


def _of_composite(group: plan.BaseComposite, given: _Given, operations: Mapping[str, OperationInfo]) -> list[Estimate]:
    name, arrays, _, options, outputs = group.signature()
    operands = [given.read(each.load, each.shape).value for each in arrays]
    if isinstance(group, plan.CovarianceGroup):  # its stated tolerance is far below what its definition would allow
        x, weights, *_ = (*operands, None)
        return [totals.covariance(x, weights, **options)]
    if isinstance(group, plan.Pattern):
        pairs = zip(_by_definition(group, given), outputs, strict=True)
        return [flat.map(operator.methodcaller("reshape", output.shape)) for flat, output in pairs]
    if isinstance(group, plan.CustomGroup):
        found = operations[name].results(group, [each.copy() for each in operands])
        return [_near(np.asarray(each), operations[name].tolerance) for each in found]
    compute, dtype = (routines.COMPOSITES | transforms.COMPOSITES)[name].compute, DTYPES[outputs[0].dtype]
    assert compute is not None
    return [_near(each.astype(dtype), tolerance(PRODUCT, dtype)) for each in compute(*operands, **options)]


def satisfies_equations(group: plan.Group, inputs: Sequence[Values], result: Values) -> bool:
    """Whether the group is a factorisation or a solve, and its flat result has a small enough residual."""
    if not (isinstance(group, plan.HostGroup) and group.routine in residuals.RESIDUALS):
        return False
    given = _Given(list(map(Estimate, inputs)), ())
    operands = [given.read(each.load, each.shape).value for each in group.operands]
    _, shapes = routines.signature(group.routine, [(each.shape, each.dtype) for each in operands])
    parts = np.split(result, np.cumsum([math.prod(shape) for shape in shapes[:-1]], dtype=int))
    return residuals.ratio(group.routine, operands, list(map(np.reshape, parts, shapes))) <= residuals.MAX_RATIO


def expected_at(
    group: plan.ElementwiseGroup, inputs: Sequence[Values], scalars: Sequence[bytes], indices: Values
) -> list[Estimate]:
    """Only the elements at some flat indices, in memory that goes with their number."""
    places, arrays, picked = np.unravel_index(indices, group.shape or 1), list(inputs), list(group.body.steps)
    for number, step in enumerate(picked):
        if isinstance(step, plan.Load | plan.Position):
            moves = (place * stride for place, stride in zip(places, step.strides, strict=False))
            at = sum(moves, np.full(len(indices), step.offset))
            picked[number] = plan.Load(step.dtype, len(arrays), 0, (1,))
            arrays.append(inputs[step.operand][at] if isinstance(step, plan.Load) else at.astype(step.dtype))
    body = plan.Expression(tuple(picked), group.body.outputs)
    return expected(plan.ElementwiseGroup((len(indices),), body), arrays, scalars, {})


def expected(
    group: plan.Group, inputs: Sequence[Values], scalars: Sequence[bytes], operations: Mapping[str, OperationInfo]
) -> list[Estimate]:
    """Each result in its own shape, from flat `inputs`."""
    given = _Given(list(map(Estimate, inputs)), scalars)
    with np.errstate(all="ignore"):
        return (
            _of_composite(group, given, operations)
            if isinstance(group, plan.BaseComposite)
            else _of_primitive(group, given)
        )
