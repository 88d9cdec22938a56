"""Replays that skip preparations. Those of lasting inputs are looked up once, and cost a run nothing after that."""

import math
import operator
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence

from vkfuse_plan.recent import Recent
from vkfuse_providers.gpu.runtime.kept import Kept, Lease, Result
from vkfuse_providers.gpu.runtime.slabs import Pages
from vkfuse_providers.gpu.tasks.bound import Bound, Lasting
from vkfuse_providers.gpu.tasks.keeping import Keeper, Need
from vkfuse_providers.gpu.tasks.variants import MAX_VARIANTS, Variants
from vkfuse_providers.spec import Awaited, Declined, Verdict

# Of one client's plan. Its sizes share one unless they prepare the weights differently.
_MAX_LEASES = 16


class _Found:
    """What is kept for some needs at this moment."""

    def __init__(
        self, kept: Kept, needs: Sequence[Need], array: Callable[[int], Pages], scalars: Sequence[bytes]
    ) -> None:
        # By the needs' places, and when the first of the others is worth making.
        self.results, self.due_at = dict[int, Result](), math.inf
        for place, need in enumerate(needs):
            if isinstance(found := kept.find(need.wish(array, scalars)), Result):
                self.results[place] = found
            elif found < self.due_at:
                self.due_at = found

    def arrays(self) -> list[Pages]:
        return [pages for result in self.results.values() for pages in result.arrays]


class _Leased:
    """Lasting inputs together with their kept results, which are numbered from `first` on."""

    def __init__(self, kept: Kept, buffers: Mapping[int, Pages], found: _Found, first: int) -> None:
        self.results = found.results
        self.lasting = Lasting({**buffers, **dict(enumerate(found.arrays(), first))})
        self.lease = Lease(kept, found.results.values(), self.lasting.close)
        # It is up to date for runs with these scalars, until that time.
        self.scalars: object = None
        self.due_at = 0.0

    def serves(self, scalars: object, now: int) -> bool:
        return not self.lease.has_ended and now < self.due_at and scalars == self.scalars


class Weights(Lasting):
    """A client's lasting inputs, with the leases that end when they do."""

    def __init__(self, buffers: Mapping[int, Pages]) -> None:
        super().__init__(buffers)
        self.buffers = buffers
        self.leased = Recent[Hashable, _Leased](_MAX_LEASES, discard=lambda each: each.lease.end())

    def close(self) -> None:
        super().close()
        self.leased.trim(0)


class LeasingBound:
    """Runs the variant for what is kept. A run that has results to make first takes steps."""

    def __init__(self, variants: Variants, weights: Weights, keeper: Keeper) -> None:
        self._variants, self._weights, self._keeper, self._kept = variants, weights, keeper, keeper.memory.kept
        self._steady_numbers, self._other_numbers = list[int](), list[int]()
        for number, need in enumerate(variants.needs):
            is_steady = all(map(weights.buffers.__contains__, need.arrays))
            (self._steady_numbers if is_steady else self._other_numbers).append(number)
        self._steady = tuple([variants.needs[number] for number in self._steady_numbers])
        self._others = [variants.needs[number] for number in self._other_numbers]
        own = [number for number in range(variants.outer_count) if number not in weights.buffers]
        self._places = dict(zip(own, range(len(own)), strict=True))
        scalars = {number for need in self._steady for number in need.scalars}
        self._pick: Callable[[Sequence[bytes]], object] = operator.itemgetter(*sorted(scalars)) if scalars else len
        self._leased: _Leased | None = None
        # By which of the other needs are kept, and the last that ran.
        self._bounds = Recent[tuple[int, ...], Bound](MAX_VARIANTS)
        self._bound: Bound | None = None

    def stage(self, values: Sequence[bytes], /) -> list[Pages]:
        if self._bound is None:
            raise Declined("it has yet to be joined")
        return self._bound.stage(values)

    def is_next(self) -> bool:
        return self._bound is not None and self._bound.is_next()

    def run(self, buffers: Sequence[Pages], scalars: Sequence[bytes], /) -> Sequence[Verdict]:
        kept, leased = self._kept, self._lease(scalars)
        if self._bound is None or self._others or leased.due_at <= kept.now:
            return self._look_up_and_run(leased, buffers, scalars)
        with leased.lease:
            verdicts = self._bound.run(buffers, scalars)
        kept.skipped_count += len(leased.results)
        return verdicts

    def _look_up_and_run(
        self, leased: _Leased, buffers: Sequence[Pages], scalars: Sequence[bytes]
    ) -> Sequence[Verdict]:
        """Inputs that change from run to run may still be weights, as when one function serves all layers."""
        kept, before = self._kept, self._bound
        others = _Found(kept, self._others, self._arrays_of(buffers), scalars)
        if min(leased.due_at, others.due_at) <= kept.now:
            raise Declined("it has operands to keep")
        if (bound := self._bind(leased, others)) is not before and not bound.is_next():
            raise Declined("the submission has no room for it")
        with leased.lease, Lease(kept, others.results.values()):
            verdicts = bound.run([*buffers, *others.arrays()], scalars)
        kept.skipped_count += len(leased.results) + len(others.results)
        return verdicts

    def steps(
        self, buffers: Sequence[Pages], scalars: Sequence[bytes], /
    ) -> Generator[Awaited | None, None, Sequence[Verdict]]:
        array = self._arrays_of(buffers)
        try:
            is_due = self._lease(scalars).due_at <= self._kept.now
            yield from self._keeper.make_due(self._variants.needs if is_due else self._others, array, scalars)
            leased, others = self._lease(scalars), _Found(self._kept, self._others, array, scalars)
            with leased.lease, Lease(self._kept, others.results.values()):
                verdicts = yield from self._bind(leased, others).steps([*buffers, *others.arrays()], scalars)
        finally:
            if self._weights.is_closed:  # while it waited, and perhaps before its lease began
                self._weights.close()
        self._kept.skipped_count += len(leased.results) + len(others.results)
        return verdicts

    def _arrays_of(self, buffers: Sequence[Pages]) -> Callable[[int], Pages]:
        return lambda number: self._weights.buffers.get(number) or buffers[self._places[number]]

    def _lease(self, scalars: Sequence[bytes]) -> _Leased:
        kept, weights, leased, picked = self._kept, self._weights, self._leased, self._pick(scalars)
        if leased is not None and leased.serves(picked, kept.now):
            return leased
        leased = weights.leased.get(key := (self._variants.outer_count, self._steady))
        if leased is None or not leased.serves(picked, kept.now):
            found = _Found(kept, self._steady, weights.buffers.__getitem__, scalars)
            if leased is None or leased.lease.has_ended or leased.results != found.results:
                if leased is not None:
                    leased.lease.end()
                leased = weights.leased.put(key, _Leased(kept, weights.buffers, found, self._variants.outer_count))
            leased.scalars, leased.due_at = picked, found.due_at
        if leased is not self._leased:
            self._leased, self._bound = leased, None
            self._bounds.trim(0)
        return leased

    def _bind(self, leased: _Leased, others: _Found) -> Bound:
        if (bound := self._bounds.get(key := tuple(others.results))) is None:
            self._bound = None
            kept = *[self._steady_numbers[x] for x in leased.results], *[self._other_numbers[x] for x in key]
            bound = Bound(self._variants.joined(kept), leased.lasting, self._keeper.stream, self._keeper.memory)
            self._bounds.put(key, bound)
        self._bound = bound
        return bound
