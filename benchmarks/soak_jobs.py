"""What the clients of the soak do. The data is whole numbers, so every answer must equal NumPy's exactly."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkfuse as vf
from benchmarks.oracles import WrongAnswer

Values = NDArray[np.float32]

# Inline, through the ring, and large enough for the pools.
SHAPES = ((8, 16), (96, 128), (512, 1024))
TABLE_NAME = "soak table"


def table() -> Values:
    return np.arange(1 << 16, dtype=np.float32)


def _expect(actual: Any, expected: Any) -> None:
    if not np.array_equal(actual := np.asarray(actual), expected):  # or the daemon would do the comparing
        raise WrongAnswer(f"wrong answer: {actual} is not {expected}")


def elementwise(host: Values) -> None:
    _expect(vf.maximum(vf.asarray(host) * 3 - 1, 0), np.maximum(host * 3 - 1, 0))


def reduction(host: Values) -> None:
    x = vf.asarray(host)
    _expect((x * x).sum(axis=1), (host * host).sum(axis=1))


def product(host: Values) -> None:
    x = vf.asarray(host)
    _expect(x[:32] @ x.T, host[:32] @ host.T)


def loop_without_reads(host: Values) -> None:
    total = x = vf.asarray(host)
    for _ in range(20):
        vf.eval(total := total + x)
    _expect(total, 21 * host)


def shared_memory(host: Values) -> None:
    shared = vf.host_empty(host.shape, host.dtype)
    shared[:] = host
    _expect((-vf.asarray(shared)).numpy(out=shared), -host)


def threads(host: Values) -> None:
    x = vf.asarray(host)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda number: _expect(x + number, host + number), range(3)))


def forked_child(host: Values) -> None:
    x = vf.asarray(host)
    if not (child := os.fork()):
        try:
            os._exit(not np.array_equal((x + 1).numpy(), host + 1))
        finally:
            os._exit(1)
    _expect(os.waitpid(child, 0)[1], 0)


def published_table(host: Values) -> None:
    _expect(vf.lookup(TABLE_NAME)[: host.shape[1]] + host, table()[: host.shape[1]] + host)


def replaced_name(host: Values) -> None:
    """All clients write over one name, and whichever value a reader gets must be whole."""
    vf.publish("soak latest", vf.asarray(np.full(4096, host[0, 0])))
    latest = vf.lookup("soak latest").numpy()
    _expect(latest, np.full(4096, latest[0]))


def decomposition(host: Values) -> None:
    """Large enough for a worker process. The inverse of a permutation is its transpose."""
    order = np.argsort(np.resize(host, 400), kind="stable")
    permutation = np.eye(len(order), dtype=np.float32)[order]
    _expect(vf.linalg.inv(2 * vf.asarray(permutation)), permutation.T / 2)


def endless_decomposition(host: Values) -> None:
    """It would take hours, so its client is always killed first."""
    matrix = vf.asarray(np.resize(host, (700, 701))[:, 1:])
    vf.linalg.slogdet(vf.broadcast_to(matrix, (1 << 20, *matrix.shape)))[1].numpy()


JOBS: tuple[Callable[[Values], None], ...] = (
    elementwise, reduction, product, loop_without_reads, shared_memory, threads, forked_child, published_table,
    replaced_name, decomposition,
)  # fmt: skip
