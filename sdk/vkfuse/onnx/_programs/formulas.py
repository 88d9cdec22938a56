"""The formulas and conditions of a class of sizes, as data that is interpreted: a record never holds code."""

import ast
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from msgspec import Struct

from vkfuse_plan.symbols import Symbol

# The place of a value in the list that `Formulas.evaluate` gives.
Register: TypeAlias = int

_NUMBER, _REQUIRE = "number", "require"
# Under the names of Python's syntax tree.
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "FloorDiv": operator.floordiv, "Mod": operator.mod,
    "Eq": operator.eq, "NotEq": operator.ne, "Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt,
    "GtE": operator.ge, "max": max, "bit_length": lambda a, _: a.bit_length(),
}  # fmt: skip


class Formulas(Struct, frozen=True, array_like=True):
    """The first registers have the numbers of a case, and each step fills the next."""

    steps: list[tuple[str, int, int]]

    def evaluate(self, case: Sequence[int]) -> list[int] | None:
        """None if the case is not in the class."""
        values = list(case)
        for name, a, b in self.steps:
            if name == _REQUIRE and not values[a]:
                return None
            values.append(a if name in (_NUMBER, _REQUIRE) else _OPERATIONS[name](values[a], values[b]))
        return values


class FormulaWriter:
    def __init__(self, case_length: int) -> None:
        self._case_length = case_length
        self._steps: dict[tuple[str, int, int], Register] = {}
        self._named: dict[str, Register] = {}

    def _step(self, name: str, a: int, b: int = 0) -> Register:
        return self._steps.setdefault((name, a, b), self._case_length + len(self._steps))

    def register(self, number: Any) -> Register:
        return self._named[number.name] if isinstance(number, Symbol) else self._step(_NUMBER, int(number))

    def require_equal(self, a: Register, b: Register) -> None:
        self._step(_REQUIRE, self._step("Eq", a, b))

    def take_over(self, variables: dict[str, Register], lines: Iterable[str]) -> None:
        """What `symbols.Formulas` has written down."""
        self._named |= variables
        for line in lines:
            match ast.parse(line).body:
                case [ast.Assign([ast.Name(name)], value)]:
                    self._named[name] = self._expression(value)
                case [ast.If(ast.UnaryOp(ast.Not(), condition), [ast.Return()])]:
                    self._step(_REQUIRE, self._expression(condition))
                case _:
                    raise ValueError(f"a record cannot hold the formula {line}")

    def _expression(self, node: ast.expr) -> Register:
        match node:
            case ast.Name(name) if name in self._named:
                return self._named[name]
            case ast.Constant(int(number)):
                return self.register(number)
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return self.register(-number)
            case ast.UnaryOp(ast.Not(), a):
                return self._step("Eq", self._expression(a), self.register(0))
            case ast.BinOp(a, sign, b) | ast.Compare(a, [sign], [b]) if type(sign).__name__ in _OPERATIONS:
                return self._step(type(sign).__name__, self._expression(a), self._expression(b))
            case ast.Call(ast.Name("max"), [a, b]):
                return self._step("max", self._expression(a), self._expression(b))
            case ast.Call(ast.Attribute(a, "bit_length"), []):
                return self._step("bit_length", *[self._expression(a)] * 2)
        raise ValueError(f"a record cannot hold the formula {ast.unparse(node)}")

    def formulas(self) -> Formulas:
        return Formulas(list(self._steps))
