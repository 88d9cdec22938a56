"""Offering the cases to a provider, a replacement or an operation, and judging what comes back."""

import contextlib
import functools
import itertools
import reprlib
import textwrap
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from vkfuse_plan import custom, plan
from vkfuse_plan.composites import plugin_use
from vkfuse_plan.describe import describe
from vkfuse_plan.dtypes import NAMES
from vkfuse_plan.fusion import lowering
from vkfuse_plan.fusion.planner import make_plan
from vkfuse_plan.fusion.traces import trace
from vkfuse_providers import oracle
from vkfuse_providers.conformance import transfers
from vkfuse_providers.conformance.bench import Bench, Fault, Run
from vkfuse_providers.conformance.cases import Case, cases, of_results
from vkfuse_providers.conformance.inputs import LAYOUTS, normal, values_of
from vkfuse_providers.conformance.leaks import check_leaks
from vkfuse_providers.extensions import Extensions, checked_task
from vkfuse_providers.oracle import Values
from vkfuse_providers.spec import (
    ENTRY_POINTS,
    ArrayType,
    Declined,
    OperationInfo,
    PluginError,
    Provider,
    Replacement,
    Task,
)  # fmt: skip
from vkfuse_providers.spec.provider import check_extra_dtypes, check_slot

# A group that is repeated to find leaks has arrays of about this size.
_LEAK_NBYTES = 16 << 10
# The entry points that the parts of a declined pattern go to.
_PARTS = {"fused_elementwise", "fused_reduction", "matmul_epilogue", "convolution"}


class Outcome(NamedTuple):
    # An entry point, "transfers", "leaks" or "counters".
    subject: str
    case: str
    verdict: Literal["passed", "declined", "FAILED"]
    detail: str = ""


def _failure(subject: str, case: str, error: BaseException) -> Outcome:
    if isinstance(error, Declined):
        return Outcome(subject, case, "FAILED", f"only an entry point or check_array may decline, not a task: {error}")
    trace = "".join(traceback.format_exception(error, limit=-3)).rstrip()
    return Outcome(subject, case, "FAILED", str(error) if isinstance(error, Fault | PluginError) else trace)


def _attempt(subject: str, case: str, check: Callable[[], object]) -> Outcome:
    try:
        check()
    except (Exception, SystemExit) as error:  # noqa: BLE001 - it is the finding
        return _failure(subject, case, error)
    return Outcome(subject, case, "passed")


def _operands_at(run: Run, shape: tuple[int, ...], index: int) -> str:
    """What an elementwise group read for one element."""
    if not isinstance(run.group, plan.ElementwiseGroup):
        return ""
    at, loads = np.unravel_index(index, shape), [x for x in run.group.body.indexed if isinstance(x, plan.Load)]
    return f" from ({', '.join(str(run.inputs[x.operand][x.offset + int(np.dot(at, x.strides))]) for x in loads)})"


def _judge(run: Run, names: list[str], found: list[Values], wanted: list[oracle.Estimate]) -> None:
    faults = []
    for name, flat, estimate in zip(names, found, wanted, strict=True):
        values = flat.reshape(estimate.value.shape)
        wrong = ~estimate.admits(values)
        if flat.dtype == bool:
            wrong |= values.view(np.uint8) > 1
        if wrong.any():
            first = int(wrong.argmax())
            faults.append(
                f"{name}: {wrong.sum()} of {wrong.size} elements are wrong. Element {first}"
                f"{_operands_at(run, wrong.shape, first)} is {values.flat[first]!s}, and should be "
                f"{estimate.value.flat[first]!s} to within {estimate.errors.flat[first]:.3g}"
            )
        elif isinstance(run.group, plan.CovarianceGroup) and not oracle.are_equal(values, values.T).all():
            faults.append(f"{name} is not exactly symmetric")
    if faults:
        raise Fault("\n".join([*faults, textwrap.shorten(f"in the group {describe(run.group)}", 100)]))


@dataclass
class _Trials:
    """`prepare` gives the code under test for the `entry_points`, or raises Declined."""

    bench: Bench
    prepare: Callable[[plan.Group], Task[Any]]
    entry_points: Collection[str]
    extra_dtypes: Collection[str]
    operations: Mapping[str, OperationInfo] = field(default_factory=dict)
    # For each entry point, the run that passed and best suits the search for leaks.
    _samples: dict[str, tuple[Task[Any], Run]] = field(default_factory=dict)

    def _check(self, task: Task[Any], run: Run, names: list[str]) -> None:
        self.bench.drive(self.bench.provider.compile([task]))
        # A run on other values goes first, and beside it: a task may keep nothing of one run for another.
        other = Run(run.group, [each[::-1].copy() for each in run.inputs], [bytes(len(each)) for each in run.scalars])
        *_, found = self.bench.results(task, run if isinstance(run.group, plan.CustomGroup) else other, run)
        _judge(run, names, found, oracle.expected(*run, self.operations))
        (again,) = self.bench.results(task, run)
        may_vary = isinstance(run.group, plan.ScatterGroup) and run.group.combine == "add"
        if not may_vary and any(a.tobytes() != b.tobytes() for a, b in zip(found, again, strict=True)):
            raise Fault("two runs on the same values gave different bits")
        samples = [(task, run), *filter(None, [self._samples.get(name := ENTRY_POINTS[run.group.kind])])]
        self._samples[name] = min(
            samples, key=lambda each: abs(np.log(each[1].group.results()[0].nbytes / _LEAK_NBYTES))
        )

    def _offer(self, case: str, run: Run, names: list[str]) -> Outcome:
        subject = ENTRY_POINTS[run.group.kind]
        try:
            check_extra_dtypes(run.group.extra_dtypes(), self.extra_dtypes, "the plugin")
            for slot in (*(plan.Slot(NAMES[x.dtype], x.size) for x in run.inputs), *run.group.results()):
                if check_slot(self.bench.provider, slot) is False:
                    raise Fault("check_array returned False, which the daemon passes over: raise Declined")
            task = checked_task(self.prepare(run.group), run.group, "the plugin")
        except Declined as reason:
            return Outcome(subject, case, "declined", str(reason))
        except (Exception, SystemExit) as error:  # noqa: BLE001 - it is the finding
            return _failure(subject, case, error)
        return _attempt(subject, case, lambda: self._check(task, run, names))

    def _check_declines_a_stranger(self, group: plan.CustomGroup) -> None:
        with contextlib.suppress(Declined):
            self.prepare(replace(group, name="an operation of another plugin"))
            raise Fault("it took an operation that it cannot know: raise Declined unless group.name is one of yours")

    def _calls(
        self, case: str, calls: Iterable[plan.Call], inputs: Iterable[Values], scalars: Any, names: Mapping[int, str]
    ) -> Iterator[Outcome]:
        """Each call starts from the oracle's values, so that a fault is laid to one group."""
        values, pending = dict(enumerate(inputs)), list(calls)
        while pending:
            call = pending.pop(0)
            run = Run(call.group, [values[i] for i in call.inputs], [scalars[i] for i in call.scalars])
            outcome = None
            if ENTRY_POINTS[run.group.kind] in self.entry_points:
                yield (outcome := self._offer(case, run, [names.get(slot, "a step") for slot in call.outputs]))
            is_left = outcome is None or outcome.verdict == "declined"
            if is_left and isinstance(run.group, plan.Pattern) and not _PARTS.isdisjoint(self.entry_points):
                yield from self._calls(f"{case}, in parts", lowering.lower(run.group).calls, *run[1:], {})
            if pending:
                results = oracle.expected(*run, self.operations)
                values.update(zip(call.outputs, [each.value.flatten() for each in results], strict=True))

    def of_case(self, case: Case) -> list[Outcome]:
        traced = trace(list(case.results.values()))
        planned, name_of = make_plan(traced), {node: name for name, node in case.results.items()}
        names = {slot: name_of[traced.nodes[i]] for i, slot in planned.stored if traced.nodes[i] in name_of}
        inputs = [values_of(node).ravel() for node in traced.inputs]
        scalars = [each.tobytes() for each in traced.scalars]
        outcomes = list(self._calls(case.name, planned.plan.calls, inputs, scalars, names))
        if len(case.results) == 1 or all(each.verdict != "declined" for each in outcomes):
            return outcomes
        alone = [Case(f"{case.name}: {name}", {name: node}) for name, node in case.results.items()]
        return [each for each in outcomes if each.verdict != "declined"] + [
            x for one in alone for x in self.of_case(one)
        ]

    def of_cases(self, chosen: Iterable[Case]) -> Iterator[Outcome]:
        for case in chosen:
            yield from self.of_case(case)
        for name, (task, run) in self._samples.items():
            work = functools.partial(self.bench.results, task, run)
            yield _attempt("leaks", name, functools.partial(check_leaks, self.bench, work))

    def of_strangers(self) -> Iterator[Outcome]:
        """Code for `custom` is offered every plugin's operations, also those that are installed after it."""
        for _, run in self._samples.values():
            if isinstance(run.group, plan.CustomGroup):
                yield _attempt("custom", "another name", functools.partial(self._check_declines_a_stranger, run.group))


def _demanding(subject: str, outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
    has_run = False
    for outcome in outcomes:
        has_run = has_run or outcome.verdict != "declined"
        yield outcome
    if not has_run:
        yield Outcome(subject, "any case at all", "FAILED", "it took no case, so nothing shows that it works")


def _check_counters(provider: Provider[Any]) -> None:
    counters = provider.counters()
    if not isinstance(counters, dict) or any(type(x) is not str or type(n) is not int for x, n in counters.items()):
        raise Fault(f"counters must give a dict of Python's ints by name, not {counters!r}")


def check_provider(
    provider: Provider[Any], only: Collection[str] = (), operations: Mapping[str, OperationInfo] = {}
) -> Iterator[Outcome]:
    """`only` keeps to some entry points. If it implements `custom`, that is offered the examples of `operations`."""
    bench, large = Bench(provider), [normal(1 << 20)]

    def hold() -> None:
        with bench.holding(large):
            pass

    for check in (transfers.whole_arrays, transfers.parts, transfers.reused_memory, transfers.shared_memory):
        yield _attempt("transfers", check.__name__.replace("_", " "), functools.partial(check, bench))
    yield _attempt("counters", "their types", lambda: _check_counters(provider))
    yield _attempt("leaks", "allocate and free", lambda: check_leaks(bench, hold))
    yield _attempt("leaks", "shared memory", lambda: check_leaks(bench, lambda: transfers.shared_memory(bench)))
    wanted = [name for name in provider.entry_points() if name in only or not only]
    trials = _Trials(bench, provider.prepare, wanted, provider.extra_dtypes, operations)
    chosen = itertools.chain(cases(), _sound_examples(operations) if "custom" in wanted else ())
    yield from _demanding("entry points", trials.of_cases(chosen))
    yield from trials.of_strangers()


def _examples(operation: OperationInfo) -> Iterator[Case]:
    for number, example in enumerate(operation.examples(), 1):
        match example:
            case ([*arrays], {**keywords}) if all(isinstance(x, np.ndarray | np.generic) and x.size for x in arrays):
                pass
            case _:
                form = "a list of Example([array, ...], {option: value}), with NumPy arrays that are not empty"
                raise Fault(f"`examples` must give {form}, and number {number} is {reprlib.repr(example)}")
        options, types = custom.checked_options(operation.name, keywords), [ArrayType(x.shape, x.dtype) for x in arrays]
        use = plugin_use(operation.name, options, custom.result_types(operation.name, operation.shape, types, options))
        for how, leaf in LAYOUTS.items():
            yield of_results(f"example {number} of {operation.name}{how}", use.results(tuple(map(leaf, arrays))))


def _sound_examples(operations: Mapping[str, OperationInfo]) -> Iterator[Case]:
    """Examples that cannot be made are a finding of `check_operation`, and may be another plugin's."""
    for operation in operations.values():
        with contextlib.suppress(Exception, SystemExit):
            yield from _examples(operation)


def check_operation(host: Provider[Any], plugin: str, operation: OperationInfo) -> Iterator[Outcome]:
    """That `compute` keeps to the shape rule, and minds strides. Only its author can say what its values should be."""
    extensions, examples = Extensions(operations={operation.name: (plugin, operation)}), list[Case]()
    made = _attempt("custom", f"making the examples of {operation.name}", lambda: examples.extend(_examples(operation)))
    if made.verdict == "FAILED" or not examples:
        yield made._replace(verdict="FAILED", detail=made.detail or "it has none: give OperationInfo `examples`")
        return
    trials = _Trials(
        Bench(host),
        lambda group: extensions.prepare(host, group).task,
        ["custom"],
        host.extra_dtypes,
        {operation.name: operation},
    )
    yield from trials.of_cases(examples)


def check_replacement(
    provider: Provider[Any], replacement: Replacement, operations: Mapping[str, OperationInfo]
) -> Iterator[Outcome]:
    """Code for `custom` is offered the examples of all `operations`, and held to their NumPy code."""
    name = replacement.entry_point
    chosen = _sound_examples(operations) if name == "custom" else cases()
    trials = _Trials(
        Bench(provider), functools.partial(replacement.prepare, provider), [name], replacement.extra_dtypes, operations
    )
    yield from _demanding(name, trials.of_cases(chosen))
    yield from trials.of_strangers()
