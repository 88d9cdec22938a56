"""The operators on tensors beside ONNX Runtime, on random models of one node, in every version that it has."""

import functools
import itertools
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors
from support.daemons import GPU_PROVIDERS
from support.effort import pick
from tensor_cases import CASES, Draw

from vkfuse.onnx import backend

FIRST_OPSET, LAST_OPSET_OF_RUNTIME = 7, 26
CASES_OF_A_VERSION = pick(quick=6, thorough=50)
DTYPES = {"float": "f4", "double": "f8", "float16": "f2", "bool": "?"}
DTYPES |= {name: name for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")}
# ONNX Runtime's own functions are a few places out, and it computes some of float64 with float32's constants.
TOLERANCES = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-6}


@functools.cache
def versions(name):
    """By the first opset of each."""
    schemas = {}
    for opset in range(FIRST_OPSET, LAST_OPSET_OF_RUNTIME + 1):
        if onnx.defs.has(name, opset) and not (schema := onnx.defs.get_schema(name, opset)).deprecated:
            schemas[max(schema.since_version, FIRST_OPSET)] = schema
    return schemas


def dtypes_of(schema):
    """Those that its first input may have."""
    allowed = {each.split("(")[-1].rstrip(")") for each in schema.inputs[0].types} if schema.inputs else {"float"}
    if schema.name.startswith("ReduceLogSum"):  # ONNX Runtime truncates each step for integers, not the result
        allowed &= {"float", "double", "float16"}
    return [dtype for name, dtype in DTYPES.items() if name in allowed]


def described(name, value):
    first = value[0] if isinstance(value, list) else value
    describe = helper.make_tensor_sequence_value_info if isinstance(value, list) else helper.make_tensor_value_info
    return describe(name, helper.np_dtype_to_tensor_dtype(first.dtype), None if first is not value else value.shape)


def model_of(name, opset, inputs, outputs, named):
    """A model of one node, and its feeds."""
    schema, named = onnx.defs.get_schema(name, opset), {k: v for k, v in named.items() if v is not None}
    inputs = [each if isinstance(each, list) else np.asarray(each) for each in inputs]
    inputs += [np.asarray(named[each.name]) if each.name in named else None for each in schema.inputs[len(inputs) :]]
    feeds = {f"x{number}": each for number, each in enumerate(inputs) if each is not None}
    names = [f"x{number}" if each is not None else "" for number, each in enumerate(inputs)]
    names = names[: max((number + 1 for number, each in enumerate(names) if each), default=0)]
    attributes = {
        key: onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for key, value in named.items()
        if key in schema.attributes
    }
    node = helper.make_node(name, names, [f"y{number}" for number in range(outputs)], **attributes)
    results = [onnx.ValueInfoProto(name=each) for each in node.output]
    graph = helper.make_graph([node], name, list(itertools.starmap(described, feeds.items())), results)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return onnx.shape_inference.infer_shapes(model), feeds


def make_constant(model, feeds, names):
    for declared in list(model.graph.input):
        if declared.name in names and not isinstance(feeds[declared.name], list):
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(declared.name), declared.name))
            model.graph.input.remove(declared)


def runtime_results(model, feeds):
    """None if ONNX Runtime has no kernel for these dtypes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(
            None, feeds
        )
    except runtime_errors.NotImplemented:
        return None
    except runtime_errors.RuntimeException as error:
        if re.search("data type is not supported|not defined for empty set with bool", str(error)):
            return None
        raise


def assert_same(got, expected, message):
    if isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair, message)
        return
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), message
    if tolerance := TOLERANCES.get(expected.dtype.name):
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, err_msg=message)
    else:
        np.testing.assert_array_equal(got, expected, err_msg=message)


def compare(name, opset, seed):
    """Whether ONNX Runtime could run the case."""
    rng, dtypes = np.random.default_rng([seed, opset, *name.encode()]), dtypes_of(versions(name)[opset])
    draw = Draw(rng, opset, rng.choice(dtypes) if seed % 3 else dtypes[0])
    model, feeds = model_of(name, opset, *CASES[name](draw))
    if seed % 2:  # small constants take other ways than feeds
        make_constant(model, feeds, [name for name in feeds if rng.random() < 0.7])
    if (expected := runtime_results(model, feeds)) is not None:
        got = backend.prepare(model).run(list(feeds.values()))
        assert_same(got, expected, f"seed {seed}, opset {opset}: {helper.printable_node(model.graph.node[0])} {feeds}")
    return expected is not None


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("name", CASES)
def test_every_version_agrees_with_onnx_runtime(provider, name):
    compared = [compare(name, opset, seed) for opset in versions(name) for seed in range(CASES_OF_A_VERSION)]
    assert any(compared)


@pytest.mark.providers(*GPU_PROVIDERS)
@pytest.mark.parametrize("name", ["Div", "Mod", "Pow", "Pad", "ScatterND", "GatherND", "Unique", "TopK", "CumSum"])
def test_operators_of_several_steps_agree_on_the_gpu(provider, name):
    assert sum(compare(name, max(versions(name)), seed) for seed in range(3))
