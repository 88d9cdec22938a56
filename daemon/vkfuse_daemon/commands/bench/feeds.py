"""The inputs of requests: the user's from an .npz file, and made-up ones that common models accept."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse.onnx import NodeArg
from vkfuse_daemon.commands.bench.lengths import Shapes
from vkfuse_plan.dtypes import as_dtype
from vkfuse_plan.errors import Error

Feed = dict[str, NDArray[Any]]

# Even a vocabulary of phonemes has this many.
_TOKEN_IDS = 100
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


def read_given(path: Path) -> Feed:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise Error(f"{path} is not an .npz file: write it with numpy.savez(path, NAME=array, ...)")
        with np.load(path) as archive:
            given = {name: archive[name] for name in archive.files}
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise Error(f"{path} cannot be read: {error}") from None
    if not given or not all(isinstance(each, np.ndarray) for each in given.values()):
        raise Error(f"{path} must hold arrays, and nothing else: write it with numpy.savez(path, NAME=array, ...)")
    return given


def needed(args: Sequence[NodeArg], given: Feed) -> list[NodeArg]:
    """Optional inputs are left out unless they are given."""
    if unknown := [name for name in given if name not in [arg.name for arg in args]]:
        raise Error(f"--inputs: the model has no input {unknown[0]!r}: it has {[arg.name for arg in args]}")
    return [arg for arg in args if arg.name in given or not arg.type.startswith("optional")]


def _dtype_of(arg: NodeArg) -> Any:
    if not (found := re.fullmatch(r"tensor\((\w+)\)", arg.type)):
        raise Error(
            f"the input {arg.name!r} is a {arg.type or 'value of no declared type'}, and bench makes only tensors"
        )
    return as_dtype(_NUMPY_NAMES.get(found[1], found[1]))


def _values(arg: NodeArg, shapes: Shapes, rng: np.random.Generator) -> Any:
    """They broadcast to its shape."""
    name, shape = arg.name.lower(), shapes[arg.name]
    if "mask" in name or "bool" in arg.type:
        return 1
    if "int" not in arg.type:
        return rng.random(shape, np.float32)
    if "position" in name and shape:
        end = max(shape[-1:] + shapes.get("attention_mask", ())[-1:])
        return np.arange(end - shape[-1], end)
    if len(shape) < 2 and "len" in name:
        return next((each[1] for each in shapes.values() if len(each) > 1), 1)
    # Such as a speaker's number, or the sentence that a token belongs to: only 0 is sure to exist.
    if np.prod(shape) == 1 or re.search("type|segment", name):
        return 0
    return rng.integers(_TOKEN_IDS, size=shape)


def make(args: Sequence[NodeArg], draws: Sequence[Shapes], given: Mapping[str, NDArray[Any]]) -> list[Feed]:
    rng = np.random.default_rng(0)

    def made_up(arg: NodeArg, shapes: Shapes) -> NDArray[Any]:
        try:
            return np.full(shapes[arg.name], _values(arg, shapes, rng), _dtype_of(arg))
        except (MemoryError, ValueError):
            raise Error(f"the input {arg.name!r} would be too large, with the shape {shapes[arg.name]}") from None

    return [{x.name: given[x.name] if x.name in given else made_up(x, shapes) for x in args} for shapes in draws]
