"""The bodies of functions as graphs: a model's own, and those that define operators in ONNX's schemas."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import onnx

from vkfuse.onnx._errors import MAX_DEPTH, MAX_NODES, InvalidModel
from vkfuse.onnx._operators.values import Unsupported
from vkfuse_plan.errors import LimitExceeded

Opsets: TypeAlias = Mapping[str, int]
# By domain, name and overload.
Functions: TypeAlias = Mapping[tuple[str, str, str], onnx.FunctionProto]

TOO_DEEP = f"the model nests graphs and functions more than {MAX_DEPTH} deep, or a function calls itself"
TOO_MANY = f"the model has more than {MAX_NODES} nodes with its functions expanded"


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in imports}


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _all_nodes(attribute.g.node)


def names_in(function: onnx.FunctionProto) -> Iterator[str]:
    yield from (function.name, *function.input, *function.output, *opsets_of(function.opset_import))
    for node in _all_nodes(function.node):
        yield from (*node.input, *(each.name for each in node.attribute))


def check_size(graph: onnx.GraphProto, functions: Functions) -> None:
    """Without expanding anything, since a few functions that call each other twice stand for billions of nodes."""
    counts: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_DEPTH:
            raise LimitExceeded(TOO_DEEP)
        total = 0
        for node in _all_nodes(nodes):
            if (key := (node.domain, node.op_type, node.overload)) in functions and key not in counts:
                counts[key] = count(functions[key].node, depth + 1)
            if (total := total + 1 + counts.get(key, 0)) > MAX_NODES:
                raise LimitExceeded(TOO_MANY)
        return total

    count(graph.node, 0)


def from_schema(node: onnx.NodeProto, opset: int, types: Sequence[onnx.TypeProto | None]) -> onnx.FunctionProto | None:
    """The function that defines the node's operator, if there is one. `types` are those of its inputs."""
    if not onnx.defs.has(node.op_type, opset, domain_of(node.domain)):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opset, domain_of(node.domain))  # its stubs lack the functions
    plain, dependent = schema.function_opset_versions, schema.context_dependent_function_opset_versions
    if not (versions := sorted([*plain, *dependent])):
        return None
    if unknown := [each.name for each in node.attribute if each.name not in schema.attributes]:
        raise Unsupported(f"with the attribute {unknown[0]}")
    version = max((each for each in versions if each <= opset), default=versions[0])
    if version in plain:
        body = schema.get_function_with_opset_version(version)
    elif any(name and kind is None for name, kind in zip(node.input, types, strict=True)):
        raise Unsupported("on inputs whose types the model does not give")
    else:
        encoded = [(each or onnx.TypeProto()).SerializeToString() for each in types]
        body = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), encoded)
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise Unsupported("with these attributes and types")
    function.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.name
    )
    return function


def called(
    function: onnx.FunctionProto, node: onnx.NodeProto, types: Sequence[onnx.TypeProto | None]
) -> onnx.GraphProto:
    """The body with the node's attributes filled in. It has the inputs that the node gives, and no others."""
    if len(node.input) > len(function.input) or len(node.output) > len(function.output):
        raise InvalidModel(f"the node {node.name!r} has more inputs or outputs than its function {function.name}")
    graph = onnx.GraphProto(name=function.name, node=function.node)
    for name, given, kind in zip(function.input, node.input, types, strict=False):
        if given:
            graph.input.add(name=name, type=kind)
    for name, wanted in zip(function.output, node.output, strict=False):
        if wanted:
            graph.output.add(name=name)
    absent = set(function.input) - {each.name for each in graph.input}
    attributes = {each.name: each for each in (*function.attribute_proto, *node.attribute)}
    for inner in list(_all_nodes(graph.node)):
        inner.input[:] = ["" if name in absent else name for name in inner.input]
        for attribute in [each for each in inner.attribute if each.ref_attr_name]:
            if (given_attribute := attributes.get(attribute.ref_attr_name)) is None:
                inner.attribute.remove(attribute)
            else:
                name = attribute.name
                attribute.CopyFrom(given_attribute)
                attribute.name = name
    return graph
