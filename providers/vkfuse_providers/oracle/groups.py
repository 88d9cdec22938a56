"""Each kind of group, by its definition in `vkfuse_plan.plan`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vkfuse_plan import ops, plan, routines
from vkfuse_plan.dtypes import DTYPES, NAMES
from vkfuse_plan.layout import Shape
from vkfuse_providers.oracle import steps, totals
from vkfuse_providers.oracle.estimate import (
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
    inputs: Sequence[Values]
    scalars: Sequence[bytes]

    def exactly(self, step: plan.Number, shape: Shape = ()) -> Values:
        if isinstance(step, plan.Load):
            flat = self.inputs[step.operand][step.offset :]
            return np.lib.stride_tricks.as_strided(flat, shape, [flat.itemsize * n for n in step.strides], False, False)
        return np.ndarray((), step.dtype, step.value if isinstance(step, plan.Constant) else self.scalars[step.index])

    def load(self, step: plan.Number, shape: Shape = ()) -> Estimate:
        return flushed(Estimate(self.exactly(step, shape)))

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


def _do(op: str, *args: Estimate) -> Estimate:
    return steps.apply(op, args, args[0].value.dtype)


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
    return product.map(lambda each: each.reshape(group.shape))


def _power_step(group: plan.PowerStepGroup, given: _Given) -> Estimate:
    """Each column is scaled by a power of two, since the squares of float32 may leave its range and the length not."""
    p = totals.matmul(given.load(group.a, (group.m, group.k)), given.load(group.b, (group.k, group.n)))
    eps = given.load(group.eps)
    if group.a.dtype == "float32":
        exponents = np.frexp(np.maximum(abs(p.value).max(0), np.sqrt(abs(eps.value))))[1]
        factor = Estimate(np.ldexp(np.float32(1), -exponents.clip(-126, 126)))
        p, eps = _do("multiply", p, factor), _do("multiply", _do("multiply", eps, factor), factor)
    return _do("divide", p, _do("sqrt", _do("add", _reduced("sum", _do("square", p), (0,)), eps)))


def _image_normalize(group: plan.ImageNormalizeGroup, given: _Given) -> Estimate:
    x = steps.apply(ops.CAST, [given.load(group.x, group.shape)], DTYPES[group.dtype])
    spread = _reduced("var", x, group.axes)
    if group.eps is not None:
        spread = _do("add", spread, given.load(group.eps))
    result = _do("divide", _do("subtract", x, _reduced("mean", x, group.axes)), _do("sqrt", spread))
    for op, number in (("multiply", group.gain), ("add", group.bias), ("pow", group.gamma)):
        if op == "pow" and number is not None:
            result = _do("maximum", result, Estimate(np.zeros((), group.dtype)))
        result = result if number is None else _do(op, result, given.load(number))
    return result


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
    if group.combine != "add" or (dtype := base.value.dtype).kind not in "fc":
        return Estimate(combined(base.value, values.value), error)
    peak = combined(magnitude(base.value), magnitude(values.value)) + error
    exact = combined(wide(base.value), wide(values.value))
    return summed(exact, error + tolerance(SUM, dtype) * peak, peak, where.size, dtype)


def _sort(group: plan.SortGroup, x: Values) -> Values:
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape) * (1 if group.order == "ascending" else -1)
    if group.order == "descending":
        ranks[x != x] = 1
    order = np.argsort(ranks, kind="stable")[..., : group.keep]
    return order if group.gives_indices else np.take_along_axis(x, order, -1)


def _near(result: Values, share: float) -> Estimate:
    """For code of which only the answer is known: a share of its largest magnitude."""
    if result.dtype.kind not in "fc":
        return Estimate(result)
    return rounded(wide(result), share * magnitude(result).max() + np.finfo(result.dtype).tiny, result.dtype)


def _host(group: plan.HostGroup, given: _Given) -> Estimate:
    routine, dtype = routines.ROUTINES[group.routine], DTYPES[group.result.dtype]
    operands = [given.exactly(each.load, each.shape) for each in group.operands]
    found = routine.compute(*operands, **({"n": group.n, "norm": group.norm} if routine.is_fft else {}))
    parts = [np.ravel(each) for each in (found if isinstance(found, tuple) else [found])]
    return _near(np.concatenate(parts).astype(dtype), tolerance(PRODUCT, dtype))


def _one_result(group: plan.Group, given: _Given, operations: Mapping[str, OperationInfo]) -> Estimate:
    match group:
        case plan.CovarianceGroup():
            x = given.exactly(group.x, (group.rows, group.columns))
            weights = None if group.weights is None else given.exactly(group.weights, (group.rows,))
            return totals.covariance(x, weights, group.ddof, group.nan_policy, DTYPES[group.dtype])
        case plan.ImageNormalizeGroup():
            return _image_normalize(group, given)
        case plan.PowerStepGroup():
            return _power_step(group, given)
        case plan.ExplainedVarianceGroup():
            q = given.load(group.q, (group.rows, group.columns))
            terms = _do("multiply", q, totals.matmul(given.load(group.g, (group.rows, group.rows)), q))
            return totals.reduce(plan.Reduce("sum"), terms, (0,))
        case plan.AssignGroup():
            result = given.exactly(group.base, group.shape).copy()
            addresses = np.broadcast_to(_addresses(group.region, group.strides, group.offset), group.region)
            result.put(addresses, given.exactly(group.values, group.region))
            return Estimate(result)
        case plan.ScanGroup():
            return totals.scan(group.op, given.evaluate(group.body, group.shape)[0], group.axis)
        case plan.ScatterGroup():
            return _scatter(group, given)
        case plan.ConcatGroup():
            return Estimate(np.concatenate([given.exactly(part.load, part.shape) for part in group.parts], group.axis))
        case plan.SortGroup():
            return Estimate(_sort(group, given.exactly(group.x, group.shape)))
        case plan.HostGroup():
            return _host(group, given)
        case plan.CustomGroup():
            operation, operands = operations[group.name], [given.exactly(x.load, x.shape) for x in group.operands]
            result = operation.compute(*(each.copy() for each in operands), **dict(group.options))
            return _near(np.asarray(result), operation.tolerance)
    raise NotImplementedError(f"the oracle has no rule for {group.kind} groups")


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
    given = _Given(inputs, scalars)
    with np.errstate(all="ignore"):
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
        return [_one_result(group, given, operations)]
