"""Files and feeds that are wrong, and models that are not supported."""

import numpy as np
import onnx
import pytest
from onnx import helper
from small_models import assert_close, dense_model, model_of, normal, session_of

import vkfuse as vf
from vkfuse.onnx import InferenceSession, InvalidArgument, InvalidModel, Unsupported

pytestmark = [pytest.mark.usefixtures("provider"), pytest.mark.providers("cpu")]

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90405214\n"


def test_all_unsupported_nodes_are_named_in_one_message():
    model = model_of("""g (float[1, 4, 2, 2] x, bool c) => (float[?, ?, ?, ?] y) {
        [mine] a = local.Mine(x)
        [mode] b = DepthToSpace<blocksize = 2, mode = "XYZ">(a)
        [extra] d = Neg<twice = 1>(b)
        [narrow] e = Cast<to = 17>(d)
        [wide] f = Cast<to = 1>(e)
        y = If(c) <then_branch = t () => (float[?, ?, ?, ?] p) { [inner] p = local.Mine(f) },
                   else_branch = e () => (float[?, ?, ?, ?] q) { [caller] q = local.Wrapper(f) }>
    }
    <domain: "local", opset_import: ["local": 1]>
    Wrapper (x) => (y) { y = local.Hidden(x) }""")
    with pytest.raises(Unsupported) as caught:
        InferenceSession(model.SerializeToString())
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
        "local.Mine at opset 1: 'mine', 'inner'",
        "DepthToSpace with mode='XYZ': 'mode'",
        "Neg with the attribute twice: 'extra'",
        "Cast with a result of type float8e4m3fn: 'narrow'",
        "local.Hidden at opset 1: 'caller' (local.Wrapper)",
    ]


@pytest.mark.parametrize(
    ("text", "opset", "error", "message"),
    [
        ("g (string[1] x) => (string[1] y) { y = Identity(x) }", 21, Unsupported, "of type string: 'x', 'y'"),
        ("g (float[1] x) => (float[1] y) { y = Neg(x) }", 999, Unsupported, "has opset 999"),
        ("g (float[1] x) => (float[1] y) { y = Neg(z) }", 21, InvalidModel, "does not define the value 'z'"),
        ("g (float[1] x) => (float[1] y) { z = Neg(x) }", 21, InvalidModel, "does not define the value 'y'"),
        ("g (float[1] x) => (float[1] y) { y = Neg(x) y = Abs(x) }", 21, InvalidModel, "defines the value 'y' twice"),
        ("g (float[1] x) => (float[1] y) { y = Add(x, z) z = Neg(y) }", 21, InvalidModel, "has a cycle"),
        ("g (float[1] x, int64[1] z) => (float[1] y) { y = Add(x, z) }", 21, InvalidModel, "inconsistent type"),
    ],
)
def test_a_faulty_graph_is_refused(text, opset, error, message):
    with pytest.raises(error, match=message):
        session_of(text, opset)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(50), "zip archive"),
        (b"<!DOCTYPE html><title>404</title>", "web page"),
        (b'\x10\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
        (b"just some words\n", "is not an ONNX model"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_foreign_file_is_named_for_what_it_is(tmp_path, content, message):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InvalidModel, match=f"model.onnx .*{message}"):
        InferenceSession(path)


def test_a_file_is_refused_wherever_it_is_cut():
    data = dense_model(width=9)[0].SerializeToString()
    for end in range(1, len(data) - len("..local.."), 3):  # without that last import it is still a whole model
        with pytest.raises(InvalidModel, match="cut short"):
            InferenceSession(data[:end])


@pytest.mark.parametrize("name", [b"Neg", b"inner"])
def test_a_damaged_name_is_refused(name):
    data = model_of(calling(["inner = Neg(x) y = Abs(inner)"])).SerializeToString()
    with pytest.raises(InvalidModel, match="not UTF-8"):
        InferenceSession(data.replace(name, b"\xff" + name[1:]))


def test_what_is_no_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(InvalidModel, match="is a folder"):
        InferenceSession(tmp_path)
    with pytest.raises(TypeError, match="SerializeToString"):
        InferenceSession(dense_model()[0])


def saved_apart(folder, location="weights.bin"):
    """The path of a model that names `location`, with its weights in weights.bin beside it."""
    model, w = dense_model()
    folder.mkdir(exist_ok=True)
    (folder / "weights.bin").write_bytes(bytes(16) + w.tobytes())
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, "offset": "16"}.items():
        tensor.external_data.add(key=key, value=value)
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


def test_external_data_loads_also_through_the_links_of_a_hubs_cache(tmp_path):
    path, x = saved_apart(tmp_path / "blobs"), normal(2, 64)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in "model.onnx", "weights.bin":
        (snapshot / name).symlink_to(tmp_path / "blobs" / name)
    for each in path, snapshot / "model.onnx":
        assert_close(InferenceSession(each).run(None, {"x": x}), [x @ dense_model()[1]])


def test_small_tensors_and_constants_may_be_external_too(tmp_path):
    model = model_of("g (float[4] x) => (float[2, 2] y) { s = Constant<value = int64[1] {0}>() y = Reshape(x, s) }")
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.array([2, 2]), "s"))
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert len(list(tmp_path.iterdir())) == 2
    assert_close(InferenceSession(path).run(None, {"x": normal(4)}), [normal(4).reshape(2, 2)])


def test_faulty_external_data_is_named(tmp_path):
    path, data = saved_apart(tmp_path), tmp_path / "weights.bin"
    with pytest.raises(InvalidModel, match="open the model by its path"):
        InferenceSession(path.read_bytes())
    for content, message in (data.read_bytes()[:-1], "is cut short"), (LFS_POINTER, "is a Git LFS pointer"):
        data.write_bytes(content)
        with pytest.raises(InvalidModel, match=rf"weights\.bin {message}"):
            InferenceSession(path)
    data.unlink()
    with pytest.raises(FileNotFoundError, match=r"weights\.bin, which is missing"):
        InferenceSession(path)
    data.mkdir()
    with pytest.raises(InvalidModel, match="not a regular file"):
        InferenceSession(path)


@pytest.mark.parametrize("location", ["../other/weights.bin", "{}/other/weights.bin", "link/weights.bin", ""])
def test_external_data_cannot_be_outside_the_models_folder(tmp_path, location):
    saved_apart(tmp_path / "other")
    path = saved_apart(tmp_path / "own", location.format(tmp_path))
    (tmp_path / "own" / "link").symlink_to(tmp_path / "other")
    with pytest.raises(InvalidModel, match="outside the model's folder"):
        InferenceSession(path)


@pytest.mark.parametrize(
    ("dims", "error"), [([64, 65], InvalidModel), ([-64, -64], InvalidModel), ([1 << 30] * 2, vf.LimitExceeded)]
)
def test_a_tensor_must_have_the_data_of_its_shape(dims, error):
    model, _ = dense_model()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(error, match="the tensor 'w'"):
        InferenceSession(model.SerializeToString())


def test_a_file_past_protobufs_limit_is_not_read(tmp_path):
    with (path := tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(vf.LimitExceeded, match="external files"):
        InferenceSession(path)


def calling(bodies):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    functions = "".join(f"\n{header} F{number} (x) => (y) {{ {body} }}" for number, body in enumerate(bodies))
    return "g (float[1] x) => (float[1] y) { y = local.F0(x) }" + functions


def test_functions_that_stand_for_too_much_are_not_expanded():
    doubling = [f"a = local.F{n}(x) y = local.F{n}(a)" for n in range(1, 22)]
    with pytest.raises(vf.LimitExceeded, match="more than 200000 nodes"):
        session_of(calling([*doubling, "y = Neg(x)"]))
    with pytest.raises(vf.LimitExceeded, match="calls itself"):
        session_of(calling(["y = local.F1(x)", "y = local.F0(x)"]))


@pytest.mark.parametrize("depth", [26, 200])
def test_graphs_cannot_nest_without_end(depth):
    model = model_of("g (bool c) => (bool y) { }")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        other = helper.make_graph([helper.make_node("Not", ["c"], ["no"])], "other", [], [])
        other.output.add(name="no")
        node.attribute.append(helper.make_attribute("else_branch", other))
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name=f"y{level}")
    graph.node.add(op_type="Not", input=["c"], output=[graph.output[0].name])
    with pytest.raises(vf.LimitExceeded, match="more than 24 deep"):
        InferenceSession(model.SerializeToString())


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"idz": np.zeros((1, 2), np.int64)}, r"no input 'idz', and the input 'ids' is missing: it needs \['ids'\]"),
        ({"ids": np.zeros((1, 2), np.int32)}, "'ids' must have the dtype int64, not int32"),
        ({"ids": [[0.5, 1]]}, "'ids' must have the dtype int64, not float64"),
        ({"ids": np.zeros(2, np.int64)}, r"'ids' must have the shape \['batch', 2\], not \[2\]"),
        ({"ids": np.zeros((1, 3), np.int64)}, r"'ids' must have the shape \['batch', 2\], not \[1, 3\]"),
        ({"ids": None}, r"'ids' must be a tensor\(int64\), not None"),
        ({"ids": "some text"}, r"'ids' must be a tensor\(int64\)"),
        ({"ids": [[1, 2], [3]]}, r"'ids' must be a tensor\(int64\)"),
    ],
)
def test_a_wrong_feed_is_named(feed, message):
    session = session_of("g (int64[batch, 2] ids) => (int64[batch, 2] y) { y = Neg(ids) }")
    with pytest.raises(InvalidArgument, match=message):
        session.run(None, feed)
    with pytest.raises(InvalidArgument, match=message):
        session(**feed)


def test_a_wrong_output_is_named():
    with pytest.raises(InvalidArgument, match=r"no output 'z': its outputs are \['y'\]"):
        InferenceSession(dense_model()[0].SerializeToString()).run(["z"], {"x": normal(1, 64)})


def test_an_index_out_of_bounds_fails_only_its_request():
    session = session_of("g (int64[n] ids) => (float[n] y) { y = Gather(table, ids) }", table=normal(100))
    with pytest.raises(IndexError):
        session.run(None, {"ids": np.array([1, 100])})
    assert_close(session.run(None, {"ids": np.array([1, -1])}), [normal(100)[[1, -1]]])
