"""Loops that read a large array between their writes neither copy it nor keep its old values."""

import numpy as np
import pytest
from support.oracle import equal

import vkfuse as vf
from vkfuse_plan.graph import toposort


def _run(xp, body, count):
    scope = {"np": np, "a": xp.asarray(np.arange(520 * 256, dtype="int32").reshape(520, 256) % 7), "log": []}
    exec(f"change = a[0, 0]\nfor i in np.arange({count}) % 520:\n i = int(i); {body}", scope)
    return [np.asarray(x) for x in (scope["change"], scope["a"], *scope["log"][::97])]


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("a[i] = a[i - 1] + 1; log.append(a[i].max())", 1200),
        ("a[i] = a[i - 1] + 1; log.append((a * a).max())", 20),
        ("log.append(abs(a[1:] - a[:-1]).max()); a[i] = i", 20),
        ("new = (a[i - 1] + a[i]) // 3; change = np.maximum(change, abs(new - a[i]).max()); a[i] = new", 500),
        ("old = a[i] * 2; a[i] = a[i - 1] // 2; change = change + abs(old - a[i]).max()", 20),
        ("old = a[i] * 2; a[i] = a[i - 1] // 2; change = int(abs(old - a[i]).max())", 20),
        ("old = a[i] * 2; a[i] = a[i - 1] // 2; change = change + abs(old - a[i]).max()", 700),
    ],
)
def test_a_loop_copies_nothing(provider, body, count):
    before = vf.stats()["write_copies"]
    assert all(map(equal, _run(vf, body, count), _run(np, body, count)))
    assert vf.stats()["write_copies"] == before


@pytest.mark.parametrize("size", [100_000, 200_000])
def test_a_read_that_ends_a_long_loop_can_be_tried_again(start_daemon, size):
    start_daemon("cpu", client_memory_limit="4MiB")
    x = vf.asarray(np.zeros(size, "float32"))
    for _ in range(4600):
        x = x + 1
    held = [node for node in toposort([x.node]) if node.op == "input"]  # so that no block writes over it
    hog = vf.asarray(np.zeros((1 << 20) - size - 1000, "float32"))
    with pytest.raises(vf.OutOfMemory):
        x.numpy()
    del hog, held
    assert equal(x, np.full(size, 4600))
