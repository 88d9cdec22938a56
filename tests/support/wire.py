"""All that a client and a daemon must agree on, as text. Run this file to record it in tests/daemon/loop/wire.txt."""

import argparse
import dataclasses
import importlib
import pkgutil
import sys
from pathlib import Path

from msgspec import inspect

import vkfuse_plan
from vkfuse_plan import limits, ops, plan
from vkfuse_plan.composites import routines
from vkfuse_plan.composites.table import COMPOSITES
from vkfuse_plan.wire import greetings, messages

RECORDED = Path(__file__).parents[1] / "daemon" / "loop" / "wire.txt"
_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern", "values")


def _spelt(kind):
    """A record is named, and described on a line of its own."""
    if isinstance(kind, inspect.Metadata):
        return _spelt(kind.type)
    if isinstance(kind, inspect.StructType):
        return kind.cls.__name__
    if isinstance(kind, inspect.UnionType):
        return " | ".join(sorted(map(_spelt, kind.types)))
    inner = [getattr(kind, name) for name in ("key_type", "value_type", "item_type") if hasattr(kind, name)]
    details = [*map(_spelt, [*inner, *getattr(kind, "item_types", ())])]
    details += [f"{name}={value}" for name in _BOUNDS if (value := getattr(kind, name, None)) is not None]
    return type(kind).__name__.removesuffix("Type").lower() + (f"[{', '.join(details)}]" if details else "")


def _records(base=plan.Record):
    for record in base.__subclasses__():
        if record.__module__.startswith("vkfuse_plan."):
            yield record
            yield from _records(record)


def _record_line(record):
    info = inspect.type_info(record)
    fields = [
        f"{each.name}: {_spelt(each.type)}"
        + (
            ""
            if each.required
            else f" = {each.default_factory() if callable(each.default_factory) else each.default!r}"
        )
        for each in info.fields
    ]
    return f"record {record.__name__}{f' {info.tag!r}' if info.tag else ''} ({'; '.join(fields)})"


def _table_lines(word, table):
    """The fields of each row that are plain data. Costs only guide the planner."""
    for name, row in table.items():
        values = {each.name: getattr(row, each.name) for each in dataclasses.fields(row) if each.name != "cost"}
        yield " ".join([word, name, *(f"{key}={value}" for key, value in values.items() if not callable(value))])


def described():
    for module in pkgutil.walk_packages(vkfuse_plan.__path__, "vkfuse_plan."):
        importlib.import_module(module.name)
    lines = [
        *map(_record_line, _records()),
        *(f"operation {name} {ops.ARITIES.get(name, '')}".strip() for name in ops.COSTS),
        *_table_lines("reducer", ops.REDUCERS),
        *_table_lines("routine", routines.ROUTINES),
        *(f"composite {name}" for name in COMPOSITES),
        *(f"scan {name}" for name in ops.SCANS),
        *(f"fault {name}" for name in ops.FAULTS),
        *(f"error {name}" for name in messages._ERRORS),
        *(f"limit {name} {value}" for name, value in vars(limits).items() if name.isupper()),
        f"plan version {plan.PLAN_VERSION}",
    ]
    return [f"protocol {greetings.PROTOCOL_VERSION}", *sorted(lines)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unreleased", action="store_true", help="nobody has this version yet, so it may change")
    is_unreleased, before, now = parser.parse_args().unreleased, RECORDED.read_text().splitlines(), described()
    if before != now and before[:1] == now[:1] and not is_unreleased:
        sys.exit("the wire has changed: raise PROTOCOL_VERSION first")
    RECORDED.write_text("\n".join([*now, ""]))
