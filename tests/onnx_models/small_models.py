"""Models that tests write in ONNX's text format."""

import numpy as np
import onnx
import onnxruntime

from vkfuse.onnx import InferenceSession


def model_of(text, opset=21, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n{text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items()
    )
    return model


def session_of(text, opset=21, **initializers):
    return InferenceSession(model_of(text, opset, **initializers).SerializeToString())


def runtime_of(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # or its int8 products saturate without VNNI
    return onnxruntime.InferenceSession(source, options)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense_model(seed=0, width=64):
    """`y = x @ w`, and `w`."""
    w = normal(width, width, seed=seed)
    return model_of(f"dense (float[n, {width}] x) => (float[n, {width}] y) {{ y = MatMul(x, w) }}", w=w), w


def assert_close(got, expected):
    """Whole models have 1e-3 of their largest value. Integers are exact."""
    if isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_close(*pair)
        return
    assert (type(got), got.dtype, got.shape) == (np.ndarray, expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-3 * np.abs(expected).max(initial=0))
    else:
        np.testing.assert_array_equal(got, expected)


def assert_matches_runtime(model, feeds):
    """One session takes all the feeds, so that later ones replay what earlier ones traced. Each is also run lazily."""
    ours, theirs = InferenceSession(data := model.SerializeToString()), runtime_of(data)
    for feed in feeds:
        assert_close(ours.run(None, feed), expected := theirs.run(None, feed))
        lazy = ours(**feed).values()
        assert_close([[x.numpy() for x in each] if isinstance(each, list) else each.numpy() for each in lazy], expected)
    return ours
