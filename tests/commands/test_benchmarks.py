import json
import re

import pytest
from support.daemons import PROVIDERS
from support.effort import pick

TINY = ["--sizes", "cpu", "--scale", "0.001", "--rounds", "1", "--round-s", "0.002", "--json", "results.json"]
KERNELS = {"attention", "linear", "few-rows", "quantised", "stacks", "convolution", "depthwise", "topk"}
KERNELS |= {"float64-products", "sort", "cumsum", "bins", "ndimage", "complex", "masks"}
KERNELS |= {"fft", "factorisations", "small-matrices"}
ROWS = {
    *KERNELS,
    "numpy-calls",
    "chain",
    "reduce",
    "distances",
    "image",
    "covariance",
    "matmul",
    "monte-carlo",
    "workers",
    "worker-cost",
    "first-call",
    "transfer",
    "latency",
    "jit",
    "fairness",
    "training",
    "resnet",
    "writes",
    "lengths",
    "encoder",
    "replay",
    "overhead",
    "growth",
    "embedders",
    "new-embedder",
    "minilm",
    "minilm-f16",
    "bert",
    "bert-f16",
    "gpt2",
    "resnet50",
    "resnet50-f16",
}
# These start processes.
WITH_WORKERS = {"workers", "worker-cost", "fairness", "first-call", "embedders", "new-embedder"}


@pytest.fixture
def benchmarks(run, tmp_path):
    def benchmarks(*arguments, **options):
        done = run("benchmarks", *arguments, *TINY, **options)
        return done, json.loads((tmp_path / "results.json").read_text())

    return benchmarks


def test_every_row_is_measured_beside_its_peers(benchmarks):
    sheet = ["--memory-gb-s", "1", "--float32-tflop-s", "1", "--float16-tflop-s", "1", "--bus-gb-s", "1"]
    done, record = benchmarks("--provider", "cpu", *sheet)
    assert (done.returncode, record["failures"]) == (0, [])
    results = record["results"]
    assert {result["row"] for result in results} == ROWS
    assert len({result["case"] for result in results if result["row"] == "reduce"}) == 9
    assert len(re.findall(r"^\| .* \| cpu \|", done.stdout, re.MULTILINE)) == len(results)
    limited = {result["row"] for result in results if result["hardware_limit"]}
    assert limited == {"chain", "reduce", "distances", "image", "covariance", "matmul", "transfer", *KERNELS}
    models = {result["row"] for result in results if "onnxruntime" in (result["peer"] or "")}
    assert len(models) == 9
    chain = results[0]
    assert chain["ratio"] == pytest.approx(chain["theirs"] / chain["ours"])


def test_by_default_every_provider_that_starts_is_measured_against_one_timing_of_the_peer(benchmarks):
    done, record = benchmarks("chain", plugins=["absent"])
    assert done.returncode == 0, done.stdout
    assert re.search("Skipping absent: .*its card is unplugged", done.stdout)
    first = [result for result in record["results"] if result["peer"] == record["results"][0]["peer"]]
    assert {result["provider"] for result in first} >= set(PROVIDERS)
    assert len({result["theirs"] for result in first}) == 1
    targeted = [result for result in first if result["target"] is not None]
    assert targeted
    assert all(result["share"] == pytest.approx(result["ratio"] / result["target"]) for result in targeted)


def test_both_gpu_providers_multiply_in_float16(benchmarks):
    done, record = benchmarks("matmul16", "--provider", "kompute", "--provider", "vulkan", "--no-peer")
    assert done.returncode == 0, done.stdout
    assert {result["provider"] for result in record["results"]} == {"kompute", "vulkan"}


def test_a_gpu_provider_is_held_to_the_targets_for_calls_and_tells_of_its_submissions(benchmarks):
    done, record = benchmarks("latency", "encoder", "replay", "--provider", "vulkan", "--no-peer")
    assert done.returncode == 0, done.stdout
    results = {result["case"]: result for result in record["results"]}
    assert results["float((x + 1).sum()), jit"]["limit"] < results["float((x + 1).sum())"]["limit"]
    for processes in (2, 4):
        assert 0 <= results[f"{processes} processes, submissions that needed a new recording"]["ours"] <= 100
        assert 0 < results[f"{processes} processes, requests a submission"]["ours"] <= processes
    one, hundred, multiple = (result for result in record["results"] if result["row"] == "replay")
    assert multiple["ours"] == pytest.approx(hundred["ours"] / one["ours"])
    assert multiple["share"] == pytest.approx(2 / multiple["ours"])


def test_no_case_reports_a_figure_for_a_wrong_answer(benchmarks):
    rows = pick(quick=ROWS - WITH_WORKERS, thorough=ROWS)
    done, record = benchmarks(*sorted(rows), "--provider", "skewed", "--no-peer", plugins=["skewed"])
    assert done.returncode == 1
    assert all(" nodes " in result["case"] for result in record["results"])  # fusing alone gives no answer
    assert {failure.split(", ")[1] for failure in record["failures"]} == rows
    assert all("WrongAnswer" in failure for failure in record["failures"])


def test_work_that_fell_to_the_cpu_fails_and_the_rest_goes_on(benchmarks):
    providers = ["--provider", "absent", "--provider", "idle"]
    done, record = benchmarks("chain", "matmul", *providers, "--no-peer", plugins=["absent", "idle"])
    assert done.returncode == 1
    absent, idle = record["failures"]
    assert "its card is unplugged" in absent
    assert "work fell from idle to the CPU" in idle
    assert [result["row"] for result in record["results"]] == ["matmul"] * 2


def test_an_unknown_row_lists_those_that_exist(run):
    done = run("benchmarks", "chian")
    assert done.returncode == 2
    assert "choose from chain, reduce" in done.stderr
