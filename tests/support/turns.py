"""Which cases the GPU providers run without `--thorough`.

They share their kernels, and compiling those is most of what a test costs. So where kernels are under test and not a
driver, the two take turns at a fixed sample of each test's cases, which is never empty. `cpu` runs them all.
"""

import math
import re
import zlib
from collections import defaultdict

from support.daemons import GPU_PROVIDERS, ROOT

_FOLDERS = {"dask_arrays", "nn", "sdk", "training", "values"}
# In those folders the sample is one case in this many, unless a `one_gpu` mark says otherwise.
_EVERY = 3
# kompute stands for a bare device, which leaves the first to the CPU and has other GLSL for the second.
_ONLY_VULKAN_HAS = re.compile("float64|complex128")
_KERNELS_DIFFER = re.compile("int64|float16")


def part_of(path):
    """The folder of `tests` that holds it."""
    return path.resolve().relative_to(ROOT.resolve()).parts[1]


def gpu_of(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((value for value in values if isinstance(value, str) and value in GPU_PROVIDERS), None)


def _every(item):
    """One in how many of its test's cases are taken in turn, or None if both providers run all."""
    if item.get_closest_marker("both_gpus"):
        return None
    if marker := item.get_closest_marker("one_gpu"):
        return marker.kwargs.get("every", 1)
    return _EVERY if part_of(item.path) in _FOLDERS else None


def _cases_by_test(items):
    """For each test whose cases are taken in turn, its items by case and by GPU provider."""
    tests = defaultdict(lambda: defaultdict(dict))
    for item in items:
        if (gpu := gpu_of(item)) and (every := _every(item)):
            tests[item.parent, item.originalname, every][item.callspec.id.replace(gpu, "", 1)][gpu] = item
    return tests


def _sample(cases, every):
    """By checksum and not by place, which would keep step with one of a test's several parameters."""
    ranked = sorted(cases, key=lambda case: zlib.crc32(case.encode()))
    return ranked[: math.ceil(len(ranked) / every)]


def _runners(case, turn):
    if _KERNELS_DIFFER.search(case):
        return GPU_PROVIDERS
    return ["vulkan" if _ONLY_VULKAN_HAS.search(case) else GPU_PROVIDERS[turn % len(GPU_PROVIDERS)]]


def left_out(items):
    """A case that was selected for one GPU provider only is never among these."""
    spared = set()
    for (_, name, every), cases in _cases_by_test(items).items():
        shared = {case: by_gpu for case, by_gpu in cases.items() if len(by_gpu) > 1}
        first_turn = zlib.crc32(name.encode())  # by name, so that a new test changes no other's turns
        runners = {case: _runners(case, turn) for turn, case in enumerate(_sample(shared, every), first_turn)}
        for case, by_gpu in shared.items():
            spared.update(item for gpu, item in by_gpu.items() if gpu not in runners.get(case, ()))
    return spared
