"""Runs ONNX models, with ONNX Runtime's interface. It needs the extra `vkfuse[onnx]`."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError("vkfuse.onnx needs the package onnx: pip install 'vkfuse[onnx]'", name="onnx")

from vkfuse.onnx._errors import InvalidArgument, InvalidModel
from vkfuse.onnx._metadata import ModelMetadata, NodeArg
from vkfuse.onnx._operators.values import Unsupported
from vkfuse.onnx._session import InferenceSession

__all__ = ["InferenceSession", "InvalidArgument", "InvalidModel", "ModelMetadata", "NodeArg", "Unsupported"]
