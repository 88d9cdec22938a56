"""Running a provider's trials while no client has work, and giving the plans that exist the tasks that have won."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from vkfuse_daemon.plans.placement import Placed
from vkfuse_daemon.plans.stages import Stage
from vkfuse_daemon.plans.valid_plan import ValidPlan
from vkfuse_daemon.state.client import Client
from vkfuse_daemon.waiting import Work
from vkfuse_providers.spec import Awaited, Provider, Trials, Use

log = logging.getLogger("vkfuse")

# How long after work it begins, and how long after a request that only looked, such as one of `top`.
_AFTER_WORK_S, _AFTER_REQUEST_S = 1.0, 0.2
# Work that interrupts it doubles the first of those, up to so many times, so that few requests ever meet it.
_MAX_DOUBLINGS = 5
# Between looks at a kernel that another thread is building.
_POLL_S = 0.01
# So many plans get each winner at once, and the others when no trial is left.
_MOST_USED = 32


class IdleTuning:
    def __init__(self, provider: Provider[Any], plans: Collection[ValidPlan], clients: Mapping[bytes, Client]) -> None:
        self._provider, self._plans, self._clients = provider, plans, clients
        self._due_at = math.inf
        self._steps: Work[None] | None = None
        self._awaited: Awaited | None = None
        self._doublings, self._is_interrupted = 0, False

    @property
    def is_under_way(self) -> bool:
        return self._steps is not None

    def note_work(self, now: float) -> None:
        if self._provider.trials is not None:
            self.abandon(now)
            self._doublings, self._is_interrupted = min(self._doublings + self._is_interrupted, _MAX_DOUBLINGS), False
            self._due_at = now + _AFTER_WORK_S * 2**self._doublings

    def abandon(self, now: float) -> None:
        """Its memory is free at once, and at most one of its submissions is still running."""
        if (steps := self._steps) is not None:
            self._steps, self._awaited, self._due_at = None, None, now + _AFTER_REQUEST_S
            self._is_interrupted = True
            steps.close()

    def advance(self, now: float) -> float:
        """Takes a step if one is due. Returns when the next is, which may be never."""
        provider = self._provider
        if now < self._due_at or provider.trials is None:
            return self._due_at
        if (sleep_s := provider.collect()) is not None:
            return now + sleep_s
        if self._awaited is not None and not self._awaited.done():
            return now + _POLL_S
        steps = self._steps = self._steps or self._tune(provider.trials)
        self._is_interrupted = False
        error = self._awaited.exception() if isinstance(self._awaited, Future) else None
        try:
            self._awaited = next(steps) if error is None else steps.throw(error)
        except Exception as ending:  # nobody waits for this work, so nobody else could be told
            self._steps, self._awaited, self._due_at, self._doublings = None, None, math.inf, 0
            if not isinstance(ending, StopIteration):
                log.exception("timing variants failed")
        if provider.has_work:
            provider.submit()
        return now

    def _tune(self, trials: Trials) -> Work[None]:
        # The most used come first: theirs are the sizes that are timed.
        plans = sorted(self._plans, key=lambda valid: -valid.run_count)
        for valid in plans:
            if valid.run_count > valid.noted_count:
                self._note(valid, trials)
                yield None
        for steps in trials.due():
            yield from self._renew(plans[:_MOST_USED], trials)
            yield None
            yield from steps
        yield from self._renew(plans, trials)

    def _own_stages(self, placed: Placed | None) -> Iterator[tuple[Stage, int]]:
        """A stage for each of the provider's own tasks, and how many have that task."""
        stages = [x for x in placed.stages if x.provider is self._provider and x.plugin is None] if placed else []
        counts = Counter(id(stage.own_task) for stage in stages)
        return ((stage, counts[key]) for key, stage in {id(x.own_task): x for x in stages}.items())

    def _note(self, valid: ValidPlan, trials: Trials) -> None:
        run_count, valid.noted_count = valid.run_count - valid.noted_count, valid.run_count
        if (placed := valid.placed[False]) is None:
            return
        for stage, count in self._own_stages(placed):
            call = stage.call
            slots, scalars = [placed.slots[x] for x in call.inputs], [valid.source.scalars[x] for x in call.scalars]
            lasting = [place for place, slot in enumerate(call.inputs) if slot in valid.lasting]
            trials.note(Use(call.group, stage.own_task, slots, scalars, lasting), count * run_count)

    def _renew(self, plans: list[ValidPlan], trials: Trials) -> Work[None]:
        """No run is under way, and a plan changes only once its kernels are ready, so no client waits for them."""
        for valid in plans:
            if valid.revision == trials.revision or (placed := valid.placed[False]) is None:
                continue
            if any(trials.is_outdated(stage.call.group, stage.own_task) for stage, _ in self._own_stages(placed)):
                try:
                    valid.placed[False] = yield from placed.renewed()
                except Exception as error:  # noqa: BLE001 - its old tasks still work
                    log.warning("a plan keeps its variants: %r", error)
                for client in self._clients.values():
                    for habit in client.habits.values():
                        habit.forget(valid)
            valid.revision = trials.revision
            yield None
