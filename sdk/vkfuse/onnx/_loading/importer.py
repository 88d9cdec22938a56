"""Turns a model's nodes into steps, and refuses all that cannot be run in one message."""

import itertools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from vkfuse.onnx._errors import MAX_DEPTH, MAX_NODES, InvalidModel
from vkfuse.onnx._graph import ABSENT, Graph, Slot, Step
from vkfuse.onnx._loading import functions, tensors
from vkfuse.onnx._loading.declarations import declared_of, unsupported_in
from vkfuse.onnx._loading.functions import Opsets, domain_of, opsets_of
from vkfuse.onnx._loading.tensors import Weight
from vkfuse.onnx._operators.host import MAX_HOST_SIZE, Host
from vkfuse.onnx._operators.limits import check_limit
from vkfuse.onnx._operators.shape_arithmetic import RULES
from vkfuse.onnx._operators.signatures import signature_of
from vkfuse.onnx._operators.table import OPERATORS
from vkfuse.onnx._operators.values import ELEMENT_TYPES, Unmoved, Unsupported
from vkfuse_plan.errors import LimitExceeded

_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
# The attributes that name an element type, in whichever operator has them. 0 leaves it open.
_TYPE_ATTRIBUTES = "to", "dtype", "output_dtype", "output_datatype"


class Scope(NamedTuple):
    """What a node's names mean."""

    slots: ChainMap[str, Slot]
    types: ChainMap[str, onnx.TypeProto]
    opsets: Opsets
    depth: int = 0
    # The node of the model whose function this is.
    caller: str = ""


def with_types(model: onnx.ModelProto) -> onnx.GraphProto:
    """Its graph, with the types that can be inferred."""
    try:
        return onnx.shape_inference.infer_shapes(model, check_type=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise InvalidModel(f"the model is not valid: {error}") from None


def _check_names(*names: str | bytes) -> None:
    """Protobuf gives bytes for text that is not UTF-8."""
    if damaged := [each for each in names if isinstance(each, bytes)]:
        raise InvalidModel(f"the model is damaged: the name {damaged[0]!r} is not UTF-8")


def _without_trailing_blanks(names: Sequence[str]) -> list[str]:
    return list(itertools.dropwhile(lambda name: not name, reversed(names)))[::-1]


class Importer:
    """Afterwards `small` and `large` have the constants. The large ones are numbers in `weights`, which may grow."""

    def __init__(self, model: onnx.ModelProto, weights: list[Weight]) -> None:
        self._model, self._weights = model, weights
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self.new_slots, self._node_count = itertools.count(), 0
        # The nodes, by what is not supported.
        self._refused: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self.small: dict[Slot, Host] = {}
        self.large: dict[Slot, int] = {}
        # For the inputs that have an initializer, the slot of that.
        self.defaults: dict[str, Slot] = {}

    def main_graph(self) -> tuple[Graph, onnx.GraphProto]:
        _check_names(*(opsets := opsets_of(self._model.opset_import)))
        if opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
            raise Unsupported(f"the model has opset {opsets['']}, and the installed onnx package knows up to {newest}")
        functions.check_size(self._model.graph, self._functions)
        for function in self._model.functions:
            _check_names(*functions.names_in(function))
        proto = with_types(self._model)
        if self._model.ir_version < 4:  # every initializer had to be listed as an input
            constant = {each.name for each in proto.initializer}
            for each in [each for each in proto.input if each.name in constant]:
                proto.input.remove(each)
        for each in (*proto.input, *proto.output):
            if kind := unsupported_in(each.type):
                self._refused[f"inputs and outputs of {kind}"][repr(each.name)] = None
        graph = self._graph(proto, Scope(ChainMap(), ChainMap(), opsets))
        if self._refused:
            lines = [f"\n  {what}: {', '.join(nodes)}" for what, nodes in self._refused.items()]
            raise Unsupported(f"the model needs what vkfuse does not support:{''.join(lines)}")
        return graph, proto

    def _graph(self, proto: onnx.GraphProto, outer: Scope, inputs: Sequence[Slot] | None = None) -> Graph:
        if outer.depth > MAX_DEPTH:
            raise LimitExceeded(functions.TOO_DEEP)
        described = (*proto.input, *proto.value_info, *proto.output)
        types = {x.name: onnx.helper.make_tensor_type_proto(x.data_type, x.dims) for x in proto.initializer}
        types |= {each.name: each.type for each in described if each.type.WhichOneof("value")}
        inputs = [next(self.new_slots) for _ in proto.input] if inputs is None else inputs
        slots = {each.name: slot for each, slot in zip(proto.input, inputs, strict=True)}
        for name, slot in self._initializers(proto):
            if slots.setdefault(name, slot) != slot and not outer.depth:
                self.defaults[name] = slot
        for name in (name for node in proto.node for name in node.output if name):
            if name in slots:
                raise InvalidModel(f"the model defines the value {name!r} twice")
            slots[name] = next(self.new_slots)
        scope = outer._replace(
            slots=outer.slots.new_child(slots), types=outer.types.new_child(types), depth=outer.depth + 1
        )
        steps = [step for node in proto.node for step in self._steps(node, scope)]
        outputs = tuple(self._slot(each.name, scope, "an output of its graph") for each in proto.output)
        return Graph(tuple(inputs), tuple(steps), outputs, tuple(declared_of(each.type) for each in proto.output))

    def _initializers(self, proto: onnx.GraphProto) -> Iterator[tuple[str, Slot]]:
        for tensor in proto.initializer:
            yield tensor.name, (slot := next(self.new_slots))
            if kind := unsupported_in(onnx.helper.make_tensor_type_proto(tensor.data_type, None)):
                self._refused[f"initializers of {kind}"][repr(tensor.name)] = None
            else:
                self._define(slot, tensor)

    def _define(self, slot: Slot, value: onnx.TensorProto | NDArray[Any]) -> None:
        if isinstance(value, onnx.TensorProto) and (number := tensors.number_of(value)) is not None:
            self.large[slot] = number
        elif (values := self._plain(value)).size <= MAX_HOST_SIZE:
            self.small[slot] = Host(values, values.dtype, is_fixed=True)
        else:
            self.large[slot] = len(self._weights)
            self._weights.append(Weight(values, values.dtype, values.shape))

    def _plain(self, value: Any) -> Any:
        """An attribute as operators take it."""
        if isinstance(value, list):
            if not all(isinstance(each, int | float | bytes) for each in value):
                raise Unsupported("with a list of tensors, graphs or types")
            return tuple(map(self._plain, value))
        if isinstance(value, onnx.TensorProto):
            return tensors.values_of(value, self._weights)
        if isinstance(value, onnx.SparseTensorProto):
            raise Unsupported("with a sparse tensor")
        if isinstance(value, onnx.TypeProto):  # as text, since any part of the model keeps all of it in memory
            return str(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _slot(self, name: str, scope: Scope, user: str) -> Slot:
        if name and name not in scope.slots:
            raise InvalidModel(f"the model does not define the value {name!r}, which is {user}")
        return scope.slots[name] if name else ABSENT

    def _steps(self, node: onnx.NodeProto, scope: Scope) -> Sequence[Step]:
        self._node_count += 1
        if self._node_count > MAX_NODES:
            raise LimitExceeded(functions.TOO_MANY)
        _check_names(node.op_type, node.domain)
        operator = f"{domain_of(node.domain)}.{node.op_type}".removeprefix(".")
        name = repr(node.name) if node.name else f"the node that makes {next(filter(None, node.output), '')!r}"
        label = scope.caller or f"{name} ({operator})"
        try:
            return self._supported_steps(node, scope, operator, label)
        except Unsupported as error:
            self._refused[f"{operator} {error}"][scope.caller or name] = None
            return ()

    def _supported_steps(self, node: onnx.NodeProto, scope: Scope, operator: str, label: str) -> Sequence[Step]:
        inputs = tuple(self._slot(name, scope, f"an input of {label}") for name in _without_trailing_blanks(node.input))
        outputs = tuple(self._slot(name, scope, "") for name in node.output)
        for kind in (scope.types.get(name) for name in node.output):
            if kind is not None and (what := unsupported_in(kind)):
                raise Unsupported(f"with a result of {what}")
        if (function := self._functions.get((node.domain, node.op_type, node.overload))) is not None:
            return self._expanded(function, node, scope, label, inputs, outputs)
        if (opset := scope.opsets.get(domain_of(node.domain))) is None:
            raise Unsupported("from a domain that the model does not import")
        if any(each.ref_attr_name or not each.type for each in node.attribute):
            raise InvalidModel(f"{label} has an attribute without a value")
        given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if operator == "Constant":
            self._constant(given, outputs)
            return ()
        if versions := [each for each in OPERATORS.get(operator, ()) if each <= opset]:
            step = self._step(OPERATORS[operator][max(versions)], scope, operator, label, given, inputs, outputs)
            types = [scope.types.get(name, onnx.TypeProto()) for name in node.input]
            check_limit(step.function, list(map(declared_of, types)), step.attributes)
            return [step]
        if (function := functions.from_schema(node, opset, list(map(scope.types.get, node.input)))) is None:
            raise Unsupported(f"at opset {opset}")
        return self._expanded(function, node, scope, label, inputs, outputs)

    def _constant(self, given: Mapping[str, Any], outputs: Sequence[Slot]) -> None:
        if len(given) != 1 or len(outputs) != 1:
            raise Unsupported(f"with {len(given)} attributes and {len(outputs)} outputs")
        ((name, value),) = given.items()
        if name in _LITERALS:
            value = np.asarray(value, _LITERALS[name])
        elif getattr(value, "data_type", 0) not in ELEMENT_TYPES:
            raise Unsupported(f"with this kind of {name}")
        self._define(outputs[0], value)

    def _step(
        self, function: Callable[..., Any], scope: Scope, operator: str, label: str, given: Mapping[str, Any],
        inputs: tuple[Slot, ...], outputs: tuple[Slot, ...],
    ) -> Step:  # fmt: skip
        graphs = {name: self._graph(x, scope) for name, x in given.items() if isinstance(x, onnx.GraphProto)}
        attributes = {name: self._plain(value) for name, value in given.items() if name not in graphs}
        for name in _TYPE_ATTRIBUTES:
            if isinstance(number := attributes.get(name), int) and number and number not in ELEMENT_TYPES:
                raise Unsupported(f"with {name}={number}")
        signature, rule = signature_of(function), RULES.get(operator)
        if "output_count" in signature.attributes:
            attributes["output_count"] = len(outputs)
        if objections := list(signature.objections(len(inputs), attributes | graphs)):
            raise Unsupported(" and ".join(objections))
        if rule is not None and any(signature_of(rule).objections(len(inputs), attributes)):
            rule = None
        places = signature.places_of(len(inputs))
        return Step(label, operator, function, inputs, places, outputs, attributes, graphs, rule)

    def _expanded(
        self, function: onnx.FunctionProto, node: onnx.NodeProto, scope: Scope, label: str,
        inputs: Sequence[Slot], outputs: Sequence[Slot],
    ) -> Sequence[Step]:  # fmt: skip
        opsets = {**scope.opsets, **opsets_of(function.opset_import)}
        model = onnx.helper.make_model(
            functions.called(function, node, list(map(scope.types.get, node.input))),
            opset_imports=list(itertools.starmap(onnx.helper.make_opsetid, opsets.items())),
            functions=self._model.functions
            if (function.domain, function.name, function.overload) in self._functions
            else (),
        )
        inner = Scope(ChainMap(), ChainMap(), opsets, scope.depth, label)
        body = self._graph(with_types(model), inner, [slot for slot in inputs if slot != ABSENT])
        results = tuple(slot for slot in outputs if slot != ABSENT)
        places = signature_of(_handed_on).places_of(len(results))
        return [*body.steps, Step(label, "", _handed_on, body.outputs, places, results, {}, {}, _handed_on)]


def _handed_on(*values: Unmoved) -> Any:
    return values
