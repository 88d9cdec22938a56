"""What a traced function does on the host with its arguments, as steps that each later call repeats."""

import operator
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

from vkfuse._core.sizes import Size, Sizes, sizes_in
from vkfuse._core.trees import flatten, unflatten
from vkfuse_plan.dtypes import DType
from vkfuse_plan.graph import Node, Unknown, constant
from vkfuse_plan.recent import Recent
from vkfuse_plan.symbols import example

_MAX_CASES = 512


class Tracer:
    """A call's values are numbered: first the leaves of its arguments, then the result of each step."""

    def __init__(self, leaves: list[Any]) -> None:
        self._leaf_count = len(leaves)
        self._steps: dict[int, tuple[Callable[..., Any], tuple[int, ...]]] = {}
        # The values of the call that is being traced, as far as a condition has needed them.
        self._known: dict[int, Any] = dict(enumerate(leaves))
        self._conditions: dict[tuple[Any, ...], int] = {}
        self._outcomes: list[tuple[int, bool]] = []
        self._early: list[tuple[int, Callable[..., Any], tuple[int, ...]]] = []
        # For each random generator, the value that it is in a call, and the node of its key.
        self.generators: dict[object, int] = {}
        self.keys: dict[object, Node] = {}
        # What `views.memory_of` gives for the arrays that the function has captured.
        self.captured_memory: set[object] = set()
        # The steps of NumPy's functions that can fail, for which the plain function would have waited.
        self.fallible: list[Node] = []
        # In a trace on symbols. Each formula is a value, made by a function from a part that has symbols in it.
        self.sizes: Sizes | None = None
        self.formulas: dict[int, tuple[Any, Callable[[Any], Any]]] = {}
        self._of_symbol: dict[Hashable, int] = {}
        self._bound: Recent[tuple[int, ...], list[tuple[int, Any]]] | None = None

    def _next_number(self) -> int:
        return self._leaf_count + len(self._early) + len(self._steps) + len(self.formulas)

    @property
    def has_steps(self) -> bool:
        """Whether a call needs more of the host than its formulas."""
        return bool(self._steps or self._early or self.fallible)

    def step(self, function: Callable[..., Any], *numbers: int) -> int:
        """The number of `function` of the values with these numbers."""
        self._steps[number := self._next_number()] = function, numbers
        return number

    def fixed(self, value: Any) -> int:
        if isinstance(value, Size):
            return self._of_size(value, value.__class__)
        outline = flatten(value, leaves := list[Any]()) if self.sizes else None
        if outline is None:
            return self.step(lambda: value)
        return self.step(lambda *items: unflatten(outline, iter(items)), *map(self.fixed, leaves))

    def use_symbols(self, examples: Sequence[int], of_leaves: Callable[[list[Any]], tuple[int, ...]]) -> Sizes:
        self.sizes = Sizes(examples, lambda size, make: Unknown(self, self._of_size(size, make), is_weak=True))
        self._variables = of_leaves
        return self.sizes

    def _of_size(self, size: Size, make: Callable[[int], Any]) -> int:
        if (number := self._of_symbol.get(key := (size.name, make))) is None:
            number = self._of_symbol[key] = self._formula(size, make)
            self._known[number] = make(example(size))
        return number

    def _formula(self, part: Any, make: Callable[[Any], Any]) -> int:
        self.formulas[number := self._next_number()] = part, make
        return number

    def for_each_call(self, part: Any, make: Callable[[Any], Any] = lambda part: part) -> Callable[[Any], Any]:
        """From a call's values, `make` of `part` with that call's numbers in the place of symbols."""
        if self.sizes is not None and sizes_in(part):
            return operator.itemgetter(self._formula(part, make))
        made = make(part)
        return lambda _: made

    def conclude(self) -> None:
        """Once nothing more is asked of the symbols."""
        assert self.sizes is not None
        self._evaluate = self.sizes.compile([part for part, _ in self.formulas.values()])
        self.formulas = {number: (None, make) for number, (_, make) in self.formulas.items()}
        self._bound = Recent(_MAX_CASES)

    def bound(self, variables: tuple[int, ...]) -> list[tuple[int, Any]] | None:
        """The formulas' numbers and values, or None if the variables fail a condition."""
        assert self._bound is not None
        if (found := self._bound.get(variables)) is None and (parts := self._evaluate(*variables)) is not None:
            pairs = zip(self.formulas.items(), parts, strict=True)
            found = self._bound.put(variables, [(number, make(part)) for (number, (_, make)), part in pairs])
        return found

    def scalar(self, number: int, dtype: DType) -> Node:
        return constant(Unknown(self, number, is_weak=True), dtype)

    def require(self, holds: Callable[..., bool], given: Sequence[Any]) -> bool:
        """`holds` of these values in this call. A call for which it comes out otherwise needs a trace of its own."""
        if not self._known or any(type(each) is Unknown and each.tracer is not self for each in given):
            return True  # a value that has escaped, which raises when it is used
        key = holds, *[each.number if type(each) is Unknown else (type(each), _hashable(each)) for each in given]
        if (number := self._conditions.get(key)) is None:
            operands = [each.number if type(each) is Unknown else self.fixed(each) for each in given]
            number = self.step(holds, *operands)
            self._outcomes.append((number, self._work_out(number)))
            self._conditions[key] = number
        return bool(self._known[number])

    def pinned(self, number: int) -> Any:
        """The value in this call, or None if it has escaped. A call with another needs a trace of its own."""
        if not self._known:
            return None
        self._work_out(spelling := self.step(repr, number))
        self._outcomes.append((spelling, self._known[spelling]))
        return self._known[number]

    def _work_out(self, wanted: int) -> bool:
        """Runs the steps that `wanted` needs, which are arithmetic. Later calls run them before all others."""
        needed, waiting = set[int](), [wanted]
        while waiting:
            if (number := waiting.pop()) not in self._known and number not in needed:
                needed.add(number)
                waiting += self._steps[number][1]
        for number in sorted(needed):
            function, operands = self._steps[number]
            self._known[number] = function(*map(self._known.__getitem__, operands))
            self._early.append((number, *self._steps.pop(number)))
        return bool(self._known[wanted])

    def close(self) -> None:
        self._known.clear()
        self.fallible.clear()
        if self.sizes is not None:
            self.sizes.close()

    def begin(self, leaves: list[Any], captured: list[Any]) -> list[Any] | None:
        """A call's values, short of what `complete` adds. None if a condition comes out otherwise for them."""
        values = [*leaves, *[None] * (len(self._early) + len(self._steps) + len(self.formulas)), *captured[::-1]]
        if self._bound is not None:
            if (bound := self.bound(self._variables(leaves))) is None:
                return None
            for number, value in bound:
                values[number] = value
        for number, function, operands in self._early:
            values[number] = function(*[values[each] for each in operands])
        for number, outcome in self._outcomes:
            if values[number] != outcome:
                return None
        return values

    def complete(self, values: list[Any]) -> None:
        """These steps may have effects, as a draw has on its generator."""
        for number, (function, operands) in self._steps.items():
            values[number] = function(*[values[each] for each in operands])


def _hashable(value: Any) -> Hashable:
    return value if isinstance(value, Hashable) else id(value)


tracing: ContextVar[Tracer | None] = ContextVar("tracing", default=None)
# While a function is traced, it is told each answer that later calls must ask for again: `listener(answer, ask, args)`.
answer_listener: ContextVar[Callable[..., None] | None] = ContextVar("answer_listener", default=None)
