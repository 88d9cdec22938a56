"""Published models, downloaded by name, beside ONNX Runtime."""

import os

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from small_models import assert_close, runtime_of
from support.daemons import run_python

from vkfuse.onnx import InferenceSession

MINILM = "Xenova/all-MiniLM-L6-v2"


def sentences(count, length):
    ids = np.random.default_rng(length).integers(1000, 30000, (count, length))
    mask = np.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


@pytest.mark.providers("cpu", "vulkan")
def test_minilm(provider):
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    ours, theirs = InferenceSession(path), runtime_of(path)
    for size in [(2, 9), (3, 11), (4, 20), (1, 7)] if provider == "cpu" else [(2, 9)]:
        assert_close(ours.run(None, feed := sentences(*size)), theirs.run(None, feed))


@pytest.mark.providers("cpu")
def test_a_process_keeps_no_weights_in_its_own_memory(provider):
    script = """if True:
        import re, sys, vkfuse.onnx
        def own_nbytes():
            return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        before = own_nbytes()
        sessions = [vkfuse.onnx.InferenceSession(sys.argv[1]) for _ in range(2)]
        print(own_nbytes() - before)
    """
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    assert int(run_python(script, os.environ, path)) < os.path.getsize(path) / 3


@pytest.mark.providers("cpu")
def test_quantised_minilm(provider):
    """The last bit of a float can decide how it is quantised, and later layers magnify that in any runtime.

    So each quantiser gets the very floats that ONNX Runtime's had, and all that lies between them is compared.
    """
    model = onnx.load(hf_hub_download(MINILM, "onnx/model_quantized.onnx"))
    quantisers = [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    names = [node.input[0] for node in quantisers]
    assert len(names) == 24
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names)
    expected = runtime_of(model.SerializeToString()).run(None, feed := sentences(2, 9))
    for node, values in zip(quantisers, expected[1:], strict=True):
        node.input[0] += " as given"
        model.graph.input.append(onnx.helper.make_tensor_value_info(node.input[0], onnx.TensorProto.FLOAT, None))
        feed[node.input[0]] = values
    assert_close(InferenceSession(model.SerializeToString()).run(None, feed), expected)


@pytest.mark.providers("cpu")
def test_a_piper_voice_without_noise(provider):
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    ours, theirs = InferenceSession(path), runtime_of(path)
    for length in 21, 33, 27:
        phonemes = np.random.default_rng(length).integers(3, 100, (1, length))
        feed = {"input": phonemes, "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], np.float32)}
        assert_close(ours.run(None, feed), theirs.run(None, feed))
