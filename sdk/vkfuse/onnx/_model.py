"""A model that is open: its graph in this process, and its weights in the daemon."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import vkfuse as vf
from vkfuse._client.lease import handle_of
from vkfuse._client.session import session
from vkfuse.onnx._loading import files, projections, resident, simplifying, tensors
from vkfuse.onnx._loading.importer import Importer
from vkfuse.onnx._metadata import metadata_of
from vkfuse.onnx._operators.declared import declared_of
from vkfuse.onnx._operators.host import Value
from vkfuse.onnx._requests import check_names, fed
from vkfuse.onnx._running.interpreter import Interpreter, Values
from vkfuse.onnx._running.stages import Stages


class Model:
    """It keeps no part of the parsed file, which would keep all of it in memory."""

    def __init__(self, source: Path | bytes) -> None:
        proto = files.parse(files.content_of(source), files.name_of(source))
        weights = tensors.take_weights(proto, source)
        importer = Importer(proto, weights)
        graph, described = importer.main_graph()
        graph = simplifying.folded(simplifying.in_order(graph), importer.small)
        graph = projections.merged(graph, {x: weights[n] for x, n in importer.large.items()}, importer.new_slots)
        once, self._graph = simplifying.split_off_constants(
            graph, importer.small, importer.large, importer.defaults.values()
        )
        self.metadata = metadata_of(proto)
        self.inputs = {each.name: declared_of(each.type) for each in described.input}
        self.outputs = [(each.name, declared_of(each.type)) for each in described.output]
        self.defaults = importer.defaults
        self._slots = dict(zip(self.inputs, graph.inputs, strict=True))
        self._required = [name for name, x in self.inputs.items() if name not in self.defaults and not x.is_optional]

        def prepare(arrays: list[vf.Array]) -> list[Value]:
            values: Values = {slot: arrays[number] for slot, number in importer.large.items()}
            return Interpreter(importer.small, ()).run_graph(once, values)

        # The slots are part of it because another version of onnx may expand a function otherwise.
        recipe = proto.SerializeToString() + repr(once.outputs).encode()
        label = ascii(source.name)[1:-1] if isinstance(source, Path) else "(from bytes)"
        arrays, self.digest = resident.share(weights if once.outputs else [], prepare, recipe, label)
        self._lease = next((handle_of(each.node).lease for each in arrays if each.size), None)
        constants = importer.small | dict(zip(once.outputs, arrays, strict=True))
        self._interpreter = Interpreter(constants, simplifying.needed_on_host(self._graph.steps))
        self._stages = Stages(self._interpreter)

    @property
    def has_lost_weights(self) -> bool:
        return self._lease is not None and self._lease is not session.current_lease()

    def _values(self, feed: Mapping[str, Any]) -> Values:
        check_names(feed, self.inputs, self._required)
        interpreter, values = self._interpreter, Values()
        for name, slot in self._slots.items():
            if name in feed or name not in self.defaults:
                is_needed = slot in interpreter.needed_on_host
                values[slot] = fed(name, feed.get(name), self.inputs[name], is_needed_on_host=is_needed)
            else:
                values[slot] = interpreter.constants[self.defaults[name]]
        return values

    def record(self, feed: Mapping[str, Any]) -> list[Value]:
        """The outputs as lazy arrays."""
        return self._interpreter.run_graph(self._graph, self._values(feed))

    def submit(self, feed: Mapping[str, Any]) -> list[Value]:
        """The outputs, which the daemon has been asked to compute."""
        return self._stages.run_graph(self._graph, self._values(feed))
