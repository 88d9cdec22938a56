"""`vkfuse bench`: the command as a user runs it, and the inputs that it makes up."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.daemons import PATIENCE_S, wait_until

import vkfuse as vf
from benchmarks.models.architectures import Gpt2, ResNet
from benchmarks.models.exports import export
from vkfuse.onnx import InferenceSession, NodeArg
from vkfuse_daemon.commands.bench import feeds
from vkfuse_daemon.commands.bench.lengths import Lengths, parse_dims

TOKENS = [NodeArg(name, "tensor(int64)", ["batch", "tokens"]) for name in ("input_ids", "attention_mask")]


@pytest.fixture
def model(tmp_path):
    """It has 1 MiB of weights, and takes only an even number of tokens."""
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        pairs (int64[batch, tokens] input_ids, float[batch, 1] gain) => (float[n, 512] y) <int64[2] rows = {-1, 512}> {
            vectors = Gather(table, input_ids)
            joined = Reshape(vectors, rows)
            y = Mul(joined, gain)
        }
    """)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1024, 256), np.float32), "table"))
    onnx.save(proto, path := tmp_path / "[bold]pairs.onnx")
    return path


@pytest.fixture
def bench(run):
    return lambda *arguments: run("vkfuse_daemon", "bench", "--seconds", 0.05, "--workers", 2, *arguments)


def requests_for(args, *dims, **given):
    args = feeds.needed(args, given)
    return feeds.make(
        args, Lengths(args, parse_dims(dims), {name: x.shape for name, x in given.items()}).draws(), given
    )


def shapes_for(args, *dims, **given):
    (feed,) = requests_for(args, *dims, **given)
    return [each.shape for each in feed.values()]


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_it_shows_the_rate_the_latency_and_the_memory(bench, model, name):
    np.savez(given := model.parent / "given.npz", gain=np.ones((1, 1), np.float32))
    done = bench(model, "--provider", name, "--dim", "tokens=6", "--inputs", given)
    assert done.returncode == 0, done.stderr
    table = dict(re.split(" {2,}", line) for line in done.stdout.splitlines() if line)
    assert (table["model"], table["workers"], table["weights, held once"]) == (str(model), "2", "1.0 MiB")
    assert (table["input input_ids"], table["input gain"]) == ("int64[1, 6], made up", "float32[1, 1], given")
    assert (table["device"].split()[0], table["device memory"] == "none") == (name, name == "cpu")
    count, rate, p50, p99 = (
        float(table[row].split()[0].replace(",", ""))
        for row in ("requests", "requests a second", "latency, p50", "latency, p99")
    )
    assert count >= 2 and 0 < rate <= count / 0.05 + 0.1 and 0 < p50 <= p99
    assert table["host memory, each worker"].endswith(" MiB")
    assert "Starting the workers" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent.onnx"], "the model cannot be read: .*absent.onnx"),
        (
            ["[bold]pairs.onnx", "--dim", "tokens=4:5"],
            r"does not run on these inputs: reshape: .* size 1280 .*'joined'.*\n.*--dim",
        ),
        (["[bold]pairs.onnx", "--inputs", "[bold]pairs.onnx"], "is not an .npz file"),
        (["[bold]pairs.onnx", "--provider", "vulcan"], "vulcan"),
    ],
)
def test_bad_input_is_named(bench, model, arguments, said):
    done = bench("--provider", "cpu", *arguments)
    assert done.returncode == 1
    assert re.search(f"^vkfuse: .*{said}", done.stderr, re.MULTILINE), done.stderr


def living_in(session):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, its_session = path.read_text(errors="replace").rpartition(")")[2].split()[:4]
            found += [path] if state != "Z" and int(its_session) == session else []
    return found


@pytest.mark.parametrize(
    ("stage", "send", "number"),
    [
        ("Starting the workers", os.killpg, signal.SIGINT),
        ("Measuring", os.killpg, signal.SIGINT),
        ("Measuring", os.kill, signal.SIGTERM),
    ],
)
def test_an_interruption_leaves_no_process(model, stage, send, number):
    command = [sys.executable, "-m", "vkfuse_daemon", "bench", model, "--provider=cpu", "--workers=2", "--seconds=4"]
    command = ["env", "--default-signal=INT", *command]  # tests that run in a shell's background inherit SIG_IGN
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert any(line.startswith(stage) for line in process.stderr)
        assert len(living_in(process.pid)) > 2
        send(process.pid, number)
        assert process.wait(PATIENCE_S) == 128 + number
        wait_until(lambda: not living_in(process.pid), "all its processes have ended")
        assert process.stderr.read() == ""


def test_a_range_is_covered_evenly_and_inputs_agree_on_it():
    requests = requests_for(TOKENS, "tokens=8:128", "batch=2")
    lengths = [feed["input_ids"].shape[1] for feed in requests]
    assert (min(lengths), np.mean(lengths), max(lengths)) == (8, 68, 128)
    assert all(
        np.array_equal(feed["attention_mask"], np.ones((2, n))) for feed, n in zip(requests, lengths, strict=True)
    )


def test_made_up_inputs_take_their_lengths_from_the_given_ones():
    assert shapes_for(TOKENS, input_ids=np.zeros((3, 7), np.int64)) == [(3, 7), (3, 7)]


@pytest.mark.parametrize(
    ("name", "declared", "shape"),
    [
        ("pixel_values", ["batch_size", "num_channels", "height", "width"], (1, 3, 224, 224)),
        ("image", [None, None, None, 3], (1, 224, 224, 3)),
        ("input_values", ["batch_size", "sequence_length"], (1, 16000)),
        ("features", ["N", 10], (1, 10)),
    ],
)
def test_usual_lengths(name, declared, shape):
    assert shapes_for([NodeArg(name, "tensor(float)", declared)]) == [shape]


@pytest.mark.providers("cpu")
def test_the_defaults_suit_a_decoder_with_a_cache_and_a_classifier(provider):
    decoder, classifier = (
        InferenceSession(export(x, x.weights(), "float32")) for x in (Gpt2(1, 24, 100), ResNet((1,), 2))
    )
    (feed,) = requests_for(decoder.get_inputs())
    assert (feed["position_ids"].tolist(), decoder.run(None, feed)[1].shape) == ([[32]], (1, 12, 33, 2))
    for feed in requests_for(decoder.get_inputs(), "past_sequence_length=0:1", "sequence_length=3"):
        assert decoder.run(None, feed)[1].shape[2] == feed["position_ids"][0, -1] + 1 == feed["attention_mask"].size
    assert np.isfinite(classifier.run(None, *requests_for(classifier.get_inputs()))).all()


@pytest.mark.parametrize(
    ("args", "dims", "given", "said"),
    [
        (TOKENS, ["tokens"], {}, "write NAME=LENGTH"),
        (TOKENS, ["tokens=9:8"], {}, "the lower end comes first"),
        (TOKENS, ["tokens=8", "tokens=9"], {}, "given twice"),
        (TOKENS, ["length=8"], {}, "no length 'length': it has 'batch', 'tokens'"),
        (TOKENS, ["tokens=999999999999", "batch=999999999999"], {}, "'input_ids' would be too large"),
        (TOKENS, ["tokens=8"], {"input_ids": np.zeros((1, 7))}, "does not fit the given 'input_ids', where it is 7"),
        (TOKENS, [], {"arr_0": np.zeros(1)}, "no input 'arr_0'"),
        ([NodeArg("boxes", "seq(tensor(float))", [])], [], {}, r"'boxes' is a seq\(tensor\(float\)\)"),
    ],
)
def test_inputs_that_cannot_be_made_are_named(args, dims, given, said):
    with pytest.raises(vf.Error, match=said):
        requests_for(args, *dims, **given)
