"""Checking a plan and counting its figures: once, or once for each class of the sizes that runs bring."""

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from vkfuse_daemon.plans import savings
from vkfuse_daemon.plugins.calibration import work_of
from vkfuse_daemon.waiting import Work
from vkfuse_plan.errors import ProtocolError
from vkfuse_plan.limits import MAX_ELEMENTS
from vkfuse_plan.plan import SIZE_FIELDS, Call, Group, Plan
from vkfuse_plan.recent import Recent
from vkfuse_plan.size_classes import MAX_CLASSES, SizeClasses, Trial
from vkfuse_plan.symbols import Symbol, example
from vkfuse_plan.templates import Template
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.validate import validating

_MAX_TEMPLATES, _MAX_CLASSES_NBYTES = 1024, 64 << 20
# Putting symbols into a plan, checking one group on them and compiling the formulas cannot be paused. A plan that
# passes one of these limits is checked anew for all its sizes.
_MAX_CLASS_NBYTES, _MAX_CLASS_GAPS, _MAX_GROUP_STRIDES, _MAX_CLASS_CHARACTERS = 256 << 10, 2048, 2048, 128 << 10


class Checked(NamedTuple):
    """Equal groups of `plan` are one object. `work` is its steps times their elements."""

    plan: Plan
    work: int
    saved_nbytes: int
    breaks: tuple[tuple[str, int], ...]


def check(source: Plan, *, counts_work: bool = True) -> Work[Checked]:
    """Counting the work lowers each composite once more, and only `auto` has a use for it."""
    groups, counts, calls = dict[tuple[Group, str], Group](), Counter[int](), list[Call]()
    for call in source.calls:
        # Options that compare equal, as 1 and 1.0 do, need not mean the same.
        group = groups.setdefault((call.group, repr(getattr(call.group, "options", ()))), call.group)
        calls.append(call if group is call.group else replace(call, group=group))
        counts[id(group)] += 1
        yield None
    yield from validating(source := replace(source, calls=tuple(calls)))
    work = saved_nbytes = 0
    for group in groups.values():
        saved_nbytes += counts[id(group)] * savings.saved_nbytes(group)
        work += counts[id(group)] * work_of(group) if counts_work else 0
        yield None
    return Checked(source, work, saved_nbytes, tuple(savings.breaks(source)))


class _Size(Symbol):
    """The validator writes its messages before it knows whether it needs them. That pins nothing."""

    __slots__ = ()

    def __repr__(self) -> str:
        return self.name

    def __format__(self, _spec: str) -> str:
        return self.name


def _with_symbols(part: Any, marked: Any, field: str = "") -> Any:
    """`marked` is the same part of the plan as plain lists, with symbols in its gaps."""
    if isinstance(marked, Symbol):
        # The decoder has held the example to each field's bounds. These are all that fields have.
        least = -MAX_ELEMENTS if example(marked) < 0 else min(example(marked), 1)
        if (
            field not in SIZE_FIELDS
            or type(part) is not int
            or part != example(marked)
            or not least <= marked <= MAX_ELEMENTS
        ):
            raise ProtocolError("a gap is no size")
        return marked
    if not isinstance(marked, list):
        return part
    if isinstance(part, tuple):
        return tuple([_with_symbols(*pair, field) for pair in zip(part, marked, strict=True)])
    fields, given = astuple(part), marked[part.__struct_config__.tag is not None :]
    return type(part)(*map(_with_symbols, fields, given, part.__struct_fields__), *fields[len(given) :])


def _on_symbols(template: Template, source: Plan, sizes: Sequence[Any]) -> Plan:
    marks = [msgspec.msgpack.Ext(0, b"%d" % index) for index in range(len(sizes))]
    marked = msgspec.msgpack.decode(template.filled(marks), ext_hook=lambda _, index: sizes[int(index)])
    found: Plan = _with_symbols(source, marked)
    return found


class SizeChecks:
    """The validator runs on symbols, and its comparisons become the conditions that each run's sizes have to meet."""

    def __init__(self, *, counts_work: bool = True) -> None:
        self.check_plan = functools.partial(check, counts_work=counts_work)
        self.classes = Recent[Template, SizeClasses[Checked]](_MAX_TEMPLATES, _MAX_CLASSES_NBYTES)

    def check(self, template: Template, sizes: tuple[int, ...]) -> Work[Checked]:
        classes = self.classes.get(template) if len(sizes) == template.size_count else None
        if classes is not None and (found := classes.find(sizes)) is not None:
            return found
        checked = yield from self.check_plan(messages.decode_plan(template.filled(sizes)))
        if classes is None:
            if template.nbytes <= _MAX_CLASS_NBYTES and len(template.gaps) <= _MAX_CLASS_GAPS:
                self.classes.put(template, SizeClasses(sizes, _Size), MAX_CLASSES * template.nbytes)
        elif (trial := classes.trial(sizes)) is not None:
            yield from self._learn(trial, template, checked.plan)
        return checked

    def _learn(self, trial: Trial[Checked], template: Template, source: Plan) -> Work[None]:
        for call in source.calls:
            if sum(len(shape) for _, shape in call.group.leaves()) > _MAX_GROUP_STRIDES:
                return
            yield None
        # Gaps may lie where no size does. Such a plan gets no class, and is checked anew each time.
        with trial, contextlib.suppress(ProtocolError, ValueError, TypeError, LookupError):
            general = _on_symbols(template, source, trial.numbers)
            trial.conclude((yield from self.check_plan(general)), _MAX_CLASS_CHARACTERS)
