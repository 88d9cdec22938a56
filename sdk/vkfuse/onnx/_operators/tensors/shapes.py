"""Operators that rearrange or repeat all elements."""

import math
from typing import Literal

import vkfuse as vf
from vkfuse._array import Array
from vkfuse.onnx._operators.values import Known, Operators, integers


def identity(x: Array) -> Array:
    return x


def reshape(x: Array, shape: Known, *, allowzero: int = 0) -> Array:
    """Without `allowzero`, a length of 0 stands for that of the input's axis."""
    lengths = integers(shape)
    if any(n < -1 for n in lengths) or (not allowzero and 0 in lengths[x.ndim :]):
        raise ValueError(f"Reshape: {lengths} has a length below -1, or a 0 for an axis that shape {x.shape} lacks")
    return vf.reshape(x, [x.shape[axis] if not allowzero and n == 0 else n for axis, n in enumerate(lengths)])


def flatten(x: Array, *, axis: int = 1) -> Array:
    if not -x.ndim <= axis <= x.ndim:
        raise ValueError(f"Flatten: axis {axis} is out of bounds for shape {x.shape}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze_by_attribute(x: Array, *, axes: tuple[int, ...] = ()) -> Array:
    return vf.squeeze(x, axes or None)


def squeeze(x: Array, axes: Known | None = None) -> Array:
    return squeeze_by_attribute(x, axes=() if axes is None else integers(axes))


def unsqueeze_by_attribute(x: Array, *, axes: tuple[int, ...]) -> Array:
    return vf.expand_dims(x, axes)


def unsqueeze(x: Array, axes: Known) -> Array:
    return vf.expand_dims(x, integers(axes))


def transpose(x: Array, *, perm: tuple[int, ...] | None = None) -> Array:
    return vf.transpose(x, perm)


def expand(x: Array, shape: Known) -> Array:
    """It broadcasts both ways: a 1 in `shape` keeps the input's length."""
    return vf.broadcast_to(x, vf.broadcast_shapes(x.shape, integers(shape)))


def tile(x: Array, repeats: Known) -> Array:
    if repeats.size != x.ndim:
        raise ValueError(f"Tile: {repeats.size} repeats must be one for each axis of shape {x.shape}")
    return vf.tile(x, integers(repeats))


def concat(*inputs: Array, axis: int) -> Array:
    return vf.concat(inputs, axis)


def depth_to_space(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    if x.ndim != 4 or blocksize < 1 or x.shape[1] % blocksize**2:
        raise ValueError(
            f"DepthToSpace: shape {x.shape} must be (N, C, H, W), with C a multiple of {blocksize} squared"
        )
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if mode == "DCR":
        blocks = vf.moveaxis(x.reshape(batch, blocksize, blocksize, channels, height, width), (1, 2), (3, 5))
    else:
        blocks = vf.moveaxis(x.reshape(batch, channels, blocksize, blocksize, height, width), (2, 3), (3, 5))
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)


def space_to_depth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    if x.ndim != 4 or blocksize < 1 or x.shape[2] % blocksize or x.shape[3] % blocksize:
        raise ValueError(f"SpaceToDepth: shape {x.shape} must be (N, C, H, W), with H and W multiples of {blocksize}")
    batch, channels, rows, columns = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    moved = vf.moveaxis(blocks, (3, 5), (1, 2) if mode == "DCR" else (2, 3))
    return moved.reshape(batch, channels * blocksize**2, rows, columns)


OPERATORS: Operators = {
    "Concat": {4: concat},
    "DepthToSpace": {1: depth_to_space},
    "Expand": {8: expand},
    "Flatten": {1: flatten},
    "Identity": {1: identity},
    "Reshape": {5: reshape},
    "SpaceToDepth": {1: space_to_depth},
    "Squeeze": {1: squeeze_by_attribute, 13: squeeze},
    "Tile": {6: tile},
    "Transpose": {1: transpose},
    "Unsqueeze": {1: unsqueeze_by_attribute, 13: unsqueeze},
}
