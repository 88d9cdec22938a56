"""A recipe taken apart: into each preparation whose results can be kept, and the rest that reads those results."""

import functools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from vkfuse_providers.gpu.codegen.program import Dispatch, Machine, Marked, Program
from vkfuse_providers.gpu.runtime.slabs import aligned
from vkfuse_providers.gpu.tasks.recipe import Recipe, recipe_of
from vkfuse_providers.tuning import Choices


class Preparation:
    """As a program of its own. There is one object for equal ones, whatever groups they come from."""

    def __init__(self, program: Program, result_nbytes: Sequence[int]) -> None:
        self._program, self.result_nbytes = program, result_nbytes
        self.nbytes = sum(map(aligned, result_nbytes))

    @functools.cached_property
    def recipe(self) -> Recipe:
        return recipe_of(self._program)


class Use(NamedTuple):
    """A preparation within a recipe, and which of that one's inputs, scalars, slots and dispatches it has."""

    preparation: Preparation
    inputs: Sequence[int]
    scalars: Sequence[int]
    results: Sequence[int]
    dispatches: range


def _slots(dispatches: Sequence[Dispatch]) -> dict[int, None]:
    """In the order in which they come up."""
    return dict.fromkeys([slot for each in dispatches for slot, _ in (*each.reads, *each.writes)])


def _written(dispatches: Sequence[Dispatch]) -> set[int]:
    return {slot for each in dispatches for slot, _ in each.writes}


class Preparations:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._known = weakref.WeakValueDictionary[Hashable, Preparation]()

    def uses(self, recipe: Recipe) -> list[Use]:
        return [use for marked in recipe.outline.marked if (use := self._use(recipe, marked))]

    def _use(self, recipe: Recipe, marked: Marked) -> Use | None:
        """None unless its results follow from the inputs alone, and the other dispatches only read them."""
        outline, first, end = recipe.outline, marked.dispatches.start, marked.dispatches.stop
        own, later = recipe.dispatches[first:end], recipe.dispatches[end:]
        inputs = [slot for slot in _slots(own) if slot not in marked.slots]
        results = [slot for slot in _slots(later) if slot in marked.slots]
        is_pure = _written(own).issubset(marked.slots) and _written(later).isdisjoint(results)
        if not (is_pure and inputs and results and max(inputs) < outline.input_count):
            return None
        scalars = list(dict.fromkeys([number for each in own for number in each.numbers if isinstance(number, int)]))
        program = self._program(recipe, own, inputs, results, {old: new for new, old in enumerate(scalars)})
        result_nbytes = [outline.nbytes(slot) for slot in results]
        key = tuple(program.dispatches), len(inputs), tuple(result_nbytes), tuple(program.scratch)
        preparation = self._known.setdefault(key, Preparation(program, result_nbytes))
        return Use(preparation, inputs, scalars, results, marked.dispatches)

    def rest(self, recipe: Recipe, skipped: Sequence[Use]) -> Recipe:
        """It takes the results of `skipped` as further inputs."""
        outline, gone = recipe.outline, {number for use in skipped for number in use.dispatches}
        dispatches = [each for number, each in enumerate(recipe.dispatches) if number not in gone]
        inputs = [*range(outline.input_count), *[slot for use in skipped for slot in use.results]]
        return recipe_of(self._program(recipe, dispatches, inputs, range(outline.input_count, outline.array_count), {}))

    def _program(
        self,
        recipe: Recipe,
        dispatches: Sequence[Dispatch],
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Mapping[int, int],
    ) -> Program:
        """Of some of the recipe's dispatches. Their other slots are its scratch, and `scalars` get new places."""
        arrays = [*inputs, *outputs]
        scratch = [slot for slot in _slots(dispatches) if slot not in arrays]
        numbers = {old: new for new, old in enumerate([*arrays, *scratch])}
        renumbered = [
            replace(
                each,
                reads=tuple([(numbers[slot], page) for slot, page in each.reads]),
                writes=tuple([(numbers[slot], page) for slot, page in each.writes]),
                numbers=tuple([scalars.get(x, x) if isinstance(x, int) else x for x in each.numbers]),
            )
            for each in dispatches
        ]
        sizes = list(map(recipe.outline.nbytes, scratch))
        return Program(self._machine, len(inputs), len(arrays), [], Choices(), sizes, renumbered)
