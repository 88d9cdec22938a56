"""Making a plan ready at its next sizes while the device is still at the last, if they grow as those of a cache do."""

import contextlib

from vkfuse_daemon.execution.definitions import Definitions
from vkfuse_daemon.execution.joining import Joining
from vkfuse_daemon.waiting import Work
from vkfuse_plan.templates import Template
from vkfuse_providers.spec import Steps


class Foresight:
    """It works on one guess at a time, and fills only caches that all clients share."""

    def __init__(self, definitions: Definitions, joining: Joining) -> None:
        self._definitions, self._joining = definitions, joining
        self._guess: object = None
        self._steps: Work[None] | None = None

    @property
    def has_steps(self) -> bool:
        return self._steps is not None

    def begin(self, template: Template, last: tuple[int, ...], sizes: tuple[int, ...], kept: tuple[int, ...]) -> None:
        """The run at the `last` sizes, which may have overtaken the guess at those, asked for the results `kept`."""
        if self._steps is None or self.is_at(template, last):
            self._guess, self._steps = (template, sizes), self._prepare(template, sizes, kept)

    def advance(self) -> None:
        """Takes a short step. A guess is given up if it would have to wait, as for a new kernel."""
        if (steps := self._steps) is not None and next(steps, steps) is not None:
            self._guess = self._steps = None
            steps.close()

    def is_at(self, template: Template, sizes: tuple[int, ...]) -> bool:
        return self._guess == (template, sizes)

    def finish(self) -> Steps:
        guess = self._guess
        while self.has_steps and self._guess is guess:
            self.advance()
            yield None

    def _prepare(self, template: Template, sizes: tuple[int, ...], kept: tuple[int, ...]) -> Work[None]:
        with contextlib.suppress(Exception):  # if a run does bring these sizes, it gets the error
            placed = (yield from self._definitions.fill(template, sizes)).placed[False]
            if placed is None or (schedule := placed.usual) is None:
                return
            yield from placed.compile(schedule.stages)
            schedule.is_compiled = True
            yield None
            if all(placed.source.input_count <= slot < len(placed.source.slots) for slot in kept):
                self._joining.joined(placed, schedule, kept)
