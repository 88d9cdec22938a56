"""Requests that wait at the same time are one submission, and each gets what it would have got alone."""

import concurrent.futures
import contextlib
import functools
import multiprocessing

import numpy as np
import onnx
import pytest
from small_models import assert_close, model_of, normal, runtime_of
from support.daemons import wait_until
from support.replays import replayed, start_audited, switched

from vkfuse.onnx import InferenceSession

# Its first axis is no batch: each token sees the others.
ENCODER = """encoder (int64[n] ids) => (float[n, 8] y) {
    x = Gather(table, ids)
    keys = Transpose(x)
    scores = MatMul(x, keys)
    weights = Softmax(scores)
    mixed = MatMul(weights, x)
    y = MatMul(mixed, w)
}"""
POISON, PAST_THE_END = 49, 50

opened = functools.cache(InferenceSession)


def answer(path, ids):
    return opened(path).run(None, {"ids": ids})[0]


@pytest.fixture(scope="module")
def daemon(start_module_daemon, tmp_path_factory):
    return start_audited(start_module_daemon, tmp_path_factory.mktemp("audited"), "vulkan")


@pytest.mark.parametrize(
    "pool",
    [
        concurrent.futures.ThreadPoolExecutor,
        functools.partial(concurrent.futures.ProcessPoolExecutor, mp_context=multiprocessing.get_context("fork")),
    ],
    ids=["threads", "processes"],
)
def test_requests_of_different_lengths_and_a_bad_one(daemon, tmp_path, pool):
    daemon.use()
    table = normal(50, 8)
    table[POISON] = np.nan
    onnx.save(model_of(ENCODER, table=table, w=normal(8, 8)), path := str(tmp_path / "encoder.onnx"))
    sentences = [np.random.default_rng(n).integers(0, POISON, n) for n in (9, 13, 17, 13, 11)]
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(pool(1)) for _ in sentences]
        for _ in range(3):
            alone = [worker.submit(answer, path, ids).result() for worker, ids in zip(workers, sentences, strict=True)]
        sentences[3][5], sentences[4][0] = PAST_THE_END, POISON
        with replayed(len(workers)) as change:
            with switched(daemon, "held"):
                goal = daemon.status()["plans_run"] + len(workers)
                answers = [worker.submit(answer, path, ids) for worker, ids in zip(workers, sentences, strict=True)]
                wait_until(lambda: daemon.status()["plans_run"] == goal, "every request has been handed over")
            concurrent.futures.wait(answers)
        assert change["submissions"] == 1
        for ids, got, expected in zip(sentences[:3], answers, alone, strict=False):
            np.testing.assert_array_equal(got.result(), expected)
            assert_close(expected, runtime_of(path).run(None, {"ids": ids})[0])
        with pytest.raises(IndexError, match="50"):
            answers[3].result()
        assert np.isnan(answers[4].result()).all()
        sentences[3][5] = 0
        again = workers[3].submit(answer, path, sentences[3]).result()
        assert_close(again, runtime_of(path).run(None, {"ids": sentences[3]})[0])
    daemon.check_output()
