"""Plugins with faults, and one that is as far from NumPy as it is allowed to be."""

import mmap
import os
import sys
from types import ModuleType

import numpy as np

from vkfuse_plan import ops, plan
from vkfuse_providers.arrays import ArrayProvider, numpy_task
from vkfuse_providers.spec import Declined, Example, OperationInfo, ProviderInfo, Replacement, hookimpl


def plugin(**hooks):
    module = ModuleType("plugin")
    vars(module).update({name: hookimpl(lambda answer=answer: answer) for name, answer in hooks.items()})
    module.VKFUSE_API_VERSION = 1
    return module


class Sound(ArrayProvider):
    """Elementwise groups and sums of float32. Each subclass spoils one thing."""

    def __init__(self):
        super().__init__(np)

    def check_array(self, slot):
        if slot.dtype not in ("float32", "bool"):
            raise Declined("float32 only")

    def accept(self, *expressions):
        for step in (step for each in expressions for step in each.steps if isinstance(step, plan.Apply)):
            if step.op not in (*ops.UFUNCS, ops.WHERE, ops.CAST):
                raise Declined(f"no {step.op}")

    def apply(self, step, args):
        if step.op in (ops.WHERE, ops.CAST):
            return np.where(*args) if step.op == ops.WHERE else args[0].astype(step.dtype)
        is_wide = args[0].dtype.kind == "f" and step.op != "nextafter"
        return ops.UFUNCS[step.op].ufunc(*(x.astype(float) if is_wide else x for x in args)).astype(step.dtype)

    def total(self, x, axes):
        return x.sum(axes, float).astype(x.dtype)

    def fused_elementwise(self, group):
        self.accept(group.body)
        return self.task(group, lambda operands: operands.evaluate(group.body, group.shape, self.apply))

    def fused_reduction(self, group):
        self.accept(group.body, group.epilogue)
        if {each.op for each in group.reduces} != {"sum"}:
            raise Declined("sums only")

        def compute(operands):
            totals = [self.total(x, group.axes) for x in operands.evaluate(group.body, group.shape, self.apply)]
            return operands.evaluate(group.epilogue, group.kept, self.apply, totals)

        return self.task(group, compute)


class Rough(Sound):
    """Every function is `ULPS` out, up or down, sums are nearly 1e-6 out, and subnormals flush."""

    ULPS = 3

    def apply(self, step, args):
        args = [np.where(abs(x) < 2.0**-126, x * 0, x) if x.dtype.kind == "f" else x for x in args]
        result = np.asarray(super().apply(step, args))
        if result.dtype == bool or ops.COSTS[step.op] == ops.LIGHT or step.op == "nextafter":
            return result
        bits = result.view(np.int32)
        moved = (bits + self.ULPS * (1 - (bits & 2))).view(np.float32)
        return np.where((abs(result) > 1e-37) & (abs(result) < 1e38), moved, result)

    def total(self, x, axes):
        return (x.sum(axes, float) + 9e-7 * np.nan_to_num(abs(x), posinf=0).sum(axes, float)).astype(x.dtype)


class TooRough(Rough):
    ULPS = 6


class LosesNaN(Sound):
    def apply(self, step, args):
        return np.fmax(*args) if step.op == "maximum" else super().apply(step, args)


class LosesSignOfZero(Sound):
    def apply(self, step, args):
        return 0 - args[0] if step.op == "negative" else super().apply(step, args)


class AddsInSingle(Sound):
    def total(self, x, axes):
        return np.ascontiguousarray(x).sum(axes)


class IgnoresStrides(Sound):
    def fused_elementwise(self, group):
        strides = [tuple(map(abs, step.strides)) for step in group.body.indexed]
        steps = group.body.restrided(strides).steps
        steps = [plan.Load(x.dtype, x.operand, 0, x.strides) if isinstance(x, plan.Load) else x for x in steps]
        return super().fused_elementwise(plan.ElementwiseGroup(group.shape, plan.Expression(steps, group.body.outputs)))


class ComputesInPlace(Sound):
    def apply(self, step, args):
        result = super().apply(step, args)
        if step.op == "exp":
            args[0][...] = result
        return result


class KeepsScalars(Sound):
    def task(self, group, compute):
        task, first = super().task(group, compute), []
        return lambda inputs, outputs, scalars: task(inputs, outputs, (first.append(scalars), first[0])[1])


class WritesNothing(Sound):
    def task(self, group, compute):
        return lambda *_: ()


class DeclinesAll(Sound):
    def task(self, group, compute):
        raise Declined("not today")


class Widens(Sound):
    def total(self, x, axes):
        return x.sum(axes, float)


class KeepsResults(Sound):
    def total(self, x, axes):
        vars(self).setdefault("kept", []).append(result := super().total(x, axes).copy())
        return result


class NeverFrees(Sound):
    def free(self, buffer):
        pass


class LosesDescriptors(Sound):
    def forget(self, segment):
        vars(self).setdefault("kept", []).append(open(os.devnull))  # noqa: SIM115


class LosesPages(Sound):
    """Memory that neither Python nor its counters see, as a driver's."""

    def allocate(self, nbytes):
        vars(self).setdefault("kept", []).append(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        return super().allocate(nbytes)


class Overruns(Sound):
    def allocate(self, nbytes):
        self.last = super().allocate(nbytes)
        return self.last

    def apply(self, step, args):
        self.last.staged[0] = 0
        return super().apply(step, args)


class Varies(Sound):
    def total(self, x, axes):
        self.way = -getattr(self, "way", np.float32(np.inf))
        return np.nextafter(total := super().total(x, axes), np.where(np.isfinite(total), self.way, total))


class IgnoresStart(Sound):
    def download(self, buffer, start, out):
        return super().download(buffer, 0, out)


class JoinsColumns(Sound):
    def check_array(self, slot):
        pass

    def concat(self, group):
        def compute(operands):
            parts = [operands.load(part.load, part.shape) for part in group.parts]
            return [np.concatenate([x.reshape(x.shape[0], -1).T.ravel() for x in parts]).reshape(group.shape[::-1]).T]

        return self.task(group, compute)


class ReturnsNoSteps(Sound):
    def task(self, group, compute):
        return lambda *_: None


class ReturnsNoTask(Sound):
    def task(self, group, compute):
        return NotImplemented


class AnswersFalse(Sound):
    def check_array(self, slot):
        return slot.dtype == "float32"


class CountsInText(Sound):
    def counters(self):
        return {"driver": "1.2"}


class TakesAnyOperation(Sound):
    def custom(self, group):
        return self.task(group, lambda operands: [2 * operands.load(group.operands[0].load, group.shape)])


def device(kind, name):
    return plugin(vkfuse_provider=ProviderInfo(name, -1, lambda *_: kind()))


def _misbehave(x, *, how):
    match how:
        case "transposes":
            return x.T
        case "widens":
            return x.astype(float)
        case "lists":
            return x.tolist()
        case "writes":
            x += 1
        case "exits":
            sys.exit(3)
    return x * 2


def _sort(provider, group):
    """Rows of three are declined, of four come out backwards, and of five are returned in place of steps."""
    if group.shape[-1] == 3:
        raise Declined("three is too few")
    if group.shape[-1] == 5:
        return lambda *_: np.zeros((2, 5))
    step = -1 if group.shape[-1] == 4 else 1
    return numpy_task(provider, group, lambda operands: [np.sort(operands.load(group.x, group.shape))[..., ::step]])


def _sort_in_glsl(provider, group):
    """Right if the rows are in order already. For indices it does not compile."""
    from vkfuse_providers.gpu.extension import glsl_task

    value = "nonesuch" if group.gives_indices else "read_x(i) * int(two * minus_half) * -int(one)"
    glsl = f"void run(uint i) {{\n if (gl_LocalInvocationID.x == 0u) write_y(i, {value});\n}}"
    size = group.results()[0].size
    reads, numbers = {"x": (group.x, group.shape)}, {"two": 2.0, "minus_half": np.float32(-0.5), "one": np.int64(1)}
    return glsl_task(provider, group, glsl, reads=reads, writes=["y"], numbers=numbers, workgroups=np.int64(size))


def same_type(x, **_options):
    return x


def spelt(_x, *, option):
    return (len(repr(option).encode()),), np.uint8


def _spell(_x, *, option):
    return np.frombuffer(repr(option).encode(), np.uint8)


def _examples():
    return [Example([np.ones((2, 3), np.float32)], {"how": "transposes"})]


rough = device(Rough, "rough")
loses_nan = device(LosesNaN, "loses-nan")
sorter = plugin(vkfuse_replacements=[Replacement("sort", ["cpu"], _sort)])
shaders = plugin(vkfuse_replacements=[Replacement("sort", ["vulkan"], _sort_in_glsl)])
operations = plugin(
    vkfuse_operations=[
        OperationInfo("misbehave", same_type, _misbehave, _examples),
        OperationInfo("spell", spelt, _spell),
        OperationInfo("sign", same_type, lambda x, *, like: np.copysign(x, np.float32(like))),
    ]
)
