"""The recipes of recent groups, and formulas for those of groups that differ from them only in offsets and sizes.

Either way a group gets just the recipe that it would have got first, so results do not depend on what ran before.
"""

import logging
from collections.abc import Hashable
from dataclasses import dataclass

from msgspec.structs import replace

from vkfuse_plan import plan
from vkfuse_plan.composites.routines import failure_of
from vkfuse_plan.recent import Recent
from vkfuse_plan.size_classes import SizeClasses, Trial
from vkfuse_providers.gpu.codegen.program import Machine, Program
from vkfuse_providers.gpu.kernels.groups import emit
from vkfuse_providers.gpu.kernels.products.choice import candidates
from vkfuse_providers.gpu.tasks import skeletons
from vkfuse_providers.gpu.tasks.recipe import Recipe, recipe_of
from vkfuse_providers.spec import InPlace
from vkfuse_providers.tuning import Choices

log = logging.getLogger("vkfuse")

_MAX_RECIPES = _MAX_FAMILIES = 1024
# In one family, and in all. A product has a class for each tile, split and alignment.
_MAX_CLASSES, _MAX_CLASSES_IN_ALL = 48, 1024
# A group with more takes far longer to run than to prepare.
_MAX_DISPATCHES = 32


def new_recipe(machine: Machine, group: plan.Group, choices: Choices, pairs: InPlace = ()) -> Recipe:
    program = Program.for_group(machine, group, choices, records=int(failure_of(group) is not None))
    # Such an input is read through its output's binding, as the others promise not to share what they read.
    if moved := {operand: program.input_count + output for output, operand in pairs}:
        group = plan.with_arguments(
            group, lambda x: replace(x, operand=moved.get(x.operand, x.operand)) if type(x) is plan.Load else x
        )
    emit(program, group, range(program.input_count, program.array_count))
    return recipe_of(program)


@dataclass(slots=True)
class _Family:
    """The groups of one skeleton."""

    # None if their kernels' code cannot run on symbols.
    classes: SizeClasses[Recipe] | None
    first_plan: int
    class_count: int = 0


class Cookbook:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._recipes = Recent[Hashable, Recipe](_MAX_RECIPES)
        self._families = Recent[Hashable, _Family](_MAX_FAMILIES, _MAX_CLASSES_IN_ALL)
        self._plan = 0

    def end_plan(self) -> None:
        """Sizes that differ within a plan, as those of a network's layers do, are no sign that any will change."""
        self._plan += 1

    def recipe(self, group: plan.Group, choices: Choices, pairs: InPlace = ()) -> Recipe:
        skeleton, case = skeletons.split(group)
        name = skeleton, pairs, *choices.wanted.items()
        if (family := self._families.get(name)) is None:
            family = self._families.put(name, _Family(SizeClasses(case, max_count=_MAX_CLASSES), self._plan))
        if found := self._recipes.get((name, case)) or (family.classes and family.classes.find(case)):
            choices.made, choices.offered = found.choices.made, found.choices.offered
            return found
        made = new_recipe(self._machine, group, choices, pairs)
        if len(made.dispatches) > _MAX_DISPATCHES:
            return made
        if family.classes and family.first_plan < self._plan and (trial := family.classes.trial(case)):
            if not self._generalises(trial, group, pairs, made):
                family.classes = None
            family.class_count = min(family.class_count + 1, _MAX_CLASSES)
            self._families.put(name, family, family.class_count)
            self._families.trim(1)
        return self._recipes.put((name, case), made)

    def _generalises(self, trial: Trial[Recipe], group: plan.Group, pairs: InPlace, made: Recipe) -> bool:
        """Adds the group's class. Returns whether that gives the group the recipe that it got without symbols."""
        try:
            with trial:
                general = skeletons.with_numbers(group, iter(trial.numbers))
                found = trial.conclude(new_recipe(self._machine, general, Choices(made.choices.wanted), pairs))
        except Exception:  # such as NumPy's, when a composite's definition hands it a length
            log.debug("a %s group cannot be prepared on symbols", group.kind, exc_info=True)
            return False
        return (found.dispatches, found.scratch, found.outline) == (made.dispatches, made.scratch, made.outline)

    def trim(self, share: float) -> None:
        self._recipes.trim(share)
        self._families.trim(share)
        candidates.cache_clear()
