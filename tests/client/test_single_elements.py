"""A loop that branches on single elements seldom waits for the daemon, and `report` points at it."""

import inspect
import random
from collections import Counter

import numpy as np
import pytest

import vkfuse as vf
import vkfuse.numpy as vnp
from vkfuse._core import slow_loops

pytestmark = pytest.mark.providers("cpu")

_STEPS = [
    "a[i, j] = max(a[i, j], a[j, i] + x[i])",
    "a[i, j] = min(a[j, j] * x[j], a[i, i] - 3)",
    "old = a[i, j]; a[i, j] = x[j]; seen.append(bool(old > a[i, j]))",
    "olds.append(a[i, j]); seen.append(olds[len(olds) // 2].item())",
    "row[i] = -x[j]; seen.append((a[2, i] == row[i]).item())",
    "x[i], x[j] = x[j], x[i]; seen.append(abs(x[i]).item())",
    "seen.append(((x[i] < x[j]) ^ (a[i, j] != 0)).item())",
    "copy = a.copy(); copy[i, j] = 1; seen += [copy[i, j].item(), a[i, j].item()]",
    "seen.append((a[i, j] // 3 + x[i] % 5).item())",
]
_RARE_STEPS = ["a[i] = x", "x += 1", "seen.append(x.max().item())"]


@pytest.mark.parametrize("dtype", ["int8", "int64", "float32"])
def test_random_steps_see_what_they_would_in_numpy(provider, dtype):
    rng, start = random.Random(dtype), np.arange(36).reshape(6, 6).astype(dtype)
    scopes = [{"a": xp.array(start), "x": xp.array(start[3]), "seen": [], "olds": []} for xp in (vnp, np)]
    for scope in scopes:
        scope["row"] = scope["a"][2]
    for _ in range(400):
        step = rng.choice(_RARE_STEPS if rng.random() < 0.02 else _STEPS)
        i, j = rng.randrange(6), rng.randrange(6)
        for scope in scopes:
            with np.errstate(all="ignore"):
                exec(step, scope | {"i": i, "j": j})
    for name in ("seen", "a", "x"):
        np.testing.assert_array_equal(*[np.asarray(scope[name]) for scope in scopes])


def _sorted_by_swaps(x):
    for end in range(len(x), 1, -1):
        for i in range(1, end):
            if x[i - 1] > x[i]:
                x[i - 1], x[i] = x[i], x[i - 1]
    return x.tolist()


@pytest.fixture
def no_slow_loops_yet(monkeypatch):
    for name in ("operations", "reads"):
        monkeypatch.setattr(slow_loops, name, Counter())


def _pointed_at():
    return [line.split()[3] for line in vf.report().advice if line.startswith("the loop at")]


def test_branching_on_elements_takes_few_requests_and_is_reported(provider, no_slow_loops_yet):
    values, before = random.Random(0).sample(range(1000), 50), vf.stats()["requests"]
    assert _sorted_by_swaps(vnp.array(values)) == sorted(values)
    assert vf.stats()["requests"] - before < 100
    assert _pointed_at() == [f"{__file__}:{_sorted_by_swaps.__code__.co_firstlineno + 2}"]


def test_an_index_error_still_comes_with_each_read(provider):
    x = vf.arange(4)[vf.asarray([0, 9])]
    for _ in range(30):
        with pytest.raises(IndexError):
            int(x[0] + 1)


@pytest.mark.parametrize("size", [3, 3000])
def test_a_long_loop_is_reported_if_its_arrays_are_tiny(provider, no_slow_loops_yet, size):
    x, line = vf.zeros(size), inspect.currentframe().f_lineno + 1
    for _ in range(12000):
        x = x + 1
    assert _pointed_at() == [f"{__file__}:{line}"] * (size == 3)
