"""A row written into a large array, which should cost what it does in a small one."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import vkfuse as vf
from benchmarks import oracles
from benchmarks.cases import Bench, Case, Rival, on_provider
from benchmarks.data import Values, uniform
from benchmarks.peers import Peer

_COLUMNS = 1024
# 1 MiB of float32.
_FEW_ROWS = 256
_MAX_TIMES = 1.5


def _seconds(
    bench: Bench, x: Any, row: Any, places: Sequence[int], submit: Callable[[Any], None], wait: Callable[[], None]
) -> float:
    turns = itertools.cycle(places)

    def write() -> None:
        x[next(turns)] = row
        submit(x)

    for _ in range(8):
        write()
    wait()
    return bench.timer.seconds(write, wait)


@on_provider()
def _time_ours(bench: Bench, row: Values, rows: int, places: Sequence[int]) -> float:
    """The last row is never written."""
    vf.eval(x := vf.ones((rows, _COLUMNS)))
    seconds = _seconds(bench, x, vf.asarray(row), places, vf.eval, vf.sync)
    oracles.additions(row, 1).check((x[places[0]] + x[-1]).numpy())
    return seconds


def _time_peer(bench: Bench, peer: Peer, row: Values, rows: int) -> float:
    x = peer.put(np.ones((rows, _COLUMNS), np.float32))
    seconds = _seconds(bench, x, peer.put(row), range(rows - 1), lambda _: None, peer.wait)
    oracles.additions(row, 1).check(peer.get(x[0] + x[-1]))
    return seconds


def writes(bench: Bench) -> Iterator[Case]:
    row, rows = uniform((_COLUMNS,)), max(_FEW_ROWS, bench.length(1 << 18 if bench.has_gpu_sizes else 1 << 16))
    size = f"{rows // _FEW_ROWS} MiB"

    def at_the_same_number_of_places(count: int) -> float:
        return _time_ours(bench, row, count, range(0, count - 1, count // _FEW_ROWS)[: _FEW_ROWS - 1])

    rivals = [Rival(peer.name, functools.partial(_time_peer, bench, peer, row, rows)) for peer in bench.peers[:1]]
    in_turn = functools.partial(_time_ours, bench, row, rows, range(rows - 1))
    yield Case(f"each row of {size} in turn, queued", in_turn, rivals)
    yield Case(
        f"time for a row of {size} over that for one of 1 MiB",
        lambda: at_the_same_number_of_places(rows) / at_the_same_number_of_places(_FEW_ROWS),
        [],
        {bench.provider: _MAX_TIMES},
        unit="x",
    )
