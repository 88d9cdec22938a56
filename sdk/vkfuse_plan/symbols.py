"""Running code that was written for integers once, so that its results serve many other integers.

The code gets symbols in place of the integers that vary. Arithmetic on a symbol is written down and gives another. A
comparison has the answer that it has in the *example*, the case that is being run, and becomes a condition. Anything
else, such as `range(n)` or `float(n)`, pins the symbol to its value there. For all integers that meet the conditions,
the code would have gone the same way, and the formulas give its results.

Each symbol also has its values in a few other cases. Two that are equal in all cases are taken for the same, on the
condition that they are. So `n * 4 // n` is the plain integer 4, and symbols can be keys: one is found wherever an equal
one would be in all those cases. The code must not conclude from a missing key that two numbers differ.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from msgspec import Struct
from msgspec.structs import astuple

F = TypeVar("F", bound=Callable[..., Any])
# Gives the results for values of the variables, or None if those fail a condition.
Evaluate: TypeAlias = Callable[..., tuple[Any, ...] | None]

# A tuple with so many repeated items is spread from its distinct ones, which takes far less code.
_MANY_REPEATS = 32

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "{} + {}": operator.add,
    "{} - {}": operator.sub,
    "{} * {}": operator.mul,
    "{} // {}": lambda a, b: a // b if b else 0,
    "{} % {}": lambda a, b: a % b if b else 0,
    "max({}, {})": max,
    "({} + {}).bit_length()": lambda a, b: (a + b).bit_length(),
}


class Formulas:
    """What one run does with its symbols, which are of the class `kind`."""

    def __init__(self, kind: type["Symbol"] | None = None) -> None:
        self._kind = kind or Symbol
        self._variables: list[str] = []
        self._lines: dict[str, None] = {}
        self._by_values: dict[tuple[int, ...], Symbol] = {}
        self._results: dict[str, Symbol | int] = {}
        # For `call`: the names of the functions and of their other arguments, and what each call gave.
        self._given: dict[tuple[type, Hashable], str] = {}
        self._calls: dict[str, Any] = {}
        self.is_closed = False

    @property
    def parameters(self) -> Sequence[str]:
        """Those of the compiled function."""
        return self._variables

    @property
    def lines(self) -> Iterable[str]:
        """Its formulas and conditions so far."""
        return self._lines

    def variable(self, values: Sequence[int]) -> Any:
        """The next argument of the compiled function. `values` are the example's, and then the other cases'."""
        self._variables.append(name := f"v{len(self._variables)}")
        return self._symbol(name, tuple(values))

    def _symbol(self, formula: str, values: tuple[int, ...]) -> "Symbol | int":
        known = values[0] if values.count(values[0]) == len(values) else self._by_values.get(values)
        if known is None:
            known = self._by_values[values] = self._kind(self, f"s{len(self._by_values)}", values)
            self._lines[f"{known.name} = {formula}"] = None
        else:
            self.require(f"{formula} == {_spelt(known)}")
        return known

    def apply(self, form: str, a: "Symbol | int", b: "Symbol | int", count: int) -> "Symbol | int":
        if (found := self._results.get(formula := form.format(_spelt(a), _spelt(b)))) is None:
            columns = (each.values if isinstance(each, Symbol) else (each,) * count for each in (a, b))
            found = self._results[formula] = self._symbol(formula, tuple(map(_OPERATIONS[form], *columns)))
        return found

    def call(self, function: Callable[..., Any], args: Sequence[Any], count: int) -> Any:
        """It runs for the example only. In the other cases its results get values that nothing else has."""
        name, *spelt = (
            x.name if isinstance(x, Symbol) else self._given.setdefault((type(x), x), f"g{len(self._given)}")
            for x in (function, *args)
        )
        if (formula := f"{name}({', '.join(spelt)})") not in self._calls:
            result, held = function(*map(example, args)), f"r{len(self._calls)}"
            self._lines[f"{held} = {formula}"] = None

            def symbol(text: str, value: Any) -> Any:
                return self._symbol(text, (value, *[hash((len(self._by_values), case)) for case in range(1, count)]))

            if type(result) is tuple:
                self._calls[formula] = tuple([symbol(f"{held}[{at}]", each) for at, each in enumerate(result)])
            else:
                self._calls[formula] = symbol(held, result)
        return self._calls[formula]

    def close(self) -> None:
        """From now on its symbols act as the example's integers, and those that caches still hold keep little else."""
        self.is_closed, self._lines, self._by_values, self._results = True, {}, {}, {}
        self._given, self._calls = {}, {}

    def require(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return None"] = None

    def compile(self, results: Iterable[Any], max_characters: float = math.inf) -> Evaluate:
        """A result may have symbols anywhere inside tuples and structs. The text has only our names and integers."""
        names: dict[str, Any] = {"__name__": __name__, "__builtins__": {"max": max}}
        names |= {name: value for (_, value), name in self._given.items()}
        built: dict[str, str] = {}
        met: dict[int, str | None] = {}

        def constant(value: object) -> str:
            names[name := f"c{id(value)}"] = value
            return name

        def made_of(kind: type, arguments: list[str]) -> str:
            if kind is not tuple:
                return f"{constant(kind)}({', '.join(arguments)})"
            places = {name: place for place, name in enumerate(dict.fromkeys(arguments))}
            if len(arguments) < len(places) + _MANY_REPEATS:
                return f"({', '.join(arguments)},)"
            spread = operator.itemgetter(*map(places.__getitem__, arguments))
            return f"{constant(spread)}(({', '.join(places)},))"

        def varying(part: Any) -> str | None:
            """The name of a part that has symbols in it."""
            if isinstance(part, Symbol):
                return part.name if part.formulas is self else None
            if isinstance(part, tuple | Struct) and id(part) not in met:
                met[id(part)], items = None, part if isinstance(part, tuple) else astuple(part)
                if any(inner := list(map(varying, items))):
                    arguments = [name or constant(x) for name, x in zip(inner, items, strict=True)]
                    met[id(part)] = built.setdefault(made_of(type(part), arguments), f"t{len(built)}")
            return met.get(id(part))

        whole = varying(results := tuple(results)) or constant(results)
        body = [*self._lines, *(f"{name} = {text}" for text, name in built.items()), f"return {whole}"]
        if sum(map(len, body)) > max_characters:
            raise ValueError(f"the formulas take more than {max_characters} characters")
        exec(f"def evaluate({', '.join(self._variables)}):\n " + "\n ".join(body), names)
        evaluate: Evaluate = names["evaluate"]
        return evaluate


def _spelt(number: "Symbol | int") -> str:
    return number.name if isinstance(number, Symbol) else f"({int(number)})"


def example(number: Any) -> Any:
    """Its value in the example, without a condition."""
    return number.values[0] if isinstance(number, Symbol) else number


def _pinned(number: Any) -> Any:
    return number.__index__() if isinstance(number, Symbol) else number


def _arithmetic(form: str, plain: Callable[[Any, Any], Any], *, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Symbol", other: Any) -> Any:
        a, b = (other, self) if is_reflected else (self, other)
        if self.beside(other) is None or (plain in (operator.floordiv, operator.mod) and not b):
            return plain(_pinned(a), _pinned(b))
        return self.formulas.apply(form, a, b, len(self.values))

    return method


def _comparison(sign: str, plain: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: "Symbol", other: Any) -> Any:
        if (number := self.beside(other)) is None:
            is_number = hasattr(other, "__float__") or hasattr(other, "__complex__")
            return plain(_pinned(self), _pinned(other)) if is_number else NotImplemented
        answer = plain(self.values[0], example(number))
        if number is not self:
            self.formulas.require(f"{'' if answer else 'not '}{self.name} {sign} {_spelt(number)}")
        return answer

    return method


def _pinning(plain: Any, *, is_reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: plain(*map(_pinned, args[::-1] if is_reflected else args))


class Symbol:
    """It is no subclass of `int`, whose value C code would take without asking."""

    __slots__ = ("formulas", "name", "values")

    def __init__(self, formulas: Formulas, name: str, values: tuple[int, ...]) -> None:
        self.formulas = formulas
        self.name = name
        self.values = values

    def beside(self, other: Any) -> "Symbol | int | None":
        """`other` as an operand of a formula, if it can be one."""
        if self.formulas.is_closed:
            return None
        if isinstance(other, Symbol):
            return other if other.formulas is self.formulas else None
        return int(other) if type(other) is int or type(other) is bool else None

    def __index__(self) -> int:
        if not self.formulas.is_closed:
            self.formulas.require(f"{self.name} == {self.values[0]}")
        return self.values[0]

    def as_scalar(self, dtype: Any) -> Any:
        """What a constant of the graph is made of."""
        return self.__index__()

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash((id(self.formulas), self.name))

    def bit_length(self) -> Any:
        if self.formulas.is_closed:
            return self.values[0].bit_length()
        return self.formulas.apply("({} + {}).bit_length()", self, 0, len(self.values))

    def __neg__(self) -> Any:
        return 0 - self

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    __add__ = _arithmetic("{} + {}", operator.add)
    __sub__ = _arithmetic("{} - {}", operator.sub)
    __mul__ = _arithmetic("{} * {}", operator.mul)
    __floordiv__ = _arithmetic("{} // {}", operator.floordiv)
    __mod__ = _arithmetic("{} % {}", operator.mod)
    __radd__ = _arithmetic("{} + {}", operator.add, is_reflected=True)
    __rsub__ = _arithmetic("{} - {}", operator.sub, is_reflected=True)
    __rmul__ = _arithmetic("{} * {}", operator.mul, is_reflected=True)
    __rfloordiv__ = _arithmetic("{} // {}", operator.floordiv, is_reflected=True)
    __rmod__ = _arithmetic("{} % {}", operator.mod, is_reflected=True)
    maximum = _arithmetic("max({}, {})", max)

    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    __int__, __float__, __round__, __invert__ = map(_pinning, (int, float, round, operator.invert))
    __repr__, __format__ = map(_pinning, (repr, format))
    __truediv__, __pow__, __lshift__, __rshift__, __and__, __or__, __xor__ = map(
        _pinning, (operator.truediv, pow, operator.lshift, operator.rshift, operator.and_, operator.or_, operator.xor)
    )
    __rtruediv__, __rpow__, __rlshift__, __rrshift__, __rand__, __ror__, __rxor__ = (
        _pinning(each, is_reflected=True)
        for each in (operator.truediv, pow, operator.lshift, operator.rshift, operator.and_, operator.or_, operator.xor)
    )


def opaque(function: F) -> F:
    """Makes a call of a pure function one formula, so that what it does with a symbol makes no condition.

    Arguments go by position and are hashable, and none has a symbol inside. It may give any value, or a tuple of them.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        for each in args:
            if isinstance(each, Symbol) and not each.formulas.is_closed:
                own = [x if isinstance(x, Symbol) and x.formulas is each.formulas else _pinned(x) for x in args]
                return each.formulas.call(function, own, len(each.values))
        return function(*args)

    return cast(F, call)


def largest(numbers: Iterable[Any]) -> Any:
    """`max` of lengths, without a condition on which one it is."""
    most: Any = 0
    for each in numbers:
        if isinstance(each, Symbol):
            most = each.maximum(most)
        else:
            most = most.maximum(each) if isinstance(most, Symbol) else max(most, each)
    return most
