"""A daemon whose glslang costs it the tensor cores still computes, and says what would cure that."""

import os
import shlex

import numpy as np
from support.daemons import require_features
from support.oracle import assert_same, read, whole

import vkfuse as vf


def test_explain_and_report_name_the_cure_on_vulkan(start_daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("LP_NATIVE_VECTOR_WIDTH", "256")  # or lavapipe has no cooperative matrices
    start_daemon("vulkan")
    require_features("cooperative_matrix")
    assert vf.stats()["advice"] == []
    real, old = shlex.quote(os.environ["VKFUSE_GLSLANG"]), tmp_path / "glslang"
    old.write_text(f'#!/bin/sh\n[ "$1" != --version ] || exec echo "Glslang Version: 11:12.0.0"\nexec {real} "$@"\n')
    old.chmod(0o755)
    monkeypatch.setenv("VKFUSE_GLSLANG", str(old))
    start_daemon("vulkan")
    assert "cooperative_matrix" not in vf.stats()["features"]
    said = vf.report().advice[0]
    assert said.startswith(f"tensor cores are off, because glslang 12.0 at {old}") and "vkfuse install-glslang" in said
    x = vf.asarray(host := whole(9, 9, dtype=np.float16))
    assert [said in group.reason for group in vf.explain(vf.exp(x) @ x @ x).groups] == [False, True, False]
    assert_same(read("vulkan", x @ x), host @ host)
