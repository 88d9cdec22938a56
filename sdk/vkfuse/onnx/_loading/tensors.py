"""Takes the weights out of a parsed model, so that what is left is small and has no external data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from vkfuse.onnx._errors import MAX_FILE_NBYTES, InvalidModel
from vkfuse.onnx._loading.files import Extent, extent_of
from vkfuse.onnx._operators.host import MAX_HOST_SIZE
from vkfuse.onnx._operators.values import ELEMENT_TYPES, dtype_of
from vkfuse_plan.dtypes import DType
from vkfuse_plan.errors import LimitExceeded
from vkfuse_plan.limits import MAX_ELEMENTS, MAX_RANK

_DATA_FIELDS = "raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data", "external_data"


@dataclass(eq=False)
class Weight:
    """When a graph is imported again, only the weights that were read the first time have their data."""

    data: NDArray[Any] | Extent | None
    dtype: DType
    shape: tuple[int, ...]
    was_read: bool = False

    def read(self) -> NDArray[Any]:
        assert self.data is not None
        self.was_read = True
        return self.data.read().view(self.dtype).reshape(self.shape) if isinstance(self.data, Extent) else self.data


def _attributes(model: onnx.ModelProto) -> list[onnx.AttributeProto]:
    """Those of all nodes and functions, however deep."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    found = [x for node in nodes for x in node.attribute] + [x for f in model.functions for x in f.attribute_proto]
    for attribute in found:  # it grows meanwhile
        found += [each for node in attribute.g.node for each in node.attribute]
    return found


def _checked_shape(dims: Iterable[int], name: str) -> tuple[int, ...]:
    shape = tuple(dims)
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise LimitExceeded(f"the tensor {name!r} has more than {MAX_RANK} axes or {MAX_ELEMENTS} elements")
    if min(shape, default=0) < 0:
        raise InvalidModel(f"the tensor {name!r} has the shape {shape}")
    return shape


def _inline(tensor: onnx.TensorProto) -> NDArray[Any]:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, onnx.checker.ValidationError) as error:
        raise InvalidModel(
            f"the data of the tensor {tensor.name!r} do not fit its shape {tensor.dims}: {error}"
        ) from None


def _store(tensor: onnx.TensorProto, weight: Weight, weights: list[Weight]) -> None:
    for field in _DATA_FIELDS:
        tensor.ClearField(field)
    if math.prod(weight.shape) <= MAX_HOST_SIZE:
        tensor.data_location, tensor.raw_data = tensor.DEFAULT, weight.read().tobytes()
    else:
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=str(len(weights)))
        weights.append(weight)


def _weight(tensor: onnx.TensorProto, source: Path | bytes) -> Weight:
    shape, dtype = _checked_shape(tensor.dims, tensor.name), dtype_of(tensor.data_type)
    if tensor.data_location == tensor.EXTERNAL:
        return Weight(extent_of(tensor, math.prod(shape) * dtype.itemsize, source), dtype, shape)
    return Weight(_inline(tensor), dtype, shape)


def _graphs(model: onnx.ModelProto, attributes: Iterable[onnx.AttributeProto]) -> list[onnx.GraphProto]:
    return [model.graph, *(each.g for each in attributes if each.HasField("g"))]


def external_locations(model: onnx.ModelProto) -> list[str]:
    """All files that `take_weights` may read."""
    graphs = _graphs(model, attributes := _attributes(model))
    sparse = [*(x for graph in graphs for x in graph.sparse_initializer), *(x.sparse_tensor for x in attributes)]
    found = [*(x for graph in graphs for x in graph.initializer), *(x.t for x in attributes)]
    found += [part for each in sparse for part in (each.values, each.indices)]
    entries = [entry for each in found if each.data_location == each.EXTERNAL for entry in each.external_data]
    return sorted({each.value for each in entries if each.key == "location"})


def take_weights(model: onnx.ModelProto, source: Path | bytes) -> list[Weight]:
    """Each large tensor is left with its number among the weights as its location. Sparse ones become dense."""
    weights, attributes = list[Weight](), _attributes(model)
    graphs = _graphs(model, attributes)
    for tensor in *(x for graph in graphs for x in graph.initializer), *(x.t for x in attributes if x.HasField("t")):
        if tensor.data_type in ELEMENT_TYPES:  # any other is refused along with the nodes
            _store(tensor, _weight(tensor, source), weights)
    sparse = [(each, graph.initializer.add()) for graph in graphs for each in graph.sparse_initializer]
    for attribute in attributes:
        if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
            sparse.append((attribute.sparse_tensor, attribute.t))
            attribute.name, attribute.type = "value", attribute.TENSOR
    for given, tensor in sparse:
        tensor.name, tensor.data_type, tensor.dims[:] = given.values.name, given.values.data_type, given.dims
        if tensor.data_type in ELEMENT_TYPES:
            _store(tensor, _densified(given, source), weights)
    for graph in graphs:
        graph.ClearField("sparse_initializer")
    return weights


def number_of(tensor: onnx.TensorProto) -> int | None:
    """Among the weights that were taken."""
    return int(tensor.external_data[0].value) if tensor.data_location == tensor.EXTERNAL else None


def values_of(tensor: onnx.TensorProto, weights: list[Weight]) -> NDArray[Any]:
    dtype_of(tensor.data_type)
    return _inline(tensor) if (number := number_of(tensor)) is None else weights[number].read()


def _densified(sparse: onnx.SparseTensorProto, source: Path | bytes) -> Weight:
    name = sparse.values.name
    shape = _checked_shape(sparse.dims, name)
    values, indices = _weight(sparse.values, source).read(), _weight(sparse.indices, source).read()
    if math.prod(shape) * values.itemsize > MAX_FILE_NBYTES:
        raise LimitExceeded(f"the sparse tensor {name!r} would take more than {MAX_FILE_NBYTES} bytes")
    dense = np.zeros(shape, values.dtype)
    try:
        dense.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
    except (IndexError, TypeError, ValueError) as error:
        raise InvalidModel(f"the indices of the sparse tensor {name!r} do not fit it: {error}") from None
    return Weight(dense, dense.dtype, shape)
