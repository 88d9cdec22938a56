"""A model that is open: its weights in the daemon, its programs in records, and its graph here once that is needed."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import vkfuse as vf
from vkfuse._client.lease import handle_of
from vkfuse._client.session import session
from vkfuse._core.trees import flatten, unflatten
from vkfuse._core.untraced import untraced
from vkfuse._sharing.records import Records
from vkfuse.onnx._loading.opening import Opened, open_model
from vkfuse.onnx._operators.host import Host, Value
from vkfuse.onnx._programs.functions import Function, MustCut, Shared
from vkfuse.onnx._programs.reading import read_together
from vkfuse.onnx._requests import arguments_of
from vkfuse_settings.system_calls import release_freed_memory

if TYPE_CHECKING:
    from vkfuse.onnx._running.loaded import Loaded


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
        self.digest, self.description = opened.digest, opened.description
        self._lease = next((handle_of(each.node).lease for each in opened.weights if each.size), None)
        shared = Shared(records, opened.digest, opened.weights)
        self._loaded = loaded = functools.cache(lambda: untraced(_load, opened, shared))
        declared = [each.declared.shape for each in self.description.inputs.values()]
        self._whole: Function | None = Function(shared, "whole", lambda: loaded().whole, declared)

    @property
    def has_lost_weights(self) -> bool:
        return self._lease is not None and self._lease is not session.current_lease()

    def record(self, feed: Mapping[str, Any]) -> list[Value]:
        """The outputs as lazy arrays."""
        return self._loaded().record(arguments_of(feed, self.description.inputs))

    def run(self, feed: Mapping[str, Any], chosen: Sequence[int]) -> list[Any]:
        """The outputs with these numbers, on the host."""
        arguments, call = arguments_of(feed, self.description.inputs), None
        if (whole := self._whole) is not None:
            try:
                call = whole.call_for(arguments)
            except MustCut:
                self._whole = None
        if call is not None:
            return call.values(arguments, chosen)
        outputs = self._loaded().submit(arguments)
        return _on_host([outputs[each] for each in chosen])
