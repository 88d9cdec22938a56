"""Made-up GPUs, for which dispatches can be worked out but not run."""

from vkfuse_providers.gpu.codegen.program import Machine
from vkfuse_providers.gpu.compiling.compiler import Compiler, find_glslang
from vkfuse_providers.gpu.device.cores import Cores
from vkfuse_providers.gpu.device.features import THREADS, Limits
from vkfuse_providers.tuning.speeds import MEASURED

_USUAL = {"float16", "float64", "int64", "float_controls", "subnormals", "subgroups"}
_H100 = Cores(
    132, 32, (16, 16, 16), frozenset({128, 256}), True, speeds=MEASURED["nvidia", "data_centre"], holds_lines=True
)
# The features, the processors, the size of a binding, and the scratch that is to spare.
MACHINES = {
    "H100": ({*_USUAL, "cooperative_matrix", "cooperative_matrix2"}, _H100, 1 << 31, 1 << 30),
    "crowded H100": ({*_USUAL, "cooperative_matrix"}, _H100, 1 << 24, 1 << 23),
    "Radeon": ({*_USUAL, "cooperative_matrix"}, Cores(96, 32, (16, 16, 16)), 1 << 31, 1 << 30),
    "lavapipe": (_USUAL, Cores(), 1 << 27, 1 << 27),
    "bare": (set(), Cores(), 1 << 18, 1 << 16),
}


def made_up(name, cache_dir):
    features, cores, binding_nbytes, spare_nbytes = MACHINES[name]
    compiler = Compiler(find_glslang(), frozenset(), cache_dir)
    limits = Limits(binding_nbytes, 32, 65535, 48 << 10, 1 << 25)
    return Machine(compiler, limits, frozenset(features), True, cores, THREADS, spare_nbytes)
