"""The best few of many scores."""

from collections.abc import Iterator

import numpy as np

import vkfuse as vf
from benchmarks.cases import Bench, Case, gpu_targets
from benchmarks.data import sample, uniform
from benchmarks.kernels.common import lengths
from benchmarks.oracles import Oracle
from benchmarks.side_by_side import Inputs, Way, label

_KEPT = 10


def topk(bench: Bench) -> Iterator[Case]:
    x = uniform((64, *lengths(bench, 1 << 20, axes=1, multiple=16)))
    rows = sample(len(x), 4)
    oracle = Oracle((len(x), _KEPT), rows, np.sort(x[rows])[:, : -_KEPT - 1 : -1], 0)
    ways = {"torch": Way("PyTorch", lambda torch, x: torch.topk(x, _KEPT).values, gpu_targets(1.2))}
    name = f"{_KEPT} of {label(x.shape)}"
    yield Inputs(bench, x).case(name, lambda x: vf.topk(x, _KEPT).values, ways, oracle, {"memory": x.nbytes})
