"""From a model's file to its description, its graph and its weights. It takes the package `onnx`."""

from pathlib import Path

import onnx

import vkfuse as vf
from vkfuse._sharing.records import Records
from vkfuse.onnx._description import Description, Input, Skeleton
from vkfuse.onnx._errors import InvalidModel
from vkfuse.onnx._graph import Imported
from vkfuse.onnx._loading import files, projections, simplifying, sources, tensors
from vkfuse.onnx._loading.declarations import declared_of, metadata_of, names_of_lengths
from vkfuse.onnx._loading.importer import Importer
from vkfuse.onnx._loading.tensors import Weight
from vkfuse.onnx._operators.host import Value
from vkfuse.onnx._resident import Tensor
from vkfuse.onnx._running.interpreter import Interpreter, Values
from vkfuse_plan.errors import Error


def _imported(proto: onnx.ModelProto, weights: list[Weight]) -> tuple[Imported, onnx.GraphProto]:
    """Each process that needs the graph runs this for itself, and all must get the same."""
    importer = Importer(proto, weights)
    graph, described = importer.main_graph()
    graph = simplifying.folded(simplifying.in_order(graph), importer.small)
    graph = projections.merged(graph, {x: weights[n] for x, n in importer.large.items()}, importer.new_slots)
    once, graph = simplifying.split_off_constants(graph, importer.small, importer.large, importer.defaults.values())
    needed = simplifying.needed_on_host(graph.steps)
    return Imported(graph, once, importer.small, importer.large, importer.defaults, needed), described


def imported_again(skeleton: Skeleton) -> Imported:
    weights = [Weight(None, *each) for each in skeleton.types]
    for number, tensor in skeleton.values.items():
        weights[number].data = tensor.values()
    imported, _ = _imported(onnx.ModelProto.FromString(skeleton.proto), weights)
    if imported.once.outputs != skeleton.slots:
        raise Error("vkfuse or onnx has been upgraded since this session was opened: restart the process")
    return imported


class ParsedModel:
    """Neither `description` nor `imported` has any part of the parsed file, which would keep all of it in memory."""

    def __init__(self, source: Path | bytes, records: Records) -> None:
        self._source, self._records = source, records
        content = source if isinstance(source, bytes) else source.read_bytes()
        proto, self.own_digest = files.parse(content, sources.name_of(source)), sources.own_digest(content, records)
        del content
        self.locations = tensors.external_locations(proto)
        self.digest = sources.whole_digest(source, self.own_digest, self.locations, records)
        taken = tensors.take_weights(proto, source)
        self._weights, stripped = taken.copy(), proto.SerializeToString()
        self.imported, described = imported, _ = _imported(proto, self._weights)
        values = {number: Tensor.of(each.read()) for number, each in enumerate(taken) if each.was_read}
        names = names_of_lengths(proto.graph)
        declared = {each.name: declared_of(each.type, names) for each in described.input}
        inputs = {
            name: Input(declared[name], name in imported.defaults, slot in imported.needed_on_host)
            for name, slot in zip(declared, imported.graph.inputs, strict=True)
        }
        self.description = Description(
            metadata_of(proto),
            inputs,
            [(each.name, declared_of(each.type, names)) for each in described.output],
            Skeleton(stripped, [(each.dtype, each.shape) for each in taken], values, imported.once.outputs),
        )

    def resident_weights(self) -> list[Value]:
        """As requests need them. External data is read one tensor at a time."""
        values: Values = {slot: vf.asarray(self._weights[at].read()) for slot, at in self.imported.large.items()}
        return Interpreter(self.imported.small, ()).run_graph(self.imported.once, values)

    def check_unchanged(self) -> None:
        """Once all is read."""
        now = sources.whole_digest(self._source, self.own_digest, self.locations, self._records)
        if now is None or now != self.digest:
            raise InvalidModel(f"the external data of {sources.name_of(self._source)} changed while it was being read")
