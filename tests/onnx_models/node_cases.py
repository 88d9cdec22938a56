"""ONNX's own node tests. `python -m tests.onnx_models.node_cases PATTERN` runs those whose names match, and says why
each one that does not pass fails.
"""

import collections
import functools
import re
import sys
import traceback
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from vkfuse.onnx import backend
from vkfuse.onnx._operators.values import Unsupported


@functools.cache
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None else list(map(plain, value)) if isinstance(value, list) else np.asarray(value)


def assert_same(got, expected, rtol, atol):
    if expected is None:
        assert got is None
    elif isinstance(expected, list):
        assert isinstance(got, list) and len(got) == len(expected)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair, rtol, atol)
    else:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if expected.dtype.name == "bfloat16":  # as ONNX's own runner compares them
            got, expected, rtol = got.astype(np.float32), expected.astype(np.float32), max(rtol, 2**-6)
        np.testing.assert_allclose(got, expected, rtol=rtol, atol=atol)


def check(case):
    prepared = backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        assert_same(list(prepared.run(plain(list(inputs)))), plain(list(outputs)), case.rtol, case.atol)


def main(pattern):
    counts = collections.Counter()
    for name in filter(re.compile(pattern).search, cases()):
        try:
            check(cases()[name])
            counts["passed"] += 1
        except Exception as error:  # noqa: BLE001 - each is reported
            outcome = "refused" if isinstance(error, Unsupported) else "FAILED"
            counts[outcome] += 1
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = "" if outcome == "refused" else f" {type(error).__name__} in {frame.name}:{frame.lineno}"
            print(f"{outcome} {name}{where}: {' '.join(str(error).split())[:300]}")
    print(dict(counts))


if __name__ == "__main__":
    main(sys.argv[1])
