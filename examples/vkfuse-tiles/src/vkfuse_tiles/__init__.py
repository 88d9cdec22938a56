"""Replaces `image_normalize` on the GPU providers, for stacks of small images. All else is left to the built-in."""

import math
from importlib.resources import files
from typing import Any

from vkfuse_plan import plan
from vkfuse_providers.spec import Declined, Provider, Replacement, Task, hookimpl

VKFUSE_API_VERSION = 1

# Past this, one workgroup for an image leaves most of a GPU idle, and a thread's plain sum grows too long.
MAX_PIXELS = 64 * 128


def normalize(provider: Provider[Any], group: plan.ImageNormalizeGroup) -> Task[Any]:
    from vkfuse_providers.gpu.extension import glsl_task

    stack_rank = len(group.shape) - len(group.axes)
    pixels = math.prod(group.shape[stack_rank:])
    if group.axes != tuple(range(stack_rank, len(group.shape))) or pixels > MAX_PIXELS:
        raise Declined(f"it takes images of up to {MAX_PIXELS} pixels in the last axes")
    if group.dtype != "float32" or group.x.dtype not in ("float32", "uint8"):
        raise Declined("it takes float32 and uint8")
    if group.eps is None or group.gain is None or group.bias is None or group.gamma is not None:
        raise Declined("it takes eps, gain and bias, and no gamma")
    return glsl_task(
        provider,
        group,
        files(__name__).joinpath("normalize.glsl").read_text(encoding="utf-8"),
        reads={"x": (group.x, group.shape)},
        writes=["y"],
        numbers={"pixels": pixels, "eps": group.eps, "gain": group.gain, "bias": group.bias},
        workgroups=math.prod(group.shape[:stack_rank]),
    )


@hookimpl
def vkfuse_replacements() -> list[Replacement]:
    return [Replacement("image_normalize", ["kompute", "vulkan"], normalize)]
