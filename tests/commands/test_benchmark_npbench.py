import json

import pytest

# The body of `kernel(n, x)` for each program.
PROGRAMS = {
    "smooth": "for _ in range(3):\n        x[1:-1] = 0.5 * (x[:-2] + x[2:])\n    return np.zeros(n) + x, x.sum()",
    "hangs": "while OURS:\n        pass",
    "dies": "if OURS:\n        __import__('os')._exit(3)",
    "raises": "return 1 / (not OURS)",
    "writes_wrongly": "x[2] += 1 + OURS",
    "narrows": "return x.astype('float32' if OURS else 'float64')",
}
INFO = {
    "func_name": "kernel",
    "parameters": {"S": {"n": 9}},
    "init": {"func_name": "initialize", "input_args": ["n"], "output_args": ["x"]},
    "input_args": ["n", "x"],
    "array_args": ["x"],
    "output_args": [],
}


@pytest.fixture
def checkout(tmp_path):
    (infos := tmp_path / "bench_info").mkdir()
    (sources := tmp_path / "npbench" / "benchmarks" / "ours").mkdir(parents=True)
    for name, body in PROGRAMS.items():
        info = {**INFO, "relative_path": "ours", "module_name": name}
        (infos / f"{name}.json").write_text(json.dumps({"benchmark": info}))
        (sources / f"{name}.py").write_text("import numpy as np\ndef initialize(n):\n    return np.arange(n) ** 2.0\n")
        source = f"import numpy as np\nOURS = np.__name__ == 'vkfuse.numpy'\ndef kernel(n, x):\n    {body}\n"
        (sources / f"{name}_numpy.py").write_text(source)
        (sources / f"{name}_cupy.py").write_text(source.replace("import numpy", "import cupy"))
    return str(tmp_path)


def test_programs_that_hang_or_fail_are_told_apart_and_the_rest_are_timed(run, checkout, tmp_path):
    options = ["--preset", "S", "--limit-s", "2", "--provider", "cpu", "--sizes", "cpu", "--json", "results.json"]
    done = run("benchmarks", "npbench", "--npbench", checkout, *options)
    record = json.loads((tmp_path / "results.json").read_text())
    assert done.returncode == 1
    assert [failure.removeprefix("cpu, npbench, ") for failure in record["failures"]] == [
        "dies: NotMeasured: its process has died",
        "narrows: WrongAnswer: result 0 is float32, where NumPy's is float64",
        "raises: NotMeasured: ZeroDivisionError: division by zero",
        "writes_wrongly: WrongAnswer: x has a relative error of 0.011",
    ]
    assert "hangs: vkfuse did not finish" in done.stdout
    warm, first, ours, theirs, mean = record["results"]
    assert (warm["case"], first["case"], ours["ours"], theirs["ours"]) == ("smooth", "smooth, first call", 1, 6)
    assert mean["ours"] == pytest.approx(warm["ratio"])


def test_an_unknown_program_is_refused(run, checkout):
    done = run("benchmarks", "npbench", "--npbench", checkout, "--preset", "S", "--program", "smoth")
    assert done.returncode == 2
    assert "'smoth'" in done.stderr
