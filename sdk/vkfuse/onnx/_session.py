"""ONNX Runtime's `InferenceSession`."""

import copy
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import vkfuse as vf
from vkfuse._core.untraced import untraced
from vkfuse.onnx._errors import InvalidArgument, InvalidModel
from vkfuse.onnx._loading.sources import name_of
from vkfuse.onnx._metadata import ModelMetadata, NodeArg
from vkfuse.onnx._model import Model, own
from vkfuse.onnx._operators.declared import Declared

PROVIDER = "VkfuseExecutionProvider"


def _opened(source: Path | bytes, digest: str | None = None) -> Callable[[], Model]:
    """The model is kept in a closure, where `jit` does not compare all of it at each call of a user's function."""
    model = untraced(Model, source)
    if digest not in (None, model.digest):
        raise InvalidModel(f"{name_of(source)} has changed since this session was opened: open a new one")
    return lambda: model


def _node_arg(name: str, declared: Declared) -> NodeArg:
    return NodeArg(name, declared.text, [] if declared.is_sequence else list(declared.shape or ()))


class InferenceSession:
    """An ONNX model, from a path or from bytes. ONNX Runtime's options and providers are accepted, and not used."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(path_or_bytes, bytes | bytearray | memoryview):
            source: Path | bytes = bytes(path_or_bytes)
        elif isinstance(path_or_bytes, str | os.PathLike):
            source = Path(path_or_bytes).absolute()
        else:
            raise TypeError(
                f"InferenceSession takes a path or bytes, not {type(path_or_bytes).__name__}: for a ModelProto, pass "
                "model.SerializeToString()"
            )
        self._options = sess_options
        self._model = _opened(source)

    def __getstate__(self) -> tuple[Path | bytes, str]:
        return self._model().source, self._model().digest

    def __setstate__(self, state: tuple[Path | bytes, str]) -> None:
        self._options, self._model = None, _opened(*state)

    def _ready(self) -> Model:
        if (model := self._model()).has_lost_weights:
            self._model = _opened(model.source, model.digest)
        return self._model()

    def _chosen(self, output_names: Sequence[str] | None) -> Sequence[int]:
        outputs = self._model().description.outputs
        if not output_names:
            return range(len(outputs))
        names = [name for name, _ in outputs]
        if unknown := [each for each in output_names if each not in names]:
            raise InvalidArgument(f"the model has no output {unknown[0]!r}: its outputs are {names}")
        return list(map(names.index, output_names))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The outputs with these names, or all, as NumPy's arrays. A sequence is a list, and an empty optional None."""
        chosen = self._chosen(output_names)
        try:
            return self._model().run(input_feed, chosen)
        except (vf.DaemonLost, vf.ArrayLost):  # a request changes nothing, so it can be sent again after a restart
            pass
        return self._ready().run(input_feed, chosen)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Returns at once. Another thread calls `callback(outputs, user_data, error)`, where `error` is text or ""."""
        feed = {name: own(x) if hasattr(x, "__array__") and hasattr(x, "copy") else x for name, x in input_feed.items()}

        def run() -> None:
            try:
                outputs, message = self.run(output_names, feed), ""
            except Exception as error:  # noqa: BLE001 - the callback is told
                outputs, message = [], f"{type(error).__name__}: {error}"
            callback(outputs, user_data, message)

        threading.Thread(target=run, name="vkfuse-onnx").start()

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        """The outputs by name, as vkfuse's arrays. It waits only where the model needs a value to go on."""
        model = self._ready()
        outputs = zip(model.description.outputs, model.record(inputs), strict=True)
        return {name: x for (name, _), x in outputs}

    def get_inputs(self) -> list[NodeArg]:
        return [
            _node_arg(name, x.declared) for name, x in self._model().description.inputs.items() if not x.has_default
        ]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_node_arg(name, x.declared) for name, x in self._model().description.inputs.items() if x.has_default]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(*each) for each in self._model().description.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._model().description.metadata)

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Accepted like the constructor's: the daemon's settings choose the device."""

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    def enable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    @property
    def _model_path(self) -> str | None:
        """Libraries read it of ONNX Runtime's sessions, to find the files beside the model."""
        return str(source) if isinstance(source := self._model().source, Path) else None
