"""A plugin that gives a daemon a composite, a GPU kernel for a host routine, and an operation with two results."""

import math

import numpy as np
from support import unit_rows

from vkfuse_providers.gpu.codegen.handwritten import add_glsl
from vkfuse_providers.gpu.extension import glsl_task
from vkfuse_providers.gpu.kernels.composites import KERNELS
from vkfuse_providers.spec import Declined, Example, OperationInfo, Replacement, hookimpl

VKFUSE_API_VERSION = 1


class Determinant:
    @staticmethod
    def takes(program, group):
        return group.operands[0].shape[-1] == 2 and group.result.dtype == "float32"

    @staticmethod
    def emit(program, group, outputs, compute):
        glsl = """void run(uint n) {
            float det = read_x(4u * n) * read_x(4u * n + 3u) - read_x(4u * n + 1u) * read_x(4u * n + 2u);
            if (gl_LocalInvocationID.x == 0u) write_y(n, det);
        }"""
        (x,), writes = group.operands, {"y": (outputs[0], group.result)}
        add_glsl(program, glsl, reads={"x": (x.load, x.shape)}, writes=writes, workgroups=group.result.size)


for table, name, row in [*unit_rows.ROWS, (KERNELS, "det", Determinant)]:
    table[name] = row


def on_gpu(provider, group):
    if group.name != "split" or group.dtype != "float32":
        raise Declined("it splits float32")
    glsl = """void run(uint i) {
        if (gl_LocalInvocationID.x != 0u) return;
        write_rest(i, read_x(i) - floor(read_x(i)));
        write_whole(i, int(floor(read_x(i))));
    }"""
    (x,), count = group.operands, math.prod(group.shape)
    return glsl_task(provider, group, glsl, reads={"x": (x.load, x.shape)}, writes=["rest", "whole"], workgroups=count)


@hookimpl
def vkfuse_operations():
    def shape(x):
        return [x, (x.shape, np.int32)]

    def split(x):
        return x - np.floor(x), np.floor(x).astype(np.int32)

    examples = [Example([np.linspace(-5, 7, 35, dtype=np.float32).reshape(5, 7)])]
    return [OperationInfo("split", shape, split, lambda: examples), OperationInfo("half", shape, abs)]


@hookimpl
def vkfuse_replacements():
    return [Replacement("custom", ["kompute", "vulkan"], on_gpu)]
