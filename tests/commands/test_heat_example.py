"""examples/heat.py, run as its docstring says."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from support.daemons import PATIENCE_S, ROOT

import vkfuse as vf

EXAMPLE = ROOT / "examples" / "heat.py"


@pytest.mark.one_gpu
@pytest.mark.parametrize(("size", "steps"), [(25, 700), pytest.param(370, 300, marks=pytest.mark.providers("cpu"))])
def test_it_matches_numpy_copies_nothing_and_makes_few_plans(provider, tmp_path, size, steps):
    before = vf.stats()
    command = [sys.executable, EXAMPLE, tmp_path / "out.npy", "--size", str(size), "--steps", str(steps)]
    output = subprocess.check_output(command, text=True, timeout=PATIENCE_S)
    after = vf.stats()
    plate = np.zeros((size, size))
    plate[0] = 100
    centre = runpy.run_path(EXAMPLE)["solve"](plate, steps)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), plate, rtol=1e-4, atol=1e-6)
    assert float(output.split()[4]) == pytest.approx(centre[-1], rel=1e-3, abs=1e-6)
    assert after["write_copies"] == before["write_copies"]
    assert after["writes_in_place"] - before["writes_in_place"] >= 4 * steps
    assert after["plans_received"] - before["plans_received"] <= 6
