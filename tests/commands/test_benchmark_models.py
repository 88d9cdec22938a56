"""The ONNX files that the benchmarks write, and the checks on their answers."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from support.daemons import PATIENCE_S, ROOT

from benchmarks.models import generation, setups
from benchmarks.models.architectures import Bert, Gpt2
from benchmarks.models.exports import export
from benchmarks.oracles import WrongAnswer

TINY = ["--sizes", "cpu", "--scale", "0.001", "--rounds", "1", "--round-s", "0.002"]


def test_the_encoders_graph_has_the_nodes_and_the_wiring_of_a_published_export():
    def outline(graph):
        makers = {name: number for number, node in enumerate(graph.node) for name in node.output}
        steps = [node for node in graph.node if node.op_type != "Constant"]
        places = {makers[node.output[0]]: place for place, node in enumerate(steps)}
        wiring = [(node.op_type, [places.get(makers.get(name)) for name in node.input]) for node in steps]
        return wiring, len(graph.node), len(graph.initializer), [each.name for each in (*graph.input, *graph.output)]

    published = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    model = Bert(layers=6, width=24, vocabulary=10)
    ours = onnx.load_from_string(export(model, model.weights(), "float32"))
    assert outline(ours.graph) == outline(published.graph)
    assert ours.opset_import[0].version == published.opset_import[0].version


def test_a_generated_text_with_one_unlikely_token_is_wrong():
    model = Gpt2(layers=1, width=24, vocabulary=50)
    prompt = setups.tokens(model, 1, 3)

    def check(*picks):
        text = prompt[0].tolist()
        for pick in picks:
            logits = generation._expected(model, tuple(text))[-1]
            text.append(int(pick(logits)))
        generation._check(model, prompt, tuple(text[3:]), logits.astype(np.float32), 1)

    check(np.argmax, np.argmax, np.argmax)
    with pytest.raises(WrongAnswer, match="below the greatest"):
        check(np.argmax, lambda logits: np.argsort(logits)[-2], np.argmax)


def test_without_onnx_the_models_are_skipped_and_the_other_rows_run():
    script = "import sys; sys.modules['onnx'] = None; from benchmarks.__main__ import app; app()"
    command = [sys.executable, "-c", script, "gpt2", "chain", "--provider", "cpu", *TINY]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    assert "Skipping gpt2: onnx is not installed" in done.stdout
    assert "| chain |" in done.stdout


def test_one_more_worker_takes_no_memory_on_a_gpu_provider(run, tmp_path):
    done = run("benchmarks", "new-embedder", "--provider", "vulkan", "--no-peer", *TINY, "--json", "results.json")
    assert done.returncode == 0, done.stdout
    *_, memory = json.loads((tmp_path / "results.json").read_text())["results"]
    assert (memory["case"], memory["ours"], memory["share"]) == ("its GPU memory", 0, 1)
