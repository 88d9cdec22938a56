"""Parses a model's file and reads its external data, and says what is wrong with them."""

import stat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from vkfuse.onnx._errors import MAX_DEPTH, InvalidModel
from vkfuse.onnx._loading.sources import inside_folder
from vkfuse_plan.errors import LimitExceeded

_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "is a Git LFS pointer, not the file that it stands for: fetch that with `git lfs pull`"
# By where a file has these bytes.
_FOREIGN = {
    (0, b"PK\x03\x04"): "a zip archive, such as a PyTorch checkpoint: export the model with torch.onnx.export",
    (0, b"\x80\x02"): "a pickle, such as a PyTorch checkpoint: export the model with torch.onnx.export",
    (0, b"\x1f\x8b"): "compressed with gzip: unpack it",
    (0, b"GGUF"): "a GGUF file",
    (0, b"\x89HDF"): "an HDF5 file",
    (0, b"<"): "a web page or XML, which a failed download may leave",
    (0, b"{"): "JSON",
    (4, b"ORTM"): "in ONNX Runtime's own .ort format: use the .onnx file that it was made from",
    (4, b"TFL3"): "a TensorFlow Lite file",
    (8, b'{"'): "a safetensors file, which has weights and no graph",
}


def parse(content: bytes, name: str) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(content)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise LimitExceeded(f"{name} nests graphs more than {MAX_DEPTH} deep") from None
    else:
        if model.HasField("graph") and model.opset_import:
            return model
    raise InvalidModel(f"{name} {_diagnosis(content)}")


def _diagnosis(content: bytes) -> str:
    if not content:
        return "is empty"
    if content.startswith(_LFS_POINTER):
        return _LFS_ADVICE
    for (start, mark), kind in _FOREIGN.items():
        if content.startswith(mark, start):
            return f"is not an ONNX model. It is {kind}"
    if content[0] == 8:  # the tag of `ir_version`, which comes first
        return f"begins like an ONNX model, but is cut short or damaged: it has {len(content)} bytes"
    return "is not an ONNX model"


class Extent(NamedTuple):
    """A tensor's bytes in an external file."""

    path: Path
    offset: int
    nbytes: int

    def read(self) -> NDArray[np.uint8]:
        values = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        if values.size != self.nbytes:
            raise InvalidModel(f"{self.path} was cut short while it was being read")
        return values


def extent_of(tensor: onnx.TensorProto, nbytes: int, source: Path | bytes) -> Extent:
    entries = {each.key: each.value for each in tensor.external_data}
    location, what = entries.get("location", ""), f"the tensor {tensor.name!r}"
    if isinstance(source, bytes):
        raise InvalidModel(f"{what} is in the external file {location!r}, so open the model by its path, not as bytes")
    path = inside_folder(source, location, what)
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(
            f"{source} keeps {what} in the external file {source.parent / location}, which is missing: copy it along "
            "with the model"
        ) from None
    if not stat.S_ISREG(status.st_mode):
        raise InvalidModel(f"the external data of {what}, {location!r}, is not a regular file")
    offset, length = entries.get("offset", "0"), entries.get("length", str(nbytes))
    if not (offset.isdecimal() and length.isdecimal()) or int(length) not in (0, nbytes):
        raise InvalidModel(f"{what} has {nbytes} bytes, but its external data has offset {offset} and length {length}")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InvalidModel(f"{source.parent / location} {_LFS_ADVICE}")
    if (end := int(offset) + nbytes) > status.st_size:
        raise InvalidModel(
            f"{source.parent / location} is cut short: it has {status.st_size} bytes, and {what} ends at {end}"
        )
    return Extent(path, int(offset), nbytes)
