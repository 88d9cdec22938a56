"""A model that is open: its weights in the daemon, its programs in records, and its graph here once that is needed."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import vkfuse as vf
from vkfuse._client.lease import handle_of
from vkfuse._client.session import session
from vkfuse._core import tape
from vkfuse._core.tracing import tracing
from vkfuse._core.trees import flatten, unflatten
from vkfuse._core.untraced import untraced
from vkfuse._sharing.records import Records
from vkfuse.onnx._loading.opening import Opened, open_model
from vkfuse.onnx._operators.host import Host, Value, on_device
from vkfuse.onnx._programs.arguments import Argument, unpacked
from vkfuse.onnx._programs.calls import Call
from vkfuse.onnx._programs.functions import Function, MustCut, Shared
from vkfuse.onnx._programs.reading import read_together
from vkfuse.onnx._requests import arguments_of
from vkfuse_settings.system_calls import release_freed_memory

if TYPE_CHECKING:
    from vkfuse.onnx._running.loaded import Loaded

# Recording a longer graph in each call takes far more time than fusing it with the work around it could save.
_MAX_RECORDED_STEPS = 32


def own(value: Any) -> Any:
    """The caller may write to it, and an output may be a weight or an input."""
    return list(map(own, value)) if isinstance(value, list) else None if value is None else value.copy()


def _load(opened: Opened, shared: Shared) -> "Loaded":
    # Most processes need neither `onnx` nor the operators, which are slow to import.
    from vkfuse.onnx._loading.parsed_model import imported_again
    from vkfuse.onnx._running.loaded import Loaded

    return Loaded(opened.imported or imported_again(opened.description.skeleton), shared)


def _on_host(outputs: list[Value]) -> list[Any]:
    outline = flatten(outputs, leaves := list[Any]())
    read = iter(read_together([each for each in leaves if isinstance(each, vf.Array)]))
    found = (next(read) if isinstance(x, vf.Array) else x.values.copy() if type(x) is Host else x for x in leaves)
    return list(unflatten(outline, found))


class Model:
    def __init__(self, source: Path | bytes) -> None:
        records = Records("onnx")
        opened = open_model(source, records)
        if opened.imported is not None:
            release_freed_memory()  # the parsed file
        self.source, self.digest, self.description = source, opened.digest, opened.description
        self._lease = next((handle_of(each.node).lease for each in opened.weights if each.size), None)
        shared = Shared(records, opened.digest, opened.weights)
        self._loaded = loaded = functools.cache(lambda: untraced(_load, opened, shared))
        declared = [each.declared.shape for each in self.description.inputs.values()]
        self._whole: Function | None = Function(shared, "whole", lambda: loaded().whole, declared)
        self._submits_calls = False

    @property
    def has_lost_weights(self) -> bool:
        return self._lease is not None and self._lease is not session.current_lease()

    def record(self, feed: Mapping[str, Any]) -> list[Value]:
        """The outputs as arrays of the caller's own. A long model that is called again has been submitted."""
        arguments = arguments_of(feed, self.description.inputs)
        if tape.tapes or tracing.get() is not None:
            outputs = self._loaded().record(arguments)
        elif not self._submits_calls:
            outputs = self._loaded().record(arguments)
            self._submits_calls = self._loaded().step_count > _MAX_RECORDED_STEPS
        elif (call := self._whole_call(arguments)) is not None:
            return [on_device(unpacked(each)) for each in call.submit(arguments)]
        else:
            outputs = self._loaded().submit(arguments)
        return [own(on_device(each)) for each in outputs]

    def _whole_call(self, arguments: Sequence[Argument]) -> Call | None:
        try:
            return None if (whole := self._whole) is None else whole.call_for(arguments)
        except MustCut:
            self._whole = None
            return None

    def run(self, feed: Mapping[str, Any], chosen: Sequence[int]) -> list[Any]:
        """The outputs with these numbers, on the host."""
        arguments = arguments_of(feed, self.description.inputs)
        if (call := self._whole_call(arguments)) is not None:
            return call.values(arguments, chosen)
        outputs = self._loaded().submit(arguments)
        return _on_host([outputs[each] for each in chosen])
