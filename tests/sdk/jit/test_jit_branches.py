"""A branch that only some sizes take runs once for a call, whatever it does."""

import threading
import types

import numpy as np
import pytest

import vkfuse as vf

pytestmark = pytest.mark.providers("cpu")
BRANCHES = [
    "counts[0] += 1; x = x * counts[0]",
    "np.add(counts, 1, out=counts); x = x * counts[0]",
    "counts.fill(counts[0] + 1); x = x * counts[0]",
    "with open(path, 'a') as file: file.write('a')",
    "try:\n   x = x * held.step * queue.pop()\n  finally: held.step += 1",
    "try:\n   queue.append(7); x = x * queue[-1]\n  finally: queue.pop()",
    "try:\n   x = x * queue.pop()\n  except: pass\n  x = x * queue.pop()",
    "try: counts[0] += 1; x = x * counts[0]\n  finally: held.step += 1",
    "try: np.add(counts, 1, out=counts); x = x * counts[0]\n  except: pass",
    "for _ in 'a':\n   try:\n    x = x * held.step\n   finally: held.step += 1",
]


@pytest.mark.parametrize("branch", BRANCHES)
def test_its_effects_are_not_repeated(provider, tmp_path, branch):
    def outcome(wrapper, path):
        counts, held, queue = np.zeros(1), types.SimpleNamespace(step=1), [1, 2, 3, 4, 5]
        names = {"np": np, "counts": counts, "held": held, "queue": queue, "path": str(path)}
        path.touch()
        exec(f"def function(x, n):\n if n > 4:\n  {branch}\n return x * n", names)
        function = wrapper(names["function"])
        return [function(vf.ones(2), n).tolist() for n in (2, 6, 3)], counts[0], held, queue, path.read_text()

    assert outcome(vf.jit, tmp_path / "jit") == outcome(lambda function: function, tmp_path / "plain")


@pytest.mark.parametrize("line", ["return", "return x", "break", "continue", "pass", "x = x * {5: 2}.get(n, 1)"])
@pytest.mark.parametrize("test", ["n > 4", "n < 4", "n in {6}"])
def test_a_lock_around_it_is_released(provider, test, line):
    names = {"lock": (lock := threading.RLock())}
    exec(f"def function(x, n):\n for _ in 'a':\n  with lock:\n   if {test}: {line}\n return x * n", names)
    jitted = vf.jit(names["function"])
    for n in (2, 6, 3, 7):
        assert repr(jitted(vf.ones(2), n)) == repr(names["function"](vf.ones(2), n))
        with pytest.raises(RuntimeError, match="un-acquired"):
            lock.release()


def test_calls_that_take_turns_at_two_branches_stop_being_traced(provider):
    traces = []

    @vf.jit
    def function(x, n):
        traces.append(1)
        return x * n if n % 2 else x + n

    for n in range(2, 20):
        if n == 9:
            traces.clear()
        assert function(vf.ones(1), n).item() == (n if n % 2 else n + 1)
    assert not traces
