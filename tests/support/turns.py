"""Which cases the GPU providers run without `--thorough`.

They share their kernels, and compiling those is most of what a test costs. So where kernels are under test and not a
driver, the two take a test's cases in turn. `cpu` runs them all.
"""

import re
import zlib
from collections import defaultdict

from support.daemons import GPU_PROVIDERS

_FOLDERS = {"dask_arrays", "nn", "sdk", "training", "values"}
# kp enables no device feature, so kompute leaves the first to the CPU and has other GLSL for the rest.
_ONLY_VULKAN_HAS = re.compile("float64")
_KERNELS_DIFFER = re.compile("int64|float16")


def _gpu_of(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((value for value in values if isinstance(value, str) and value in GPU_PROVIDERS), None)


def _cases_by_test(items):
    """For each test whose cases are taken in turn, its items by case and by GPU provider."""
    tests = defaultdict(lambda: defaultdict(dict))
    for item in items:
        takes_turns = item.path.parent.name in _FOLDERS or item.get_closest_marker("one_gpu")
        if takes_turns and not item.get_closest_marker("both_gpus") and (gpu := _gpu_of(item)):
            tests[item.parent, item.originalname][item.callspec.id.replace(gpu, "", 1)][gpu] = item
    return tests


def left_out(items):
    """A case that was selected for one GPU provider only is never among these."""
    spared = set()
    for (_, name), cases in _cases_by_test(items).items():
        turn = zlib.crc32(name.encode())  # by name, so that a new test changes no other's turns
        for number, (case, by_gpu) in enumerate(cases.items()):
            if len(by_gpu) == 1 or _KERNELS_DIFFER.search(case):
                continue
            marker = by_gpu["vulkan"].get_closest_marker("one_gpu")
            if marker and number % marker.kwargs.get("every", 1):
                chosen = None
            elif _ONLY_VULKAN_HAS.search(case):
                chosen = "vulkan"
            else:
                chosen, turn = GPU_PROVIDERS[turn % len(GPU_PROVIDERS)], turn + 1
            spared.update(item for gpu, item in by_gpu.items() if gpu != chosen)
    return spared
