"""The interface of `onnx.backend`, for ONNX's test suite and the tools that are built on it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from vkfuse.onnx._errors import InvalidArgument
from vkfuse.onnx._operators.values import Unsupported
from vkfuse.onnx._session import InferenceSession

__all__ = ["Backend", "Prepared", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class Prepared(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict by name, a list in the model's order, or the only array."""
        if not isinstance(inputs, Mapping):
            names = [each.name for each in self.session.get_inputs()]
            if len(given := inputs if isinstance(inputs, list | tuple) else [inputs]) > len(names):
                raise InvalidArgument(f"the model has the inputs {names}, and is given {len(given)}")
            inputs = dict(zip(names, given, strict=False))
        outputs = base.namedtupledict("Outputs", [each.name for each in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Inputs and outputs are on the host, wherever the daemon computes."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except Unsupported:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        if not cls.supports_device(device):
            raise Unsupported(f"the device must be CPU, not {device}: the daemon's settings choose the GPU")
        return Prepared(InferenceSession(model.SerializeToString()))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        helper = onnx.helper
        feed = {name: np.asarray(x) for name, x in zip(filter(None, node.input), inputs, strict=True)}
        typed = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, typed, outputs), opset_imports=[opset])
        return cls.prepare(model, device).run(feed)


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
