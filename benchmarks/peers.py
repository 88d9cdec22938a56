"""The libraries that vkfuse is timed against."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.data import Values


class Peer:
    """A library whose arrays are NumPy's. `name` is also its module's."""

    device = "cpu"

    def __init__(self, name: str) -> None:
        self.name = name
        self.module: Any = importlib.import_module(name)

    def __str__(self) -> str:
        return f"{self.name} {self.module.__version__}"

    def put(self, values: Values) -> Any:
        return values

    def get(self, array: Any) -> Values:
        return np.asarray(array)

    def wait(self) -> None:
        pass

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function


class Torch(Peer):
    def __init__(self, device: str) -> None:
        super().__init__("torch")
        self.device = device
        self._device = self.module.device(device)
        self.module.set_float32_matmul_precision("highest")  # TF32 off
        self.module.backends.cudnn.allow_tf32 = False  # and for convolutions, which have it by default

    def __str__(self) -> str:
        is_cuda = self._device.type == "cuda"
        return f"{super().__str__()} on {self.module.cuda.get_device_name(self._device) if is_cuda else self.device}"

    def put(self, values: Values) -> Any:
        if values.dtype.name == "bfloat16":  # PyTorch does not know NumPy's
            return self.put(values.view(np.int16)).view(self.module.bfloat16)
        return self.module.from_numpy(values).to(self._device, copy=True)

    def get(self, array: Any) -> Values:
        if array.dtype == self.module.bfloat16:
            return np.asarray(self.get(array.float()), importlib.import_module("ml_dtypes").bfloat16)
        return np.asarray(array.cpu().numpy())

    def wait(self) -> None:
        getattr(self.module, self._device.type).synchronize(self._device)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # Without the reset, a function that has been compiled for eight cases would go back to running eagerly.
        self.module.compiler.reset()
        compiled: Callable[..., Any] = self.module.compile(function, dynamic=False, fullgraph=True)
        return compiled


class Cupy(Peer):
    """Only the scientific rows time it."""

    device = "cuda"

    def __init__(self) -> None:
        super().__init__("cupy")

    def put(self, values: Values) -> Any:
        return self.module.asarray(values)

    def get(self, array: Any) -> Values:
        return np.asarray(array.get())

    def wait(self) -> None:
        self.module.cuda.Device().synchronize()


class OnnxRuntime(Peer):
    """Only the rows of models time it. `device` is the name of an execution provider."""

    def __init__(self, device: str) -> None:
        super().__init__("onnxruntime")
        self.device = device

    def __str__(self) -> str:
        return f"{super().__str__()} on {self.device.removesuffix('ExecutionProvider')}"


def why_no_cuda() -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    return None if importlib.import_module("torch").cuda.is_available() else "PyTorch finds no CUDA device"


def host_peers() -> list[Peer]:
    return [Peer(name) for name in ("numpy", "numexpr") if importlib.util.find_spec(name) is not None]
