"""A plugin whose NumPy code does whatever its option says."""

import ctypes
import os
import time
from pathlib import Path

import numpy as np

import vkfuse as vf
from vkfuse_providers.arrays import numpy_task
from vkfuse_providers.spec import OperationInfo, Replacement, hookimpl

VKFUSE_API_VERSION = 1


def _shape(x, **_):
    return x.shape, x.dtype


def _compute(x, *, does, mib=0, until=None, begun=None):
    match does:
        case "segfault":
            ctypes.string_at(0)
        case "exit":
            os._exit(3)
        case "hold the gil":
            ctypes.PyDLL(None).sleep(1000)
        case "take memory":
            if begun is not None:
                Path(begun).touch()
            taken = [np.ones(1 << 20, np.uint8) for _ in range(mib)]
            time.sleep(0.1)
            while until is not None and not Path(until).exists():
                time.sleep(0.01)
            return x + len(taken)
    return x + 1


rough = vf.Operation("rough", _shape)


@hookimpl
def vkfuse_operations():
    return [OperationInfo("rough", _shape, lambda x, **options: _compute(x, **options))]


@hookimpl
def vkfuse_replacements():
    return [Replacement("scan", ["cpu"], lambda provider, group: numpy_task(provider, group, lambda _: os.abort()))]
