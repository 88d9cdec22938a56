"""ONNX's node tests: each one passes or is refused, but for the few whose expected values cannot be had."""

import re
import zlib

import numpy as np
import pytest
from node_cases import assert_same, cases, check
from onnx.reference import ReferenceEvaluator
from support.daemons import GPU_PROVIDERS

from vkfuse.onnx import Unsupported, backend

# They expect NumPy's own draws.
RANDOM = re.compile("test_bernoulli")
# They spell out log(sum(exp)), and expect more digits than that has. ONNX's reference evaluator fails them too.
SPELT_OUT = re.compile("test_logsoftmax_small_log_probability_.*_expanded(_ver18)?$")
# What it expects has been rounded to float16 at more steps, and is further from the true value than ours.
ROUNDED = "test_attention_4d_causal_fp16_expanded"
# They expect the 2e-7 that NumPy's own FFT leaves where the true value is 0, and allow 1e-7. So only `cpu` passes them.
NUMPYS_NOISE = re.compile("test_dft_inverse")
LEAST_PASSED = 1982
GPU_SAMPLE = 40


def usual():
    return [name for name in cases() if not (RANDOM.match(name) or SPELT_OUT.match(name) or name == ROUNDED)]


def outcomes(names):
    """How many pass, and the failures."""
    passed, failed = 0, {}
    for name in names:
        try:
            check(cases()[name])
            passed += 1
        except Unsupported:
            pass
        except Exception as error:  # noqa: BLE001 - all are reported together
            failed[name] = repr(error)
    return passed, failed


@pytest.mark.providers("cpu")
def test_each_passes_or_is_refused(provider):
    passed, failed = outcomes(usual())
    assert not failed
    assert passed >= LEAST_PASSED


@pytest.mark.providers(*GPU_PROVIDERS)
def test_a_sample_passes_on_the_gpu(provider):
    names = [name for name in usual() if not NUMPYS_NOISE.match(name)]
    passed, failed = outcomes(sorted(names, key=lambda name: zlib.crc32(f"{provider}{name}".encode()))[:GPU_SAMPLE])
    assert not failed
    assert passed >= GPU_SAMPLE * 3 // 4


def results(pattern):
    found = [case for name, case in cases().items() if re.match(pattern, name)]
    assert found
    return [
        (case, given, backend.run_model(case.model, list(given))[0]) for case in found for given, _ in case.data_sets
    ]


@pytest.mark.providers("vulkan")
def test_an_inverse_transform_on_the_gpu_has_the_true_values(provider):
    for _, (x, *_), got in results(NUMPYS_NOISE):
        expected = np.fft.ifft(x.astype(np.float64) @ [1, 1j], axis=1)
        bound = 2 * np.finfo(np.float32).eps * np.log2(x.shape[1]) * np.linalg.norm(expected)
        assert np.linalg.norm(got @ [1, 1j] - expected) <= bound


@pytest.mark.providers("cpu")
def test_the_others_have_the_values_that_their_graphs_define(provider):
    for case, (chances,), got in results(RANDOM):
        assert (got.dtype, got.shape) == (case.data_sets[0][1][0].dtype, chances.shape) and set(got) <= {0, 1}
    for case, (x,), got in results(SPELT_OUT):
        (expected,) = ReferenceEvaluator(case.model).run(None, {case.model.graph.input[0].name: x})
        assert_same(got, expected, case.rtol, case.atol)
    ((case, given, got),) = results(f"{ROUNDED}$")
    query, key, value = (each.astype(np.float64) for each in given)
    weights = np.tril(np.exp(query @ key.mT / np.sqrt(query.shape[-1])))
    np.testing.assert_allclose(got, weights @ value / weights.sum(-1, keepdims=True), case.rtol, case.atol)
