"""A value that carries a gradient may be printed and branched on, but not handed to the host."""

import logging
import math
import pickle
import statistics
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pytest
import scipy.special

import vkfuse as vf

pytestmark = [
    pytest.mark.usefixtures("provider"),
    pytest.mark.providers("cpu"),
    pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning"),
]

X = np.float32([1, -2, 3])
MODULES = {"np": np, "pd": pd, "vf": vf, "math": math, "pickle": pickle, "scipy": scipy, "statistics": statistics}
READS = [
    "math.exp(x[0])", "float(x.sum())", "complex(x[0])", "x[0].item()", "x.item(1)", "x.tolist()", "x.numpy()",
    "x.numpy(out=host)", "x.tobytes()", "bytes(x)", "np.asarray(x)", "np.array(x, float)", "np.array([x[0], x[1]])",
    "np.float32(x[0])", "np.from_dlpack(x)", "np.sum([x, x])", "host.dot(x)", "host.__iadd__(x)", "np.copyto(host, x)",
    "np.add.at(host, [0, 0, 1], x)", "np.putmask(host, host > 0, x)", "np.cbrt(x, out=host)", "math.fsum(x)",
    "statistics.fmean(x)", "scipy.special.logsumexp(x)", "pd.Series(x)", "pd.Series(host) * x", "pickle.dumps(x)",
    "pickle.loads(ForkingPickler.dumps(x))", "vf.publish('name', x)", "(x * 1j)[0].item()",
]  # fmt: skip


@pytest.mark.parametrize("code", READS)
def test_a_read_raises_and_names_the_cure(code):
    def read(x):
        eval(code, {**MODULES, "ForkingPickler": ForkingPickler, "x": x, "host": np.ones(3, np.float32)})

    with pytest.raises(TypeError, match=r"grad: .*stop_gradient"):
        vf.grad(lambda x: (read(x), x.sum())[1])(X)
    assert vf.grad(lambda x: (read(vf.stop_gradient(x)), x.sum())[1])(X).tolist() == [1, 1, 1]
    if vf.published():
        vf.unpublish("name")


def test_an_inner_function_may_not_read_the_outer_ones_variable():
    with pytest.raises(TypeError, match="stop_gradient"):
        vf.grad(lambda x: vf.grad(lambda y: y * float(x))(1.0))(2.0)


def test_text_branches_and_whole_numbers_are_allowed(capsys, caplog):
    def f(x):
        total = (x * x).sum()
        print(x, f"{total:.1f}", "%.2f %d" % (total, total))  # noqa: UP031
        logging.getLogger().warning("loss %.3f", total)
        steps = int(x[0]) + round(x[0]) + math.floor(x[2]) + math.ceil(x[2]) + x.argmax().item()
        return total * steps if total > 1 and np.isfinite(total) and (x > 0).numpy().any() else x[0]

    assert vf.grad(f)(X).tolist() == [20, -40, 60]
    assert capsys.readouterr().out == "[ 1. -2.  3.] 14.0 14.00 14\n"
    assert caplog.messages == ["loss 14.000"]


def test_results_can_be_read_afterwards():
    kept = []
    (value, aux), gradient = vf.value_and_grad(lambda x: (kept.append(x * 2) or x.sum(), x + 1), has_aux=True)(X)
    assert (float(value), aux.tolist(), kept[0].tolist(), gradient.tolist()) == (2, [2, -1, 4], [2, -4, 6], [1, 1, 1])
