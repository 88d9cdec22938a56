"""Where a group runs: on the event loop if it is tiny, on threads if it can be stopped there, or else in a worker."""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from vkfuse_plan import plan
from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.cpu.blocks import registers
from vkfuse_providers.cpu.expression import Bound
from vkfuse_providers.cpu.memory import HostMemory
from vkfuse_providers.cpu.running.costs import Cost
from vkfuse_providers.cpu.running.packing import Packed
from vkfuse_providers.cpu.running.pool import Workers
from vkfuse_providers.cpu.running.scratch import UNCOUNTED_NBYTES, Crowded, Scratch
from vkfuse_providers.cpu.turns import TURN_S, Turns
from vkfuse_providers.spec import Awaited, Change, Preparer, Promiser, Stoppable
from vkfuse_settings import Settings

Compute = Callable[[Bound], None]
# Starts a group. It returns None if the group has already run.
Start = Callable[[Bound], Stoppable | None]
# Gives that, and the working memory that the group cannot do without.
Place = Callable[[plan.Group, Compute, Cost, Preparer], tuple[Start, int]]

# Below this, handing a group to another thread takes longer than running it.
_INLINE_S = 0.00013
# Work that holds the GIL runs on the event loop up to this. From a thread it would hold up a request many times over.
_MAX_GIL_S = 0.008
_MAX_STEP_S = 0.5
_UNKNOWN = Cost(0)
_COPY_S_PER_BYTE = 0.4e-9
# Work that threads could do goes to a worker too if it takes this long, and this many times as long as its copies.
_LONG_S, _TIMES_THE_COPIES = 1.0, 20


def is_long(cost: Cost, cores: int) -> bool:
    """Whether work that threads could do may go to a worker."""
    return cost.seconds / cores >= _LONG_S


def _at_once(compute: Compute, bound: Bound) -> None:
    with np.errstate(all="ignore"):
        compute(bound)


@dataclass(frozen=True)
class _Job:
    """A group as a worker gets it. `nbytes` is what the worker is expected to grow by."""

    recipe: bytes
    packed: Packed
    nbytes: int
    needs_all_cores: bool


def _job(group: plan.Group, prepare: Preparer, cost: Cost) -> _Job:
    packed = Packed(group)
    nbytes = sum(packed.sizes) + sum(slot.nbytes for slot in group.results())
    return _Job(pickle.dumps((prepare, packed.group)), packed, nbytes + cost.scratch_nbytes, cost.needs_blas_threads)


class InWorker:
    """In a worker, every group runs at once. BLAS keeps its own threads for long decompositions and plugins."""

    def __init__(self) -> None:
        self._blas = ThreadpoolController().select(user_api="blas")

    def _on_one_blas_thread(self, compute: Compute, bound: Bound) -> None:
        with self._blas.limit(limits=1):
            _at_once(compute, bound)

    def place(self, _group: plan.Group, compute: Compute, cost: Cost, _prepare: Preparer) -> tuple[Start, int]:
        return functools.partial(_at_once if cost.needs_blas_threads else self._on_one_blas_thread, compute), 0


class Running:
    def __init__(self, settings: Settings, memory: HostMemory, cores: int) -> None:
        self._cores = cores
        self._memory = memory
        self._scratch = Scratch(memory)
        # OpenBLAS gives its threads to one call at a time, so a small product would wait for another's large one.
        self._blas_limit = ThreadpoolController().select(user_api="blas").limit(limits=1)
        self.turns = Turns(cores)
        self.workers = Workers(settings, cores, memory.limit_nbytes)

    def _on_threads(self, compute: Compute, cost: Cost, bound: Bound, is_promised: bool, work: Stoppable) -> None:
        with (
            self._scratch.reserved(0 if is_promised else cost.scratch_nbytes, work),
            self.turns.taken_by(work, is_long=cost.seconds > TURN_S),
            registers.borrowed(),
        ):
            _at_once(compute, bound)

    def _in_worker(self, job: _Job, bound: Bound, is_promised: bool, work: Stoppable) -> None:
        nbytes, message = 0 if is_promised else job.nbytes, (job.recipe, job.packed.sizes, list(bound.scalars))
        while True:
            try:
                with self._scratch.reserved(nbytes, work) as grow_to:
                    inputs, outputs = job.packed.pieces(bound.inputs), bound.outputs
                    # To pass the limit by the error of our own estimate is better than to lose an array.
                    takes = (lambda _: None) if is_promised else grow_to
                    return self.workers.run(work, message, inputs, outputs, takes, needs_all_cores=job.needs_all_cores)
            except Crowded as crowded:  # it took more than was expected, so it starts again when there is more
                nbytes = max(crowded.nbytes, min(2 * crowded.nbytes, self._scratch.room_nbytes))

    def _starter(self, run: Callable[[Bound, bool, Stoppable], None]) -> Start:
        """`run` is told whether its working memory is part of a promise."""
        return lambda bound: self.turns.start(functools.partial(run, bound, self._memory.drawing is not None))

    def in_worker(self, group: plan.Group, prepare: Preparer, cost: Cost = _UNKNOWN) -> tuple[Start, int]:
        job = _job(group, prepare, cost)
        return self._starter(functools.partial(self._in_worker, job)), job.nbytes

    def place(self, group: plan.Group, compute: Compute, cost: Cost, prepare: Preparer) -> tuple[Start, int]:
        """`prepare` is how a worker makes the same `compute`."""
        if cost.seconds <= (_MAX_GIL_S if cost.holds_gil else _INLINE_S):
            return functools.partial(_at_once, compute), 0
        if cost.holds_gil or cost.needs_blas_threads or cost.step_s > _MAX_STEP_S:
            return self.in_worker(group, prepare, cost)
        on_threads = functools.partial(self._on_threads, compute, cost)
        if not is_long(cost, self._cores):
            return self._starter(on_threads), cost.scratch_nbytes
        job = _job(group, prepare, cost)
        if cost.seconds / self._cores < _TIMES_THE_COPIES * _COPY_S_PER_BYTE * (job.nbytes - cost.scratch_nbytes):
            return self._starter(on_threads), cost.scratch_nbytes

        def wherever_it_fits(bound: Bound, is_promised: bool, work: Stoppable) -> None:
            if not is_promised and 2 * job.nbytes <= self._memory.room_nbytes:
                self._in_worker(job, bound, is_promised, work)
            else:
                on_threads(bound, is_promised, work)

        return self._starter(wherever_it_fits), cost.scratch_nbytes

    def promiser(self, changes: Sequence[Change]) -> Promiser:
        return functools.partial(self._scratch.promise, max(itertools.accumulate(each.nbytes for each in changes)))

    def wait_for_room(self, nbytes: int) -> Generator[Awaited | None, None, bool]:
        """It queues as scratch does, and keeps the room from other groups until the event loop is about to take it."""
        memory = self._memory
        # No run waits for its own promise.
        if nbytes > UNCOUNTED_NBYTES and (memory.busy_nbytes or memory.drawn_nbytes) and memory.drawing is None:
            with contextlib.suppress(OutOfMemory), contextlib.ExitStack() as held:
                yield self.turns.start(lambda work: held.enter_context(self._scratch.reserved(nbytes, work)))
                return True
        return False

    def trim(self) -> None:
        registers.trim()
        self.workers.trim()

    def close(self) -> None:
        self.turns.close()
        self.workers.close()
        self._blas_limit.restore_original_limits()
