"""Factorisations on a device with small limits, and under `--verify`."""

import numpy as np
import pytest
from support.oracle import normal, read

import vkfuse as vf
from vkfuse_providers.oracle.residuals import MAX_RATIO, ratio


def test_a_workspace_of_several_pages_in_little_shared_memory(start_daemon):
    limits = "binding_nbytes=32KiB,groups_per_axis=3,shared_nbytes=16KiB"
    start_daemon("vulkan", disabled_features="warmup", device_limits=limits)
    a, b = normal(2, 70, 70), normal(70, 2)
    assert ratio("solve", [a, b], [read("vulkan", vf.linalg.solve(a, b))]) <= MAX_RATIO
    (group,) = vf.explain(vf.linalg.inv(a[0].astype(np.complex128))).groups
    assert group.provider == "cpu" and "bytes of shared memory" in group.reason


def test_verify_admits_other_signs_and_still_raises_numpys_errors(start_daemon):
    start_daemon("vulkan", disabled_features="warmup", verify="true")
    a = normal(9, 3, 3).astype(np.float64)
    _, vectors = read("vulkan", *vf.linalg.eigh(a))
    assert not np.allclose(vectors, np.linalg.eigh(a).eigenvectors)
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        vf.linalg.inv(0 * a).numpy()
