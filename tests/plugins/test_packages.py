"""The packages of examples/ and the one that `providers new` writes, built, installed and used."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support.daemons import vkfuse
from support.oracle import assert_product, assert_same, assert_within, normal, read, whole, wide

import vkfuse as vf
from vkfuse_daemon.commands.authoring import scaffold
from vkfuse_daemon.commands.authoring.names import slug


def test_a_new_provider_passes_its_own_tests(packages, installed):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    environment = os.environ | installed | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=packages / "new provider", env=environment, capture_output=True, text=True)
    assert (done.returncode, "2 passed" in done.stdout) == (0, True), done.stdout
    assert (packages / "site" / "vkfuse_3d_cafe_board" / "provider.py").exists()


def test_names_as_people_type_them():
    assert {slug(each) for each in ("My Board", "my_board", "vkfuse-my-board", " MY.böard! ", "../my/board")} == {
        "my-board"
    }


@pytest.mark.parametrize("name", ["", "--", "板", "børd", "x" * 65, "CPU", "auto", "vkfuse_plan"])
def test_a_name_that_cannot_work_writes_nothing(name, tmp_path):
    with pytest.raises(vf.Error, match=r"cannot name a package|is taken"):
        scaffold.new(name, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scaffold.new("mine", None)
    (readme := tmp_path / "vkfuse-mine" / "README.md").write_text("my notes")
    for directory, message in ((None, "is not empty"), (readme, "cannot be written")):
        with pytest.raises(vf.Error, match=message):
            scaffold.new("Mine", directory)
    assert readme.read_text() == "my notes"


@pytest.mark.parametrize(
    "arguments", [["tiles", "--on=kompute"], ["vkfuse-recurrence", "--on=vulkan"], ["array-api"]], ids=str
)
def test_an_example_passes_the_kit(installed, arguments):
    done = vkfuse("providers", "test", *arguments, **installed)
    assert done.returncode == 0, done.stdout + done.stderr


def loop(a, b):
    h = np.zeros_like(b)
    for t in range(b.shape[-1]):
        h[..., t] = a[..., t] * h[..., t - 1] * (t > 0) + b[..., t]
    return h


def check_tiles():
    x = normal(5, 9, 11) + 1000
    expected = (wide(x) - wide(x).mean((1, 2), keepdims=True)) / np.sqrt(wide(x).var((1, 2), keepdims=True) + 1e-6)
    for gamma, note in ((None, "; the image_normalize of plugin tiles"), (1, "; plugin tiles declined: ")):
        result = vf.image_normalize(x, gamma=gamma)
        assert note in vf.explain(result).groups[0].reason
        assert_within(read("vulkan", result), np.maximum(expected, 0 if gamma else -np.inf), 1e-5)


def check_recurrence():
    from vkfuse_recurrence import recurrence

    a, b, weights = normal(2, 7) / 2, normal(2, 7, seed=1), normal(2, 7, seed=2)
    assert_within(read("vulkan", recurrence(a, b)), loop(wide(a), wide(b)), 1e-6)
    in_double = recurrence(0.5, wide(b), reverse=True)
    assert "plugin recurrence declined: its GLSL takes float32" in repr(vf.explain(in_double))
    assert_within(in_double, loop(np.full(7, 0.5), wide(b)[:, ::-1])[:, ::-1], 1e-14, np.float64)
    with pytest.raises(TypeError, match="recurrence: takes two arrays of float32"):
        recurrence(a, whole(2, 7, dtype=np.int32))
    found = vf.grad(lambda a, b: (recurrence(a, b) * weights).sum(), argnums=(0, 1))(vf.asarray(a), vf.asarray(b))
    nudges = 1e-6 * np.eye(14).reshape(2, 7, 2, 7)
    for gradient, (da, db) in zip(found, ((nudges, 0 * nudges), (0 * nudges, nudges)), strict=True):
        slopes = ((loop(a + da, b + db) - loop(a - da, b - db)) * weights).sum((2, 3)) / 2e-6
        assert_within(gradient, slopes, 1e-5)


def test_the_plugins_for_the_gpu(packages, installed, start_daemon, monkeypatch):
    monkeypatch.syspath_prepend(packages / "site")
    start_daemon("vulkan", further_variables=installed)
    check_tiles()
    check_recurrence()


def test_the_device_on_an_array_library(installed, start_daemon):
    start_daemon("array-api", further_variables=installed, memory_limit="1MiB")
    assert vf.stats()["device"] == "array_api_strict"
    x = normal(301, 17) + 50
    centred = wide(x) - wide(x).mean(axis=0)
    assert_product(read("array-api", vf.cov(x)), centred.T @ centred / 300, abs(centred).T @ abs(centred) / 300)
    assert_same(vf.sort(vf.asarray(x)[::-2, 3:] * 2) + 1, np.sort(x[::-2, 3:] * 2) + 1)
    many = [vf.asarray(whole(50_000, seed=seed)) * 2 for seed in range(8)]
    for each in many:
        vf.eval(each)
    assert vf.stats()["spilled_bytes"] > 0
    for seed, each in enumerate(many):
        assert_same(each + 1, whole(50_000, seed=seed) * 2 + 1)
