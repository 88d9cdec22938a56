"""A plugin whose one operation adds 1, but only once the test lets it. So no test has to guess how long work takes."""

import time
from pathlib import Path

import vkfuse as vf
from vkfuse_providers.spec import OperationInfo, hookimpl

VKFUSE_API_VERSION = 1


def _shape(x, **_):
    return x.shape, x.dtype


def _compute(x, *, folder):
    Path(folder, "reached").touch()
    while not Path(folder, "open").exists():
        time.sleep(0.002)
    return x + 1


_gated = vf.Operation("gated", _shape)


@hookimpl
def vkfuse_operations():
    return [OperationInfo("gated", _shape, lambda x, **options: _compute(x, **options))]


class Gate:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def __call__(self, x):
        return _gated(vf.asarray(x), folder=str(self.folder))

    def is_reached(self):
        return (self.folder / "reached").exists()

    def open(self):
        (self.folder / "open").touch()
