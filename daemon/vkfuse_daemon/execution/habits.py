"""Which inputs of a plan a client brings every time, such as a model's weights. Replays do not look at those."""

import operator
from collections import deque
from collections.abc import Callable
from typing import Any

from vkfuse_daemon.memory.verdicts import is_sound
from vkfuse_daemon.residency import Account, Binding, Resident
from vkfuse_plan.wire.messages import Run
from vkfuse_providers.spec.joining import Joiner

# With more changing inputs than this, it is looked at again now and then whether they still change.
_FEW_INPUTS, _LOOK_AGAIN_AFTER = 4, 64
# For each plan of a client: how many sizes and sets of results are kept ready, and how many groups they may have in
# all. Each keeps its plan at that size, even after the cache of plans has dropped it.
MAX_READY, MAX_READY_GROUPS = 512, 1 << 18


class Split(Binding):
    """A plan's inputs as the lasting ones, by place, and the places of those that change."""

    def __init__(self, account: Account, held: dict[int, Resident], count: int, joiner: Joiner, device: str) -> None:
        super().__init__(account, list(held.values()))
        self.held, self.changing = held, [place for place in range(count) if place not in held]
        self.lasting = joiner.hold({place: array.copies[device] for place, array in held.items()})
        # What `replays.py` has worked out for runs on these.
        self.ready: dict[object, Any] = {}
        # The latest new sizes, and the guess at the next.
        self._sizes: deque[tuple[int, ...]] = deque(maxlen=3)
        self._guess: tuple[int, ...] | None = None

    def sizes_after(self, sizes: tuple[int, ...]) -> tuple[int, ...] | None:
        """It is told of all new sizes. It knows the next while they go with a steady count, or with its square."""
        was_right = sizes == self._guess
        self._sizes.append(sizes)
        if len(self._sizes) == 3:
            self._guess = tuple([a - 3 * b + 3 * c for a, b, c in zip(*self._sizes, strict=False)])
        return self._guess if was_right else None

    def add_ready(self, key: object, ready: object, group_count: int) -> None:
        self.keep_latest(min(MAX_READY, MAX_READY_GROUPS // max(group_count, 1)) - 1)
        self.ready[key] = ready

    def keep_latest(self, count: int) -> None:
        while len(self.ready) > max(count, 0):
            del self.ready[next(iter(self.ready))]

    def end(self) -> None:
        if not self.has_ended:
            super().end()
            self.lasting.close()
            self.ready.clear()


def _is_plain(array: Resident, device: str) -> bool:
    """Whether it is on the device, and known to be sound."""
    return device in array.copies and not (array.missing_nbytes or array.is_claimed) and is_sound(array)


class Habit:
    """One client's runs of one plan. An input is lasting if the run before had it too."""

    def __init__(self, account: Account, ids: list[int], joiner: Joiner, device: str) -> None:
        self._account, self._joiner, self._device = account, joiner, device
        self.last_ids, self._runs_left = ids, 0
        self._split: Split | None = None
        self._pick: Callable[[list[int]], object] = len
        self._lasting_ids: object = None

    def follow(self, command: Run) -> Split:
        """The split for the next run, which has as many inputs as the last."""
        ids, split = command.inputs, self._split
        if split is None or split.has_ended or not self._runs_left or self._pick(ids) != self._lasting_ids:
            split = self._split_again(command)
        self.last_ids = ids
        self._runs_left -= 1
        return split

    def _split_again(self, command: Run) -> Split:
        ids, arrays, split, donated = command.inputs, self._account.arrays, self._split, set(command.donated)
        # A client may give a new array the id of the last.
        before, held = {} if split is None else split.held, {}
        for place, (each, last) in enumerate(zip(ids, self.last_ids, strict=True)):
            array = arrays.get(each) if each == last and place not in donated else None
            if array is not None and before.get(place, array) is array and _is_plain(array, self._device):
                held[place] = array
        if split is None or split.has_ended or held != split.held:
            self.end()
            split = self._split = Split(self._account, held, len(ids), self._joiner, self._device)
        self._pick = operator.itemgetter(*held) if held else len
        self._lasting_ids = self._pick(ids)
        self._runs_left = _LOOK_AGAIN_AFTER if len(split.changing) > _FEW_INPUTS else -1
        return split

    def forget(self, valid: object) -> None:
        """That plan has new tasks."""
        ready = self._split.ready if self._split is not None else {}
        for key in [key for key, each in ready.items() if each is not None and each.valid is valid]:
            del ready[key]

    def trim(self, share: float) -> None:
        if self._split is not None:
            self._split.keep_latest(round(share * MAX_READY))

    def end(self) -> None:
        if self._split is not None:
            self._split.end()
