"""The task for a recipe with preparations. It skips those whose arrays it has seen unchanged before."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from vkfuse_providers.gpu.codegen.program import Machine
from vkfuse_providers.gpu.runtime.kept import Lease, Result, Wish
from vkfuse_providers.gpu.runtime.memory import DeviceMemory
from vkfuse_providers.gpu.runtime.slabs import Pages
from vkfuse_providers.gpu.runtime.stream import Stream
from vkfuse_providers.gpu.tasks.preparations import Preparation, Preparations
from vkfuse_providers.gpu.tasks.recipe import Recipe
from vkfuse_providers.gpu.tasks.routine import Routine
from vkfuse_providers.spec import Steps


class Need(NamedTuple):
    """A preparation with the numbers of its arrays and scalars among those of a group or a plan."""

    preparation: Preparation
    arrays: tuple[int, ...]
    scalars: tuple[int, ...]

    def wish(self, array: Callable[[int], Pages], scalars: Sequence[bytes]) -> Wish:
        sources = tuple([block for number in self.arrays for block in array(number)])
        return Wish(self.preparation, sources, tuple([scalars[number] for number in self.scalars]))


class Keeper:
    def __init__(self, machine: Machine, stream: Stream, memory: DeviceMemory) -> None:
        self.preparations, self.stream, self.memory = Preparations(machine), stream, memory
        self._is_on = "kept_weights" in machine.features

    def routine(self, recipe: Recipe) -> Routine:
        if recipe.outline.marked and self._is_on:
            return KeepingRoutine(recipe, self)
        return Routine(recipe, self.stream, self.memory)

    def make_due(self, needs: Iterable[Need], array: Callable[[int], Pages], scalars: Sequence[bytes]) -> Steps:
        """Keeps the results that are worth it, as far as there is room. Others find each only once it is whole."""
        memory, kept, now = self.memory, self.memory.kept, self.memory.kept.now
        for need in needs:
            preparation, found = need.preparation, kept.find(wish := need.wish(array, scalars))
            if isinstance(found, Result) or found > now or not kept.admits(wish, preparation.nbytes):
                continue
            sizes, count = [*preparation.result_nbytes, *preparation.recipe.scratch], len(preparation.result_nbytes)
            if not memory.can_spare(preparation.nbytes) or (made := memory.allocate_if_free(sizes)) is None:
                continue
            try:
                routine, versions = Routine(preparation.recipe, self.stream, memory), wish.versions()
                yield from routine.add([*map(array, need.arrays), *made], wish.scalars)
                if kept.add(wish, versions, made[:count]):
                    del made[:count]
            finally:
                for pages in made:
                    memory.free(pages)


class KeepingRoutine(Routine):
    def __init__(self, recipe: Recipe, keeper: Keeper) -> None:
        super().__init__(recipe, keeper.stream, keeper.memory)
        self._keeper, self.uses = keeper, keeper.preparations.uses(recipe)
        self._preparations: dict[int, Preparation] = {}
        self._rests: dict[tuple[int, ...], Routine] = {}

    def preparation(self, number: int) -> Preparation:
        """That of one of its uses. A replay never asks for those of its temporaries."""
        if (found := self._preparations.get(number)) is None:
            found = self._preparations[number] = self._keeper.preparations.preparation(self.recipe, self.uses[number])
        return found

    @functools.cached_property
    def needs(self) -> list[Need]:
        return [Need(self.preparation(number), use.inputs, use.scalars) for number, use in enumerate(self.uses)]

    def rest(self, skipped: tuple[int, ...]) -> Routine:
        """The routine that takes the results of these needs as further inputs."""
        if (rest := self._rests.get(skipped)) is None:
            recipe = self._keeper.preparations.rest(self.recipe, [self.uses[each] for each in skipped])
            rest = self._rests[skipped] = Routine(recipe, self._stream, self._memory)
        return rest

    def __call__(self, inputs: Sequence[Pages], outputs: Sequence[Pages], scalars: Sequence[bytes], /) -> Steps:
        memory, kept = self._memory, self._memory.kept
        found = [kept.find(need.wish(inputs.__getitem__, scalars)) for need in self.needs]
        if due := [n for n, each in enumerate(found) if not isinstance(each, Result) and each <= kept.now]:
            yield from self._keeper.make_due([self.needs[n] for n in due], inputs.__getitem__, scalars)
            found = [kept.find(need.wish(inputs.__getitem__, scalars)) for need in self.needs]
        if results := {number: each for number, each in enumerate(found) if isinstance(each, Result)}:
            rest, prepared = self.rest(tuple(results)), [pages for each in results.values() for pages in each.arrays]
            with Lease(kept, results.values()):
                if (scratch := memory.allocate_if_free(rest.scratch)) is not None:
                    try:
                        memory.pass_over(self.scratch)
                        yield from rest.add([*inputs, *prepared, *outputs, *scratch], scalars)
                    finally:
                        for pages in scratch:
                            memory.free(pages)
                    kept.skipped_count += len(results)
                    return
        yield from super().__call__(inputs, outputs, scalars)
