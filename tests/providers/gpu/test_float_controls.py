"""Shaders ask for all that a device allows at once, and for nothing else."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.daemons import GPU_PROVIDERS, require_features
from support.oracle import read

import vkfuse as vf
from vkfuse_providers.gpu.device.float_controls import Control, wanted
from vkfuse_providers.gpu.device.physical import NVIDIA

ONLY_32_APART, ALL_APART, NONE_APART = range(3)
OP_EXECUTION_MODE = 16


def widths(control, independence, lacking=None, vendor=0):
    offers = {f"shader{each.name}Float{width}": width != lacking for each in Control for width in (16, 32, 64)}
    properties = SimpleNamespace(
        denormBehaviorIndependence=independence, roundingModeIndependence=independence, **offers
    )
    return {width for each, width in wanted(properties, vendor) if each == control}


@pytest.mark.parametrize(("independence", "left"), [(ALL_APART, {32, 64}), (ONLY_32_APART, {32}), (NONE_APART, set())])
def test_tied_widths_are_asked_for_together_or_not_at_all(independence, left):
    assert widths(Control.DenormPreserve, independence) == {16, 32, 64}
    assert widths(Control.DenormPreserve, independence, lacking=16) == left
    assert widths(Control.RoundingModeRTE, independence, lacking=16) == left
    assert widths(Control.SignedZeroInfNanPreserve, independence, lacking=16) == {32, 64}


def test_nvidia_is_not_asked_to_round_float32_unless_the_widths_are_tied():
    assert widths(Control.RoundingModeRTE, ALL_APART, vendor=NVIDIA) == {16, 64}
    assert widths(Control.RoundingModeRTE, NONE_APART, vendor=NVIDIA) == {16, 32, 64}


def asks_for_nan(path):
    asking = np.uint32([Control.SignedZeroInfNanPreserve, 32])
    words = np.lib.stride_tricks.sliding_window_view(np.fromfile(path, np.uint32), 4)
    return bool(((words[:, 0] == 4 << 16 | OP_EXECUTION_MODE) & (words[:, 2:] == asking).all(axis=1)).any())


@pytest.mark.parametrize("name", GPU_PROVIDERS)
def test_shaders_from_the_cache_ask_as_their_own_daemon_does(start_daemon, tmp_path, name):
    for number, disabled in enumerate(["float_controls", ""] * 2):
        dumped = tmp_path / str(number)
        start_daemon(name, cache_dir=tmp_path / "cache", dump_shaders=dumped, disabled_features=disabled)
        if not disabled:
            require_features("float_controls")
        read(name, vf.asarray(np.int32([1, 2])) * 3)
        assert number < 2 or vf.stats()["kernels_compiled"] == 0
        assert set(map(asks_for_nan, dumped.glob("*.spv"))) == {not disabled}
