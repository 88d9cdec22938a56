"""The kit passes what is right, and catches planted faults."""

import contextlib
import re
from pathlib import Path

import numpy as np
import planted
import pytest
from support.daemons import vkfuse, with_plugins

from vkfuse_providers import conformance
from vkfuse_providers.spec import ENTRY_POINTS, Example, OperationInfo


def first_failure(kind, *only, **operations):
    with contextlib.closing(kind()) as provider:
        provider.name = "planted"
        outcomes = conformance.check_provider(provider, only, operations)
        failures = (each for each in outcomes if each.verdict == "FAILED")
        with contextlib.closing(failures):
            return next((f"{each.subject}: {each.case}: {each.detail}" for each in failures), None)


def passed(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return set(re.findall(r"^  (\w+) +\d+ passed$", done.stdout, re.MULTILINE)) - {"counters"}


def test_the_cpu_provider_passes_a_case_for_every_entry_point():
    assert passed(vkfuse("providers", "test", "cpu")) == {*ENTRY_POINTS.values(), "transfers", "leaks"} - {"custom"}


# All of the kit takes lavapipe a minute of compiling, and tests/values runs the same kernels.
@pytest.mark.parametrize(("name", "only"), [("kompute", ["assign", "scatter"]), ("vulkan", ["concat", "power_step"])])
def test_the_gpu_providers_pass(name, only):
    done = vkfuse("providers", "test", name, *(f"--only={each}" for each in only))
    assert passed(done) == {*only, "transfers", "leaks"}


def test_a_provider_at_the_edge_of_the_tolerances_passes():
    assert first_failure(planted.Rough) is None


@pytest.mark.parametrize(
    ("kind", "finding"),
    [
        (planted.TooRough, r"operations on float32: .*elements are wrong"),
        (planted.LosesNaN, r"maximum: .* Element \d+ from \(0.0, nan\) is 0.0, and should be nan"),
        (planted.LosesSignOfZero, r"negative: .* is 0.0, and should be -0.0"),
        (planted.IgnoresStrides, r"strides and offsets: .*elements are wrong"),
        (planted.ComputesInPlace, r"changed its input 0"),
        (planted.KeepsScalars, r"fused_elementwise: .*elements are wrong"),
        (planted.WritesNothing, r"fused_elementwise: .*elements are wrong"),
        (planted.AddsInSingle, r"fused_reduction: .*sum: .*elements are wrong"),
        (planted.Widens, r"returned float64 of shape \(37,\): it must return float32"),
        (planted.DeclinesAll, r"it took no case"),
        (planted.KeepsResults, r"leaks: fused_reduction: each round leaks [\d,]+ bytes of NumPy arrays"),
        (planted.NeverFrees, r"leaks: allocate and free: each round leaks 4,194,304 bytes by its own counters"),
        (planted.LosesDescriptors, r"leaks: shared memory: each round leaks 1 descriptors"),
        (planted.LosesPages, r"leaks: allocate and free: each round leaks [\d,]+ resident bytes"),
        (planted.Overruns, r"wrote past its outputs"),
        (planted.Varies, r"two runs on the same values gave different bits"),
        (planted.ReturnsNoSteps, r"returned None in place of steps"),
        (planted.ReturnsNoTask, r"returned NotImplemented: return a task, or raise Declined"),
        (planted.AnswersFalse, r"check_array returned False"),
        (planted.CountsInText, r"counters must give a dict of Python's ints"),
        (planted.IgnoresStart, r"transfers: parts: .* at 16 came back changed"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)  # fmt: skip
def test_a_planted_fault_is_caught(kind, finding):
    is_in_sums = "total" in vars(kind) or kind is planted.DeclinesAll
    assert re.search(finding, first_failure(kind, "fused_reduction" if is_in_sums else "fused_elementwise") or "")


def test_a_field_that_is_taken_for_granted_is_caught():
    assert first_failure(planted.JoinsColumns, "concat").startswith("concat: bytes, on the first axis")


def doubling(*examples):
    return OperationInfo("double", planted.same_type, lambda x: 2 * x, lambda: examples)


def test_code_for_one_operation_must_decline_the_others():
    operations = {"broken": doubling(None), "double": doubling(Example([np.ones(3, np.float32)]))}
    assert first_failure(planted.TakesAnyOperation, "custom", **operations).startswith("custom: another name")


@pytest.mark.parametrize("example", [Example(np.ones((2, 3))), Example([[1.0]]), Example([np.ones(0)]), [np.ones(3)]])
def test_a_malformed_example_is_explained(example):
    (outcome,) = conformance.check_operation(None, "mine", doubling(example))
    assert outcome.detail.startswith("`examples` must give a list of Example([array, ...]")


@pytest.mark.parametrize(
    ("arguments", "findings"),
    [
        (["Operations"], ["returned float32 of shape (3, 2): it must return", "it has none: give", "does not conform"]),
        (["sorter", "--on", "vulkan"], ["it ran on no provider", "does not conform"]),
        (["faulty_providers"], ["could mean several plugins: choose from operations (faulty-providers), sorter"]),
    ],
    ids=["faulty examples", "nothing ran", "no one plugin"],
)
def test_the_command_fails(tmp_path, arguments, findings):
    variables = with_plugins(tmp_path, Path(__file__).parent, operations="planted:operations", sorter="planted:sorter")
    done = vkfuse("providers", "test", *arguments, **variables)
    assert done.returncode == 1
    assert [each for each in findings if each not in done.stdout + done.stderr] == []
