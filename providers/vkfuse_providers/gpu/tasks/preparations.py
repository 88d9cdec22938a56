"""A recipe taken apart: into each preparation whose results can be kept, and the rest that reads those results."""

import functools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from vkfuse_plan.recent import Recent
from vkfuse_providers.gpu.codegen.program import Dispatch, Machine, Marked, Program
from vkfuse_providers.gpu.runtime.slabs import aligned
from vkfuse_providers.gpu.tasks.recipe import Recipe, recipe_of
from vkfuse_providers.tuning import Choices

_MAX_WIRINGS = 256


class Preparation:
    """As a program of its own. There is one object for equal ones, whatever groups they come from."""

    def __init__(self, program: Program, result_nbytes: Sequence[int]) -> None:
        self._program, self.result_nbytes = program, result_nbytes
        self.nbytes = sum(map(aligned, result_nbytes))

    @functools.cached_property
    def recipe(self) -> Recipe:
        return recipe_of(self._program)


class Use(NamedTuple):
    """Which of a recipe's inputs, scalars, slots and dispatches one of its preparations has."""

    inputs: tuple[int, ...]
    scalars: tuple[int, ...]
    results: tuple[int, ...]
    dispatches: range


def _slots(dispatches: Sequence[Dispatch]) -> dict[int, None]:
    """In the order in which they come up."""
    return dict.fromkeys([slot for each in dispatches for slot, _ in (*each.reads, *each.writes)])


def _written(dispatches: Sequence[Dispatch]) -> set[int]:
    return {slot for each in dispatches for slot, _ in each.writes}


def _use(recipe: Recipe, marked: Marked) -> Use | None:
    """None unless its results follow from the inputs alone, and the other dispatches only read them."""
    first, end = marked.dispatches.start, marked.dispatches.stop
    own, later = recipe.dispatches[first:end], recipe.dispatches[end:]
    inputs = [slot for slot in _slots(own) if slot not in marked.slots]
    results = [slot for slot in _slots(later) if slot in marked.slots]
    is_pure = _written(own).issubset(marked.slots) and _written(later).isdisjoint(results)
    if not (is_pure and results and all(slot < recipe.outline.input_count for slot in inputs)):
        return None
    scalars = dict.fromkeys([number for each in own for number in each.numbers if isinstance(number, int)])
    return Use(tuple(inputs), tuple(scalars), tuple(results), marked.dispatches)


class Preparations:
    """New sizes mostly have the wiring of earlier ones, and prepare their weights alike."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._known = weakref.WeakValueDictionary[Hashable, Preparation]()
        self._in_recipes = weakref.WeakValueDictionary[Hashable, Preparation]()
        self._uses = Recent[Hashable, list[Use]](_MAX_WIRINGS)

    def uses(self, recipe: Recipe) -> list[Use]:
        outline = recipe.outline
        if (uses := self._uses.get(key := (recipe.wiring.key, outline.input_count, outline.marked))) is None:
            uses = self._uses.put(key, [use for marked in outline.marked if (use := _use(recipe, marked))])
        return uses

    def preparation(self, recipe: Recipe, use: Use) -> Preparation:
        outline, own = recipe.outline, recipe.dispatches[use.dispatches.start : use.dispatches.stop]
        name = use, own, *[outline.nbytes(slot) for slot in _slots(own) if slot not in use.inputs]
        if (found := self._in_recipes.get(name)) is None:
            scalars = {old: new for new, old in enumerate(use.scalars)}
            program = self._program(recipe, own, use.inputs, use.results, scalars)
            result_nbytes = [outline.nbytes(slot) for slot in use.results]
            key = tuple(program.dispatches), len(use.inputs), tuple(result_nbytes), tuple(program.scratch)
            found = self._in_recipes[name] = self._known.setdefault(key, Preparation(program, result_nbytes))
        return found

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
